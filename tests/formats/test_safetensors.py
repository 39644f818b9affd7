import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.formats import assert_holds

import memmapdict as md
from memmapdict.schema.dtypes import EXTENDED, PLAIN


def test_every_dtype_and_the_metadata():
    names = [name for name in (*PLAIN, *EXTENDED) if name != "complex128"]
    tensors = {f"a.{name}": torch.arange(1, 4).to(getattr(torch, name)) for name in names}
    save_file(tensors | {"empty": torch.zeros(0, 2), "one": torch.tensor(1.0)}, "a.safetensors", {"format": "pt"})
    store = md.open("a.safetensors")
    assert_holds(store, load_file("a.safetensors"))
    assert store.attrs == {"format": "pt"}
    md.export(store, "b.safetensors")
    assert_holds(load_file("b.safetensors"), load_file("a.safetensors"))


def write(header, data):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    Path("a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)


def entry(start, stop, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize("padding", range(4))
def test_a_header_that_leaves_the_data_unaligned(padding):
    write(json.dumps({"x": entry(0, 8)}) + " " * padding, torch.tensor([1.5, 2.5]).numpy().tobytes())
    assert md.open("a.safetensors")["x"].sum() == 4
    assert_holds(md.open("a.safetensors"), load_file("a.safetensors"))


@pytest.mark.parametrize(
    ("header", "size"),
    [
        ({"x": entry(0, 8)}, 9),
        ({"x": entry(4, 12)}, 12),
        ({"x": entry(0, 8), "y": entry(4, 12)}, 12),
        ({"x": entry(0, 8, [3])}, 8),
        ({"x": entry(8, 0)}, 8),
        ({"x": entry(0, 8, [-1, -2])}, 8),
        ({"x": entry(0, 8, dtype="F4")}, 8),
        ({"x": [0, 8]}, 8),
        ({"x": {}}, 0),
        (f'{{"x": {json.dumps(entry(0, 8))}, "x": {json.dumps(entry(0, 8))}}}', 8),
    ],
)
def test_each_way_that_a_header_can_be_wrong(header, size):
    write(header, bytes(size))
    with pytest.raises(md.FormatError, match=r"a\.safetensors"):
        md.open("a.safetensors")
