"""Nothing that is done to a read-only store changes a file, a later read, or the life of the process."""

import operator
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import container as c

import memmapdict as md
from memmapdict import system
from memmapdict.system import memory_map


@pytest.fixture
def frozen(store):
    """A read-only handle. The test fails if any file, or what the handle reads, has changed at its end."""
    store.close()
    handle = md.open(store.path)

    def state():
        files = {path: path.read_bytes() for path in handle.path.rglob("*") if path.is_file()}
        return files, handle["x"].tolist(), handle[[0, 5]]["x"].tolist(), handle["x"][[0, 5]].tolist()

    before = state()
    yield handle
    assert state() == before


ON_A_HANDLE = {
    "rows": lambda s: s.__setitem__([0], {"n": 1}),
    "key": lambda s: s.__setitem__("n", 1),
    "new key": lambda s: s.__setitem__("m", 1),
    "view": lambda s: s[1:]["g"].fill_("u", 1),
    "zero": lambda s: s.zero_(),
    "append": lambda s: s.append(s[0]),
    "del": lambda s: s.__delitem__("n"),
    "rename": lambda s: s.rename_key_("n", "m"),
    "attrs": lambda s: s.attrs.update(a=1),
    "lazy leaf": lambda s: s[::-1]["x"].__setitem__((slice(None), 0), 1),
    "join": lambda s: md.concat([s, s.path]).set_("n", 1),
    "flattened": lambda s: s.select("x").flatten(0, 1).set_("x", 1),
    "tensordict": lambda s: s.as_tensordict().zero_(),
    "out": lambda s: s[::-1].read(out=s.to_dict()),
}
ON_A_TENSOR = {
    "assign": lambda x: x.__setitem__(0, 1),
    "assign by array": lambda x: x.__setitem__([0], 1),
    "+=": lambda x: operator.iadd(x, 1),
    "method": lambda x: x.normal_(),
    "function": lambda x: torch.neg_(x),
    "out": lambda x: torch.ones(6, 3, out=x),
    "outs": lambda x: torch.sort(-x, out=(x, torch.empty(6, 3, dtype=torch.int64))),
    "view": lambda x: x.view(-1)[2:].unsqueeze(0).T.copy_(torch.tensor(1.0)),
    "bits": lambda x: x.view(torch.int32).zero_(),
    "split": lambda x: x.unbind()[1].zero_(),
    "iteration": lambda x: next(iter(x)).zero_(),
    "data": lambda x: x.data.zero_(),
    "detach": lambda x: x.detach().zero_(),
    "no-op conversion": lambda x: x.float().cpu().contiguous().zero_(),
    "inplace flag": lambda x: torch.nn.functional.hardtanh(x, -1.0, 1.0, True),
    "init": lambda x: torch.nn.init.constant_(x, 1),
    "foreach": lambda x: torch._foreach_add_([x], 1),
    "aten": lambda x: torch.ops.aten.add_.Scalar(x, 1),
    "apply": lambda x: x.apply_(lambda _: 1),
}


@pytest.mark.parametrize("name", ON_A_HANDLE)
def test_writes_to_a_handle_raise(frozen, name):
    with pytest.raises(PermissionError, match="read-only"):
        ON_A_HANDLE[name](frozen)


@pytest.mark.parametrize("name", ON_A_TENSOR)
def test_writes_to_a_tensor_raise(frozen, name):
    leaf = frozen["x"]
    with pytest.raises(PermissionError, match="read-only"):
        ON_A_TENSOR[name](leaf)
    assert leaf.flatten().tolist() == list(range(18))


def test_arrays_are_unwritable_and_results_are_plain(frozen):
    leaf = frozen["x"]
    for array in (leaf.numpy(), np.asarray(leaf[1:]), md.open(frozen.path, backend="numpy")["x"]):
        assert not array.flags.writeable
    for result in (leaf + 1, leaf.clone(), leaf[[0]], leaf.double(), leaf.max(0).values):
        assert type(result.zero_()) is torch.Tensor


def test_a_write_through_a_raw_alias_is_lost(frozen):
    torch.from_dlpack(frozen["x"]).fill_(-1)
    torch.from_dlpack(torch.utils.dlpack.to_dlpack(frozen["x"])).fill_(-1)
    frozen["x"].untyped_storage().fill_(255)
    with pytest.warns(UserWarning, match="not writable"), c.every_torch_warning():
        torch.from_numpy(md.open(frozen.path, backend="numpy")["x"]).fill_(-1)
    assert frozen["x"].min() == 0


@pytest.mark.parametrize(
    "detach", [lambda x: x.resize_(99), lambda x: x.set_(), lambda x: setattr(x, "data", torch.zeros(6, 3))]
)
def test_a_tensor_cannot_be_taken_off_its_file(store, detach):
    leaf = store["x"]
    with pytest.raises(RuntimeError, match="off its file"):
        detach(leaf)
    leaf.share_memory_()[0, 0] = 9
    assert store["x"][0, 0] == 9


def test_a_read_only_leaf_follows_the_file(store):
    leaf = md.open(store.path)["n"]
    assert leaf[0] == 0
    store["n"] = 7
    assert leaf[0] == 7


def test_read_only_leaves_do_not_use_up_mappings(frozen, monkeypatch):
    before = memory_map.MemoryMap.count()
    assert sum(int(frozen[row % 6]["n"]) for row in range(300)) == 750
    assert memory_map.MemoryMap.count() <= before + 2  # idle ones are kept, to be used again
    monkeypatch.setattr(system, "most_mappings", lambda: 2 * before + 100)
    held = [frozen[row % 6]["n"] for row in range(2 * before + 300)]
    assert memory_map.MemoryMap.count() < 2 * before + 100 and held[7] == 1


def test_a_store_that_cannot_be_written(mixed):
    """On a read-only mount where this user may make one, and else with no write permission."""
    mixed.close()
    program = """
import sys, numpy as np, memmapdict as md
store = md.open(sys.argv[1], backend="numpy")
print(store[[2]]["g"]["text"], store["n"].tolist(), md.concat([store, store])["tokens"][7].tolist())
store.refresh().flush(), store.release(), store.close()
try:
    md.open(sys.argv[1], "r+")
except PermissionError:
    print("refused")
"""
    mount = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && "$@"',
        mixed.path,
    ]
    if subprocess.run(["env", *mount, "true"], capture_output=True).returncode:
        mount = []
        for path in mixed.path.rglob("*"):
            path.chmod(0o555 if path.is_dir() else 0o444)
        if not os.getuid():  # root's capabilities would override the permissions
            mount = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    done = subprocess.run([*mount, sys.executable, "-c", program, mixed.path], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("['né'] [0, 1, 2, 3] [30]\nrefused\n", "")
