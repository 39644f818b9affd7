"""The ready schemas, and the JSON Schema held equal to the parser."""

import itertools
import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from memmapdict import SchemaError
from memmapdict.schema import Schema, StoreIdentity, dump_schema, parse_schema, with_codecs
from memmapdict.schema.codec import OPTIONS
from memmapdict.schema.dtypes import NAMES

FOLDER = Path(__file__).parents[2] / "schemas"
JSON_SCHEMA = json.loads((FOLDER / "memmapdict.schema.json").read_text())
VALIDATOR = jsonschema.Draft7Validator(JSON_SCHEMA)


def parses(document):
    try:
        parse_schema(json.dumps(document).encode(), "s.json")
    except SchemaError:
        return False
    return True


def test_the_json_schema_is_one_and_lists_every_dtype():
    jsonschema.Draft7Validator.check_schema(JSON_SCHEMA)
    assert JSON_SCHEMA["definitions"]["leaf"]["properties"]["dtype"]["enum"] == list(NAMES)


@pytest.mark.parametrize(
    ("name", "key", "field"),
    [
        ("atari_replay", "obs", "uint8[84, 84]"),
        ("atari_replay_zstd", "obs", "uint8[84, 84]"),
        ("classification_jpeg", "image", "uint8[null, null, 3]"),
        ("segmentation_jpeg", "mask", "uint8[null, null]"),
        ("detection_jpeg", "image", "uint8[null, null, 3]"),
        ("continuous_control_replay", "action", "float32[6]"),
        ("segmentation", "mask", "uint8[512, 512]"),
        ("detection", ("objects", "boxes"), "float32[null, 4]"),
        ("transformer_activations", ("residual", "layer_3"), "bfloat16[128, 768]"),
    ],
)
def test_ready_schemas(name, key, field):
    path = FOLDER / f"{name}.yaml"
    schema = Schema.from_yaml(path)
    assert str(schema[key]) == field
    assert (schema[key].codec is not None) == name.endswith(("zstd", "jpeg"))
    VALIDATOR.validate(yaml.safe_load(path.read_bytes()))
    VALIDATOR.validate(yaml.safe_load(dump_schema(schema, StoreIdentity("0" * 32, 1, 2, True))))
    tied = StoreIdentity("0" * 32, tied=((("a", "b"), ("c",)),), structure='[[["c"],["leaf","int"]]]')
    VALIDATOR.validate(yaml.safe_load(dump_schema(schema, tied)))


def test_the_compressed_atari_schema_is_the_plain_one_with_codecs():
    plain, compressed = (Schema.from_yaml(FOLDER / f"atari_replay{end}.yaml") for end in ("", "_zstd"))
    assert with_codecs(plain, "zstd") == compressed


def documents():
    """Canonical spellings, right and wrong. JSON Schema cannot compare `dims` and `max_shape` with `shape`."""
    nodes = [name + shape for name in (*NAMES, "nonsense") for shape in ("", "[]", "[2, null]", "[-2]", "[2")]
    for dtype, shape in itertools.product(("int8", "str", "nonsense"), ([], [2], [None, 2], [-2], [True], [1] * 32)):
        most = [9 if size is None else size for size in shape] or [9]
        extras = [
            {"max_shape": most},
            {"dims": ["d"] * len(shape)},
            {"file": "a"},
            {"offset": 8},
            {"doc": []},
            {"x": 1},
        ]
        for first, second in itertools.combinations_with_replacement([{}, *extras], 2):
            nodes.append({"dtype": dtype, "shape": shape, **first, **second})
    nodes += [
        {"dtype": "int8", "file": file} for file in ("a/b", "a..b", "./a", "", ".", "/a", "a/../b", "..\\a", "C:a")
    ]
    codecs = [*OPTIONS, "none", None, "gzip", 3, [], {}, {"name": "zstd"}, {"name": "zstd", "x": 1}]
    for name, option in itertools.product(("zstd", "jpeg", "png"), ("level", "quality", "shuffle")):
        codecs += [{"name": name, option: value} for value in (-8, -7, -1, 0, 1, 9, 10, 22, 23, 100, 101, True, 1.5)]
    nodes += [{"dtype": "uint8", "shape": [8, 8], "codec": codec} for codec in codecs]
    others = {"dtype": "str"}, {"dtype": "int8", "shape": [8, 8]}, {"dtype": "uint8", "shape": [8, 8], "file": "a"}
    nodes += [{**other, "codec": codec} for other in others for codec in ("zstd", "png", {"name": "jpeg"}, "none")]
    nodes += [{}, {"b": "int8"}, {"b": 3}, {"shape": [3]}, {"shape": "int8"}, {"doc": "words"}, [], None, 3]
    nodes += [{"fields": {"dtype": "int8"}, "doc": "x"}, {"fields": {}, "b": "int8"}, {"fields": []}, {"fields": None}]
    yield from ({"fields": {"a": node}} for node in nodes)
    yield from ({}, [], {"fields": {"dtype": "int8"}}, {"fields": {"k" * 1001: "int8"}})
    identity = {"id": "a" * 32}
    for name, options in {
        "format": ["memmapdict/1", "memmapdict/2", "memmapdict/3", 1],
        "batch_size": [3, [], [2, 3], [None], -1, [1.5], [2**61], {}],
        "attrs": [{}, {"a": [1, None]}, [], 3],
        "store": [
            identity,
            {},
            {"id": "a"},
            3,
            *({**identity, k: 0} for k in ("generation", "capacity", "sparse", "x")),
        ],
        "x-mine": [1],
        "$schema": ["memmapdict.schema.json"],
        "unknown": [1],
    }.items():
        yield from ({"fields": {}, name: option} for option in options)


def test_the_json_schema_and_the_parser_agree():
    verdicts = [(parses(document), VALIDATOR.is_valid(document), document) for document in documents()]
    assert [verdict for verdict in verdicts if verdict[0] != verdict[1]] == []
    assert 100 < sum(verdict[0] for verdict in verdicts) < len(verdicts) - 100
