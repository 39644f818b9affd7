"""MkDocs hooks. The pages are written for GitHub, where they can link to any file; these bring those files along."""

import logging
import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
#: Each file in these folders becomes a page that lists it.
LISTINGS = {"examples": (".py", ".yaml"), "schemas": (".yaml", ".json")}
#: A fenced block or a code span, in which nothing is a link; or else a link's path.
CODE_OR_LINK = re.compile(r"^```.*?^```|`[^`\n]*`|(?<=\]\()(?P<path>[^)#:\s]+)(?=[#)])", re.M | re.S)
#: The name on a line of api.txt, unless the line is of a command.
PYTHON_NAME = re.compile(r"^(?!memmapdict )(?:md\.|memmapdict\.|returned: )?([\w.]+)", re.M)

log = logging.getLogger("mkdocs.hooks")


def on_files(files, config):
    """Adds the changelog, the examples and the ready schemas."""
    pages = {"CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")}
    for folder, suffixes in LISTINGS.items():
        paths = sorted(path for path in (ROOT / folder).iterdir() if path.suffix in suffixes)
        pages[f"{folder}/index.md"] = f"# {folder}/\n\n" + "".join(f"- [{p.name}]({p.name})\n" for p in paths)
        for path in paths:
            name, text = f"{folder}/{path.name}", path.read_text(encoding="utf-8")
            pages[f"{name}.md"] = f"---\nsearch: {{exclude: true}}\n---\n# {name}\n\n````{path.suffix[1:]}\n{text}````"
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))


def on_page_markdown(markdown, page, **_):
    """Turns links between files of the repository into links between pages."""
    here = posixpath.dirname(page.file.src_uri)
    in_repository = here if page.file.generated_by else posixpath.join("docs", here)

    def relink(match):
        if not match["path"]:
            return match[0]
        target = posixpath.normpath(posixpath.join(in_repository, match["path"]))
        if target.partition("/")[0] in LISTINGS:
            target += "/index.md" if target in LISTINGS else ".md"
        return posixpath.relpath(target.removeprefix("docs/"), here or ".")

    return CODE_OR_LINK.sub(relink, markdown)


def on_post_build(config):
    """Warns, and so fails the build, if a public name has no entry or a page would fetch from another host."""
    site = Path(config.site_dir)
    pages = {path.relative_to(site): path.read_text(encoding="utf-8") for path in site.rglob("*.html")}
    entries = {name for html in pages.values() for name in re.findall(r'<h\d id="(memmapdict\.[\w.]+)"', html)}
    promised = (ROOT / "tests" / "project" / "api.txt").read_text(encoding="utf-8")
    for name in PYTHON_NAME.findall(promised):
        if not any(entry.endswith(f".{name}") for entry in entries):
            log.warning("%s is public, and has no entry under docs/api", name)
    for path, html in pages.items():
        for address in re.findall(r'<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)="((?:\w+:)?//[^"]+)', html):
            log.warning("%s would fetch %s", path, address)
