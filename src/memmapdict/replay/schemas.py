"""A buffer's schema: from what the user gave, from Gymnasium's spaces, or from the first rows."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from memmapdict.batch.image_files import with_image_fields
from memmapdict.batch.leaves import leaves_of
from memmapdict.errors import BatchDimsError, SchemaError, reworded
from memmapdict.schema import Field, Key, Schema, as_schema, dtype_name
from memmapdict.schema.codec import RAW
from memmapdict.schema.keys import show
from memmapdict.schema.limits import MAX_DEPTH

ROW_ID, WEIGHT, DISCOUNT = ("row_id",), ("priority_weight",), ("discount",)
OBS, NEXT_OBS = "obs", "next_obs"
REWARD, TERMINATED, TRUNCATED = ("reward",), ("terminated",), ("truncated",)


def described(spec: Any) -> Schema:
    """A schema from whatever stands for one, from a dict with spaces in it, or from an environment."""
    for prefix in ("single_", ""):
        if hasattr(spec, f"{prefix}observation_space") and hasattr(spec, f"{prefix}action_space"):
            obs, action = getattr(spec, f"{prefix}observation_space"), getattr(spec, f"{prefix}action_space")
            flags = {"terminated": "bool", "truncated": "bool"}
            spec = {OBS: obs, "action": action, "reward": "float32", NEXT_OBS: obs, **flags}
            break
    spaces = sys.modules.get("gymnasium.spaces")
    if spaces and isinstance(spec, spaces.Space) and not isinstance(spec, spaces.Dict | spaces.Tuple):
        raise SchemaError(
            f'a {type(spec).__name__} space is one field. Give the environment, or a dict such as {{"obs": space}}.'
        )
    return as_schema(spec if spaces is None else _without_spaces(spec, spaces, 0))


def _without_spaces(node: Any, spaces: Any, depth: int) -> Any:
    if isinstance(node, spaces.Dict | spaces.Tuple):
        members = node.spaces.items() if isinstance(node, spaces.Dict) else enumerate(node.spaces)
        group = {str(name): _without_spaces(member, spaces, depth + 1) for name, member in members}
        return {"fields": group} if depth else group
    if isinstance(node, spaces.Text):
        return Field("str", max_shape=(4 * node.max_length,))  # UTF-8 takes up to 4 bytes a character
    if isinstance(node, spaces.Space):
        if node.shape is None or node.dtype is None:
            raise SchemaError(
                f"a {type(node).__name__} space has no fixed shape. In its place give a field such as float32[null]."
            )
        return Field(dtype_name(node.dtype), tuple(map(int, node.shape)))
    if isinstance(node, dict) and depth < 2 * MAX_DEPTH and "dtype" not in node:
        return {name: _without_spaces(child, spaces, depth + 1) for name, child in node.items()}
    return node


def inferred(data: Any, batch_dims: int, wants_image: Callable[[Key], bool]) -> Schema:
    """The schema of a first write. As in any later one, a number in a batch stands for all its rows."""
    leaves, groups = leaves_of(data)
    described = with_image_fields(leaves, wants_image, batch_dims)
    if any(value is not leaves.get(key) for key, value in described.items()):
        data = {**described, **{key: {} for key in groups}}
    try:
        return _inferred(data, batch_dims)
    except BatchDimsError as error:  # a buffer has no `batch_dims` to advise on
        raise reworded(error, advice="One row goes to add().") from None


def _inferred(data: Any, batch_dims: int) -> Schema:
    if not batch_dims or not isinstance(data, dict):
        return Schema.infer(data, batch_dims)
    leaves, groups = leaves_of(data)
    numbers = {key: value for key, value in leaves.items() if isinstance(value, int | float | np.generic)}
    rest = {**{key: value for key, value in leaves.items() if key not in numbers}, **{key: {} for key in groups}}
    schema = Schema.infer(rest, batch_dims)
    fields = {**dict.fromkeys(leaves), **schema.fields, **Schema.infer(numbers, 0).fields}
    return Schema._of({key: field for key, field in fields.items() if field}, schema.groups)


def for_rows(schema: Schema, reserved: tuple[Key, ...] = (ROW_ID, WEIGHT)) -> Schema:
    """The schema of the ring that holds such rows."""
    if not schema.fields:
        raise SchemaError("a buffer needs at least one field")
    for key in reserved:
        if key in schema.fields or key in schema.groups:
            raise SchemaError(
                f"a sampled batch has a {show(key)} of its own, so a field cannot be called that. Rename the field, "
                "or leave it out of the rows that you add."
            )
    fields = {key: replace(field, file=None, offset=0) for key, field in shown(schema).fields.items()}
    return Schema._of(fields, schema.groups, (0,), schema.attrs)


def for_steps(schema: Schema) -> Schema:
    """The schema of the ring that holds such steps: it has no `next_obs`."""
    schema = for_rows(schema, (ROW_ID, WEIGHT, DISCOUNT))
    obs, following = under(schema.fields, OBS), under(schema.fields, NEXT_OBS)
    lacking = [show(key) for key in (REWARD, TERMINATED, TRUNCATED) if key not in schema.fields]
    if lacking or not obs:
        lacking = lacking if obs else [show((OBS,)), *lacking]
        raise SchemaError(
            f"a step needs obs, reward, next_obs, terminated and truncated, and lacks {', '.join(lacking)}"
        )
    if following and (difference := _difference(obs, {(OBS, *key[1:]): field for key, field in following.items()})):
        raise SchemaError(f"next_obs must be like obs, as each observation is stored once: {difference} in next_obs")
    for key in (TERMINATED, TRUNCATED):
        field = schema.fields[key]
        if field.varying_dims or field.fixed_items != 1:
            raise SchemaError(f"{show(key)} must be one flag a step, not {field}. Steps of many envs go to extend().")
        if field.codec:
            raise SchemaError(f"{show(key)} cannot have a codec: it is set in place when an episode is cut short")
    if (reward := schema.fields[REWARD]).varying_dims or reward.numpy.kind == "c":
        raise SchemaError(f"'reward' must be real numbers of a fixed shape, not {reward}")
    fields = {key: field for key, field in schema.fields.items() if key[0] != NEXT_OBS}
    groups = {key: doc for key, doc in schema.groups.items() if key[0] != NEXT_OBS}
    return Schema._of(fields, groups, (0,), schema.attrs)


def shown(stored: Schema) -> Schema:
    """The schema of a ring as users see it. RAW is the ring's own business."""
    fields = {key: replace(field, codec=None) if field.codec == RAW else field for key, field in stored.fields.items()}
    return Schema._of(fields, stored.groups, None, stored.attrs)


def with_next_obs(stored: Schema) -> Schema:
    fields = {**stored.fields, **{(NEXT_OBS, *key[1:]): field for key, field in under(stored.fields, OBS).items()}}
    groups = {**stored.groups, **{(NEXT_OBS, *key[1:]): doc for key, doc in under(stored.groups, OBS).items()}}
    return Schema._of(fields, groups, None, stored.attrs)


def under(items: Mapping[Key, Any], name: str) -> dict[Key, Any]:
    return {key: item for key, item in items.items() if key[0] == name}


def check_same(path: str, stored: Schema, given: Schema) -> None:
    if difference := _difference(shown(stored).fields, given.fields):
        raise SchemaError(f"{path} has another schema: {difference} in the one given. Choose another path.")


def _difference(ours: Mapping[Key, Field], theirs: Mapping[Key, Field]) -> str | None:
    """A field of theirs that has no codec may stand for one that has."""

    def form(field: Field | None) -> str:
        return "absent" if field is None else f"{field}{f' up to {list(field.max_shape)}' if field.max_shape else ''}"

    for key in (*ours, *theirs):
        if form(ours.get(key)) != form(theirs.get(key)):
            return f"{show(key)} is {form(ours.get(key))}, but {form(theirs.get(key))}"
        if theirs[key].codec not in (None, codec := ours[key].codec):
            return f"{show(key)} has {f'the codec {codec}' if codec else 'no codec'}, but {theirs[key].codec}"
    return None
