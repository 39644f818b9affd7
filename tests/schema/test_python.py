"""Schemas made in Python: from a dict, and from data."""

import dataclasses
import datetime
import subprocess
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack, tensorclass

from memmapdict import SchemaError
from memmapdict.schema import Field, Schema, as_batch_size, as_schema, dtype_name, flatten
from memmapdict.schema.dtypes import EXTENDED, PLAIN, numpy_dtype


def cyclic(container):
    if isinstance(container, dict):
        container["self"] = container
    else:
        container.append(container)
    return container


@pytest.mark.parametrize("name", PLAIN + EXTENDED)
def test_every_dtype_from_both_libraries(name):
    native = numpy_dtype(name)
    spellings = [name, getattr(torch, name), native, native.type, *([native.newbyteorder()] if name in PLAIN else [])]
    assert {dtype_name(dtype) for dtype in spellings} == {name}


@pytest.mark.parametrize(
    "dtype",
    [torch.qint8, np.dtype("O"), np.dtype("M8[s]"), np.dtype("i4,i4"), ml_dtypes.int4, np.floating, float, [], None],
)
def test_dtypes_that_cannot_be_stored(dtype):
    with pytest.raises(SchemaError):
        dtype_name(dtype)


def test_a_dict_of_fields():
    schema = Schema(
        {
            ("next", "reward"): torch.float32,
            "image": {"dtype": np.uint8, "shape": torch.Size([3, 4])},
            "next": {"done": bool, "info": {"fields": {}, "doc": "Empty"}},
            "a.b": Field("long", [-1]),
        },
        batch_size=np.int64(5),
    )
    assert list(schema.fields.items()) == [
        (("next", "reward"), Field("float32")),
        (("next", "done"), Field("bool")),
        (("image",), Field("uint8", (3, 4))),
        (("a.b",), Field("int64", (None,))),
    ]
    assert schema.groups == {("next",): None, ("next", "info"): "Empty"}
    assert repr(schema) == (
        "Schema({('next', 'reward'): 'float32', ('next', 'done'): 'bool', 'image': 'uint8[3, 4]', "
        "'a.b': 'int64[null]', ('next', 'info'): {}}, batch_size=[5])"
    )
    assert schema["next", "done"] == Field("bool")
    assert ("image" in schema, "next" in schema, 0 in schema) == (True, False, False)
    with pytest.raises(KeyError, match="Did you mean 'image'"):
        schema["imag"]
    with pytest.raises(KeyError, match="is a group"):
        schema["next"]


def test_a_schema_cannot_be_changed():
    attrs = {"sizes": [1]}
    schema = Schema({"a": "int8", "b": "str"}, attrs=attrs)
    attrs["sizes"].append(2)
    schema.attrs["sizes"].append(3)
    with pytest.raises(TypeError):
        schema.fields["c",] = Field("int8")
    with pytest.raises(AttributeError):
        schema.batch_size = (3,)
    assert {schema} == {Schema({"b": "str", "a": "int8"}, attrs={"sizes": [1]})}
    assert schema != Schema({"a": "int8", "b": "str"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"a": "int8", ("a", "b"): "int8"},), "both a leaf and a group"),
        (({("a", "b"): "int8", "a": "int8"},), "both a leaf and a group"),
        (({"a": {"b": "int8"}, ("a", "b"): "int8"},), "given twice"),
        (({1: "int8"},), "a key is a string"),
        (({"\udc80": "int8"},), "lone surrogate"),
        (({"k" * 1001: "int8"},), "the limit is 1,000"),
        ((cyclic({}),), "32 levels"),
        (({"a": Field("int8", (1,) * 31)},), "the limit is 31"),
        (({"a": "int8[1]"}, (1,) * 31), "the limit is 31"),
        (({"a": "int8[0, 1e18, 1e18]"},), "past the limit"),
        (({"a": Field("int8", file="../x")},), "leaves the store"),
        (({"a": np.zeros(3)},), "expected a dtype"),
        (({}, True), "whole number"),
        (({}, [None]), "whole number"),
        (({}, -1), "0 or more"),
        (({}, None, {"a": {1: 2}}), r"attrs\['a'\]: keys must be strings"),
        (({}, None, {"a": [b"x"]}), r"attrs\['a'\]\[0\]: a bytes cannot"),
        (({}, None, {"a": datetime.date(2024, 1, 1)}), "a date cannot"),
        (({}, None, {"a": np.datetime64(1, "ns")}), "a datetime64 cannot"),
        (({}, None, {"a": np.complex64(1)}), "a complex cannot"),
        (({}, None, {"a": 10**5000}), "2048 bits"),
        (({}, None, {"a": np.zeros(2_000_000, "int8")}), "as a leaf"),
        (({}, None, cyclic({})), "contains itself"),
    ],
    ids=lambda _: "",
)
def test_refusals(arguments, message):
    with pytest.raises(SchemaError, match=message):
        Schema(*arguments)


def test_attrs_become_plain():
    attrs = {"a": np.float32(0.5), "b": np.arange(2), "c": (np.True_, np.str_("x")), "d": np.float64(2)}
    assert repr(Schema({}, attrs=attrs).attrs) == "{'a': 0.5, 'b': [0, 1], 'c': [True, 'x'], 'd': 2.0}"


def test_what_stands_for_a_schema_or_a_batch_size():
    assert as_schema({"a": "int8"}) == Schema({"a": "int8"})
    assert [as_batch_size(value) for value in (3, [3], torch.Size([3]), np.array([3]), 3.0)] == [(3,)] * 5
    for spec, message in [(3, "found 3"), ("fields:\n", "its text"), ({"batch_size": 1, "fields": {}}, "holds only")]:
        with pytest.raises(SchemaError, match=message):
            as_schema(spec)


@pytest.mark.parametrize(
    ("value", "field"),
    [
        (np.zeros((2, 3), ">i2"), "int16[3]"),
        (torch.empty(2, 10**9, dtype=torch.bfloat16, device="meta"), "bfloat16[1000000000]"),
        ([1, 2], "int64"),
        (range(2), "int64"),
        ([1, 2.5], "float64"),
        ([[True], [False]], "bool[1]"),
        ([[], [[1.0, 2.0]]], "float64[null, 2]"),
        (["a", "bc"], "str"),
        (np.array(["a", "bc"]), "str"),
        (np.array([b"a", b"bc"], object), "bytes"),
        ([np.zeros((1, 4)), np.zeros((1, 4))], "float64[1, 4]"),
        ([np.zeros((1, 4)), np.zeros((3, 4))], "float64[null, 4]"),
        (torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(2, 4)], layout=torch.jagged), "float32[null, 4]"),
        (NonTensorStack("a", "b"), "str"),
        (NonTensorData("a", batch_size=[2]), "str"),
        (NonTensorStack(NonTensorData(np.ones((1, 4))), NonTensorData(np.ones((2, 4)))), "float64[null, 4]"),
        (NonTensorStack(NonTensorData(np.ones((1, 4))), NonTensorData(np.ones((1, 4)))), "float64[null, null]"),
        (SimpleNamespace(shape=(2, None, 3), dtype="uint8"), "uint8[null, 3]"),
    ],
    ids=lambda _: "",
)
def test_infer_a_leaf(value, field):
    assert Schema.infer({"a": value}) == Schema({"a": field}, 2)
    assert Schema.infer(value) == Schema({"data": field}, 2)


def test_infer_rows_batches_and_stores():
    row = {"x": np.zeros(3), "g": {"r": 0.5, "t": "a", "e": {}}}
    assert Schema.infer(row, batch_dims=0) == Schema({"x": "f8[3]", "g": {"r": "f8", "t": "str", "e": {}}})
    assert Schema.infer(TensorDict({"g": {"x": torch.ones(2, 3, 4)}}, [2, 3]), 2) == Schema(
        {("g", "x"): "f4[4]"}, [2, 3]
    )
    assert Schema.infer(TensorDict({}, [7])).batch_size == (7,)
    store = SimpleNamespace(schema=Schema({"x": "int8"}, 2))
    assert Schema.infer(store) is store.schema
    assert Schema.infer({"s": store, "y": [1, 2]}) == Schema({"s": {"x": "int8"}, "y": "int64"}, 2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": [1, 2], "b": [1]}, r"'a' has \[2\] and 'b' has \[1\]"),
        ({"a": 1.0}, "One row has batch_dims=0"),
        ({"a": [np.zeros(2), None]}, "key 'a': None can be stored only in a json leaf"),
        ({"a": []}, "no dtype"),
        ({"a": [[b"x", b"y"]]}, "one value a row"),
        ({"a": [1, "x"]}, "int64 and some are str"),
        ({"a": [np.zeros(1), np.zeros((1, 1))]}, "1 dims and some have 2"),
        ({"a": cyclic([])}, "contains itself"),
    ],
)
def test_what_cannot_be_inferred(data, message):
    with pytest.raises(SchemaError, match=message):
        Schema.infer(data)


def test_flatten():
    data = {"a": 1, "g": {"b": 2, "e": {}}, "h": {}, ("h", ("c",)): 3}
    assert flatten(data) == ({("a",): 1, ("g", "b"): 2, ("h", "c"): 3}, [("g", "e")])
    for bad, message in [
        ({"g": {0: 1}}, "found 0 under 'g'"),
        ({"a": 1, ("a", "b"): 2}, "both a leaf and a group"),
        ({"a": {}, ("a",): 2}, "both a leaf and a group"),
        ({"a": 1, ("a",): 2}, "given twice"),
        (cyclic({}), "contains itself"),
    ]:
        with pytest.raises(SchemaError, match=message):
            flatten(bad)


def test_flatten_tensordict_containers():
    @tensorclass
    class Step:
        x: torch.Tensor
        name: str
        absent: torch.Tensor = None

    x = torch.ones(2)
    leaves, _ = flatten(TensorDict({"step": Step(x=x, name="a", batch_size=[2]), "t": NonTensorStack("b", "c")}, [2]))
    assert leaves.pop(("step", "x")) is x
    assert leaves == {("step", "name"): ["a", "a"], ("t",): ["b", "c"]}
    assert flatten(TensorDict({"t": "row"})) == ({("t",): "row"}, [])
    rows = [TensorDict({"g": {"v": torch.ones(n, 2)}, "x": torch.ones(3), "t": str(n)}) for n in (1, 2)]
    assert Schema.infer(lazy_stack(rows)) == Schema({("g", "v"): "f4[null, 2]", "x": "f4[3]", "t": "str"}, 2)


def test_a_lazy_stack_is_stacked_by_flatten_and_not_by_infer():
    huge = TensorDict({"x": torch.zeros(()).expand(3, 10**13)}, [3])
    assert Schema.infer(lazy_stack([huge, huge], 1), 2) == Schema({"x": "float32[1e13]"}, [3, 2])
    assert flatten(lazy_stack([TensorDict({"x": n}) for n in (1, 2)]))[0]["x",].tolist() == [1, 2]


def test_neither_torch_nor_tensordict_is_loaded():
    code = (
        "import sys; from memmapdict.schema import Schema; Schema.infer({'a': [1]}); Schema({'a': 'torch.bfloat16'});"
        "print({'torch', 'tensordict'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"


def test_a_tensorclass_is_read_by_its_fields_if_tensordict_has_other_private_names():
    pair = dataclasses.make_dataclass("Pair", ["x", "absent"], namespace={"_is_tensorclass": True})
    assert Schema.infer(pair(np.zeros((2, 3), np.int8), None)) == Schema({"x": "int8[3]"}, 2)
