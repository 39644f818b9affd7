"""Codecs in schemas, and the `codec=` argument that puts them there."""

import pickle
import re

import numpy as np
import pytest

from memmapdict import Schema, SchemaError
from memmapdict.schema import Field, StoreIdentity, codec_for, codecs_by_key, dump_schema, parse_schema, with_codecs
from memmapdict.schema.codec import RAW, Codec

ZSTD, JPEG, PNG = Codec("zstd"), Codec("jpeg"), Codec("png")


def read(text):
    return parse_schema(text.encode(), "s.yaml")[0]


def with_codec(text, field="dtype: uint8, shape: [8, 8]"):
    return read(f"fields:\n  a: {{{field}, codec: {text}}}")


@pytest.mark.parametrize(
    ("text", "python", "codec"),
    [
        ("zstd", "Zstandard", ZSTD),
        ("zst", {"name": "zstd", "level": None}, ZSTD),
        ("JPEG", "jpg", JPEG),
        ("raw", RAW, RAW),
        ("none", "None", None),
        ("null", None, None),
        ("{name: jpeg, quality: 90}", {"quality": np.int64(90), "name": "jpeg"}, Codec("jpeg", quality=90)),
        ("{name: png, level: 0}", {"name": "png", "level": 0}, Codec("png", 0)),
        (
            "{name: zstd, level: -1, shuffle: False}",
            {"name": "zstd", "level": -1, "shuffle": False},
            Codec("zstd", -1, shuffle=False),
        ),
    ],
)
def test_every_spelling_gives_one_field_which_is_written_back(text, python, codec):
    schema, field = with_codec(text), Field("uint8", (8, 8), codec=python)
    assert schema["a"] == field and hash(schema["a"]) == hash(field) and field.codec == codec
    assert schema == Schema({"a": field}) == Schema({"a": {"dtype": "uint8[8, 8]", "codec": python}})
    assert schema == read(schema.to_yaml()) == pickle.loads(pickle.dumps(schema)) == eval(repr(schema))
    assert schema.to_yaml().startswith(f"format: memmapdict/{2 if codec else 1}\n")
    assert (schema == Schema({"a": "uint8[8, 8]"})) == (codec is None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("zsdt", "unknown codec 'zsdt'. Did you mean zstd?"),
        ("gzip", "The codecs are zstd, jpeg and png"),
        ("true", "The codecs are"),
        ("[zstd]", "expected the name of a codec, found a list"),
        ("'jpeg:90'", "{name: jpeg, quality: 90}"),
        ("{quality: 90}", "needs a name"),
        ("{jpeg: 90}", "Write it as in {name: jpeg"),
        ("{name: jpeg, level: 3}", "jpeg has no level. That is for zstd and png. It has quality."),
        ("{name: jpeg, qualty: 3}", "Did you mean quality?"),
        ("{name: jpeg, quality: 0.9}", "quality must be a whole number from 1 to 100, found '0.9'"),
        ("{name: zstd, level: 23}", "from -7 to 22"),
        ("{name: zstd, level: true}", "from -7 to 22"),
        ("{name: zstd, shuffle: 1}", "shuffle must be true or false"),
        ("zstd, file: a.bin", "cannot have a codec"),
    ],
)
def test_a_wrong_codec_is_named_with_its_line(text, message):
    with pytest.raises(SchemaError, match=rf"s.yaml, line 2: field 'a': .*{re.escape(message)}"):
        with_codec(text)


@pytest.mark.parametrize("field", ["float32[8, 8]", "uint8[8]", "uint8[8, 8, 5]", "bytes"])
def test_an_image_codec_needs_an_image(field):
    with pytest.raises(SchemaError, match=rf"png is for uint8 .* this is {re.escape(field)}"):
        with_codec("png", f"dtype: '{field}'")
    with pytest.raises(SchemaError, match="codec for 'a': png is for"):
        with_codecs(Schema({"a": field}), {"a": "png"})


def test_only_a_stores_own_file_must_say_format_2():
    schema = with_codec("zstd")._with(3, None)
    assert read(schema.to_yaml().replace("/2", "/1")) == schema
    own = dump_schema(schema, StoreIdentity("0" * 32))
    for _ in range(2):  # the second time, its fields are known
        with pytest.raises(SchemaError, match="line 1: a store of the format memmapdict/1 has no codecs"):
            read(own.replace("/2", "/1"))
        with pytest.raises(SchemaError, match="Upgrade memmapdict"):
            read(own.replace("/2", "/3"))
        assert read(own) == schema


STEPS = Schema(
    {
        "obs": {"rgb": "uint8[3, 32, 32]", "mask": "uint8[32, 32]", "state": "float32[4]"},
        "photo": Field("uint8", (None, None, 3), codec="jpeg"),
        "name": "str",
        "tag": {"dtype": "str", "max_shape": [16]},
        "flags": "uint8[100, 4]",
    },
    batch_size=5,
    attrs={"a": 1},
)


@pytest.mark.parametrize(
    ("codec", "expected"),
    [
        ({}, {"photo": JPEG}),
        ("none", {}),
        ("zstd", {"rgb": ZSTD, "mask": ZSTD, "photo": JPEG, "name": ZSTD, "flags": ZSTD}),
        ("png", {"rgb": PNG, "mask": PNG, "photo": PNG}),
        ({"name": "jpeg", "quality": 9}, dict.fromkeys(["rgb", "photo"], Codec("jpeg", quality=9))),
        ({"name": "zstd"}, {"photo": JPEG, "name": ZSTD}),
        ({"obs": {"name": "png"}, "photo": None}, {"rgb": PNG, "mask": PNG}),
        ({("obs", "mask"): "png", "obs": "zstd", "photo": "zstd"}, {"rgb": ZSTD, "mask": PNG, "photo": ZSTD}),
        ({"obs": "zstd", ("obs", "rgb"): "none"}, {"mask": ZSTD, "photo": JPEG}),
        ({"obs": {"state": {"name": "zstd", "level": 9}}}, {"state": Codec("zstd", 9), "photo": JPEG}),
    ],
)
def test_which_leaves_an_argument_is_for(codec, expected):
    schema = with_codecs(STEPS, codec)
    assert {key[-1]: field.codec for key, field in schema.fields.items() if field.codec} == expected
    assert with_codecs(schema, "none") == with_codecs(STEPS, "none")


@pytest.mark.parametrize(
    ("codec", "message"),
    [
        ({"phota": "png"}, "codec: there is no key 'phota'. Did you mean 'photo'?"),
        ({"obs.rgb": "png"}, "Did you mean ('obs', 'rgb')?"),
        ({"photo": True}, "codec for 'photo': expected the name of a codec, found True"),
        ({"photo": {"quality": 90}}, "needs a name"),
        ({"photo": {"name": "jpeg", "qualty": 90}}, "Did you mean quality?"),
        ({"obs": {"rgb": "png"}, ("obs", "rgb"): "jpeg"}, "given twice"),
        ({0: "zstd"}, "a key is a string"),
    ],
)
def test_a_wrong_argument_is_named(codec, message):
    with pytest.raises(SchemaError, match=re.escape(message)):
        with_codecs(STEPS, codec)


def test_jpeg_for_all_never_takes_what_may_be_a_mask():
    with pytest.raises(SchemaError, match="no leaf is plainly a colour image"):
        with_codecs(Schema({"mask": "uint8[32, 32]"}), "jpeg")


def test_keys_may_be_named_as_options_are():
    chosen = codecs_by_key({"level": "zstd", "name": "zstd", "quality": {"name": "zstd", "level": "2"}})
    assert chosen == {("level",): ZSTD, ("name",): ZSTD, ("quality",): Codec("zstd", 2)}
    assert codecs_by_key({"level": "zstd"}) == {("level",): ZSTD}


def test_what_an_argument_asks_for_one_key():
    codec = {"obs": "zstd", ("obs", "rgb"): "jpeg"}
    assert [codec_for(codec, key) for key in [("obs", "rgb"), ("obs", "x"), ("x",)]] == [JPEG, ZSTD, None]
    assert codec_for({"name": "png"}, ("x",)) == codec_for("png", ("x",)) == PNG
