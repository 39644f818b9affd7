"""Each piece of advice about a schema is followed, and gives the schema that was meant."""

import numpy as np
import pytest

from memmapdict import Schema, SchemaError
from memmapdict.schema import as_schema, parse_schema

VECTOR, VARYING = {"a": "int8[3]"}, {"a": "int8[null]"}
BOUNDED = {"a": {"dtype": "int8[null]", "max_shape": [4]}}


@pytest.mark.parametrize(
    ("body", "advice", "change", "meant"),
    [
        ("a: int8\n  a: bool", "Rename or remove one", ("a: bool", "b: bool"), {"a": "int8", "b": "bool"}),
        ("a: {dtyp: int8}", "Did you mean `dtype: `", ("dtyp", "dtype"), {"a": "int8"}),
        (
            "a: {dtyp: int8}",
            "under `fields:`",
            ("{dtyp: int8}", "{fields: {dtyp: int8}}"),
            Schema({"a": {"fields": {"dtyp": "int8"}}}),
        ),
        ("a: {dtype: int8, shpae: [3]}", "Did you mean shape", ("shpae", "shape"), VECTOR),
        ("a: {dtype: int8, shape: 3, 4}", "put sizes in [...]", ("3, 4", "[3, 4]"), {"a": "int8[3, 4]"}),
        ("a: {shape: [3]}", "`dtype: float32`", ("{", "{dtype: float32, "), {"a": "float32[3]"}),
        ("a: flaot32", "Did you mean float32", ("flaot", "float"), {"a": "float32"}),
        ("a: float", "Write float32", ("float", "float32"), {"a": "float32"}),
        ("a: U4", "write str or bytes", ("U4", "str"), {"a": "str"}),
        ("a:", "uint8[3, 64, 64]", ("a:", "a: uint8[3, 64, 64]"), {"a": "uint8[3, 64, 64]"}),
        ("a: {fields: }", "`fields: {}`", (": }", ": {}}"), {"a": {}}),
        ("a: {b: int8[3]}", "needs quotes", ("int8[3]", '"int8[3]"'), {("a", "b"): "int8[3]"}),
        ("a: {dtype: int8, shape: [3 4]}", "with commas", ("3 4", "3, 4"), {"a": "int8[3, 4]"}),
        ("a: {dtype: int8, shape: [*]}", "Write null", ("*", "null"), VARYING),
        ("a: int8[T]", "write null", ("T", "null"), VARYING),
        ("a: {dtype: int8, shape: null}", "[null] for a length", ("null", "[null]"), VARYING),
        ("a: {dtype: int8, shape: '1,500'}", "Write 1500", ("1,500", "1500"), {"a": "int8[1500]"}),
        ("a: int8[1,000]", "leave it out", (",", ""), {"a": "int8[1000]"}),
        ("a: {dtype: 'int8[4]', max_shape: [4]}", "Write null", ("8[4]", "8[null]"), BOUNDED),
        (
            "a: str[9]",
            "`max_shape: [n]`",
            ("str[9]", "{dtype: str, max_shape: [9]}"),
            {"a": {"dtype": "str", "max_shape": [9]}},
        ),
        ("a: {dtype: int8, file: ../a}", "without `..`", ("../", ""), {"a": {"dtype": "int8", "file": "a"}}),
        ("a:\n\t  dtype: int8[3]", "Indent with spaces", ("\t", "  "), VECTOR),
        ("a:\xa0int8[3]", "a plain one", ("\xa0", " "), VECTOR),
        ("\u201ca\u201d: int8[3]", "straight ones", ("\u201ca\u201d", '"a"'), VECTOR),
        ("a: {dtype: int8, shape: [3}", "is closed", ("3}", "3]}"), VECTOR),
        ("a: 'int8[3]", "quote is closed", ("]", "]'"), VECTOR),
        ("<<: int8", "in quotes", ("<<", "'<<'"), {"<<": "int8"}),
        ("a: int8[3]\nbatch_size: [null]", "start it with 0", ("null", "0"), Schema(VECTOR, 0)),
        ("a: int8[3]\nattrs: {n:5}", "a space after each colon", ("n:5", "n: 5"), Schema(VECTOR, attrs={"n": 5})),
    ],
)
def test_advice_on_a_file(body, advice, change, meant):
    with pytest.raises(SchemaError) as caught:
        parse_schema(f"fields:\n  {body}\n".encode(), "s.yaml")
    assert advice in str(caught.value)
    assert parse_schema(f"fields:\n  {body.replace(*change)}\n".encode(), "s.yaml")[0] == as_schema(meant)


@pytest.mark.parametrize(
    ("mistake", "advice", "followed", "meant"),
    [
        (lambda: Schema({"a": np.integer}), "int64", lambda: Schema({"a": np.int64}), {"a": "int64"}),
        (lambda: Schema.infer({"a": 1}), "batch_dims=0", lambda: Schema.infer({"a": 1}, 0), {"a": "int64"}),
        (
            lambda: Schema.infer({"a": []}),
            "an empty array",
            lambda: Schema.infer({"a": np.zeros(0, "i1")}),
            Schema({"a": "int8"}, 0),
        ),
        (
            lambda: Schema.infer({"a": [2**53 + 1, 0.5]}, 0),
            "all floats",
            lambda: Schema.infer({"a": [float(2**53 + 1), 0.5]}, 0),
            {"a": "float64[2]"},
        ),
        (
            lambda: as_schema({"fields": VECTOR, "batch_size": 2}),
            "Schema(fields, batch_size, attrs)",
            lambda: Schema(VECTOR, 2, {}),
            Schema(VECTOR, 2),
        ),
    ],
)
def test_advice_in_python(mistake, advice, followed, meant):
    with pytest.raises(SchemaError) as caught:
        mistake()
    assert advice in str(caught.value)
    assert followed() == as_schema(meant)
