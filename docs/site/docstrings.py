"""A Griffe extension that gives mkdocstrings what `help` shows, where the source alone does not say it."""

import re

import griffe


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """Only under the plural is a section read as a console session."""
        if obj.docstring:
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", obj.docstring.value, flags=re.M)

    def on_class_members(self, *, cls, **_):
        """Describes second names and the fields of a dataclass, and shows lazy attributes as attributes."""
        for name, member in list(cls.members.items()):
            if member.is_alias:
                continue
            if member.is_function and any(str(decorator.value) == "lazy" for decorator in member.decorators):
                cls.set_member(name, griffe.Attribute(name, annotation=member.returns, docstring=member.docstring))
            elif member.is_attribute and not member.docstring and (text := _description(cls, member)):
                member.docstring = griffe.Docstring(text, parent=member)


def _description(cls, attribute):
    if "class-attribute" in attribute.labels and str(attribute.value) in cls.members:
        return f"Another name for `{attribute.value}`."
    if cls.docstring and any(str(decorator.value).startswith("dataclass") for decorator in cls.decorators):
        argument = re.search(rf"^    {attribute.name}: (.*(?:\n {{8}}.*)*)", cls.docstring.value, re.M)
        return argument and " ".join(argument[1].split())
    return None
