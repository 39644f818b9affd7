"""With `tied=True`, what is one in memory is one on disk."""

import operator
import pickle

import numpy as np
import pytest
import torch
from support import cli
from support import container as c
from support.checkpoints import exactly
from support.disk import contents, flip, without_syncs

import memmapdict as md

W = torch.arange(4096.0).reshape(64, 64)
STATE = {"embed": {"weight": W}, "bias": torch.ones(64), "head": {"weight": W}}


@pytest.fixture
def path():
    with c.scratch() as folder, without_syncs():
        yield folder / "ckpt"


def files(path):
    return sorted(str(file.relative_to(path)) for file in path.rglob("*.npy"))


@pytest.mark.parametrize("codec", [None, "zstd"])
def test_a_tensor_is_stored_once_and_read_under_both_keys(path, codec):
    store = md.save(path, STATE, tied=True, codec=codec)
    assert not any(name.startswith("head") for name in files(path))
    assert (path / "schema.yaml").read_text().startswith("format: memmapdict/2\n")
    for handle in (store, md.open(path, io="pread"), pickle.loads(pickle.dumps(store)), md.concat([path, path])):
        assert torch.equal(handle[[3, 1]]["head", "weight"], W[[3, 1]])
    assert torch.equal(pickle.loads(pickle.dumps(store["head", "weight"]))[:], W)
    state = md.load(path)
    assert exactly(state) == exactly(STATE)
    assert state["head"]["weight"] is state["embed"]["weight"]
    md.verify(path)


def test_a_model_comes_back_tied(path):
    model = torch.nn.Sequential(torch.nn.Embedding(64, 64), torch.nn.Linear(64, 64))
    model[1].weight = model[0].weight
    state = {
        "model": model.state_dict(),
        "listed": [model[0].weight, model[1].weight],
        "array": model[1].bias.data.numpy(),
    }
    md.save(path, state, tied=True)
    assert files(path) == ["model/0.weight.npy", "model/1.bias.npy"]
    found = md.load(path)
    assert exactly(found) == exactly(state)
    found["model"]["0.weight"].zero_(), found["array"].fill(0)
    assert not found["listed"][1].any() and not found["model"]["1.bias"].any()


Z = torch.tensor([1j, 2])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (W, W.clone()),
        (W, W.T),
        (W, W[:8]),
        (W[:8], W[1:9]),
        (W, W.view(-1)),
        (W, W.view(torch.int32)),
        (Z, Z.conj()),
        (W[:0], W[:0]),
        (W.numpy(), W.numpy()[:, ::-1]),
        (3, 3),
    ],
)
def test_what_only_overlaps_or_is_equal_is_not_tied(path, one, other):
    store = md.save(path, {"one": one, "other": other}, tied=True)
    assert files(path) == ["one.npy", "other.npy"]
    assert (store["other"] == torch.as_tensor(other.copy() if isinstance(other, np.ndarray) else other)).all()
    assert (path / "schema.yaml").read_text().startswith("format: memmapdict/1\n")
    store.zero_()


def test_nothing_is_tied_unless_asked(path):
    md.save(path, STATE)["head", "weight"] = 0
    assert torch.equal(md.load(path)["embed"]["weight"], W)


@pytest.mark.parametrize("codec", [None, "zstd"])
@pytest.mark.parametrize("mode", ["saved", "r", "r+"])
def test_every_write_is_refused(path, mode, codec):
    store = md.save(path, STATE, tied=True, codec=codec, sync=False)
    store = store if mode == "saved" else md.open(path, mode)
    before, row = contents(path), store.read(0)
    for write in (
        lambda: store.fill_("head", 0),
        lambda: store.set_at_("bias", 0, [1]),
        lambda: store.append(row),
        lambda: operator.setitem(store, 1, row),
        lambda: operator.setitem(store, "new", torch.ones(64)),
        lambda: operator.delitem(store, "embed"),
        lambda: store.rename_key_("embed", "other"),
        lambda: store.attrs.update(a=1),
    ):
        with pytest.raises(PermissionError, match=r"has tied leaves, so it is read-only.*md.save\(new_path, store\)"):
            write()
    with pytest.raises(PermissionError):
        store["bias"][0] = 0
    assert contents(path) == before
    assert "read-only" in repr(store)
    store.close()
    md.save(path, md.open(path), overwrite=True).fill_("head", 0)
    assert torch.equal(md.load(path)["embed"]["weight"], W)


def test_a_seal_covers_the_one_file(path):
    md.save(path, STATE, tied=True).seal()
    md.verify(path)
    cli.output("unseal", path), cli.output("seal", path)
    flip(path / "embed/weight.npy", 5000)
    with pytest.raises(md.FormatError) as caught:
        md.verify(path)
    assert len(caught.value.findings) == 1


def test_a_repair_keeps_the_ties_or_drops_both_keys(path):
    md.save(path, STATE, tied=True).close()
    assert md.repair(path) == []
    (path / "state").unlink()
    md.repair(path)
    assert exactly(md.load(path)) == exactly(STATE)
    (path / "embed/weight.npy").unlink()
    assert "Dropped leaf ('head', 'weight'), which was tied to it." in md.repair(path)[1]
    assert list(md.open(path, "r+").zero_().keys(True, True)) == ["bias"]


def test_copies_have_each_key_and_are_tied_only_if_asked(path):
    store, new = md.save(path, STATE, tied=True), path.with_name("new")
    md.convert(path, new).fill_("embed", 0)
    assert torch.equal(md.load(new)["head"]["weight"], W)
    md.export(store, file := path.with_suffix(".safetensors"))
    assert torch.equal(md.open(file)["head", "weight"], W)
    for source in (store, store[:8], md.load(path)):
        md.save(new, source, overwrite=True, tied=True)
        assert files(new) == ["bias.npy", "embed/weight.npy"]
    assert len(md.create(new, path / "schema.yaml", overwrite=True).zero_()) == 64


def test_a_tie_that_cannot_be_kept_is_refused(path):
    with pytest.raises(md.SchemaError, match="Give both the same codec"):
        md.save(path, STATE, tied=True, codec={"head": "zstd"})
    with pytest.raises(md.SchemaError, match="'rows' has a tied tensor among its rows"):
        md.save(path, {"rows": [W, W]}, 2, tied=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("memmapdict/2", "memmapdict/1", "has no tied leaves"),
        ('["embed", "weight"]', '["embed"]', "'embed', which is no leaf"),
        ('["embed", "weight"]', '["bias"]', "which has another field"),
        ('["embed", "weight"]', '["head", "weight"]', "which has no files of its own"),
        ('["embed", "weight"]', "embed", "a list of names"),
        (', ["embed", "weight"]', "", "pairs of keys"),
        ("generation: 0", "generation: 0, capacity: 64", "a ring cannot"),
    ],
)
def test_an_edited_tie_is_refused(path, old, new, message):
    md.save(path, STATE, tied=True).close()
    md.open(path)
    (path / "schema.yaml").write_text((path / "schema.yaml").read_text().replace(old, new))
    with pytest.raises(md.FormatError, match=message):
        md.open(path)
