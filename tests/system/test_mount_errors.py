"""A file that another host has removed gives ESTALE. Here it is planted in each call that can give it."""

import errno
import os

import pytest
from platforms.scenarios import X, save

import memmapdict as md
from memmapdict.system.platforms import current


def stale(*arguments, **options):
    raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))


USES = {
    "pread": ("pread", lambda store: store[[3, 1]], [(os, "preadv"), (os, "fstat"), (current, "open_file")]),
    "late mapping": ("mmap", lambda store: store["x"], [(os, "fstat"), (current, "open_file"), (os, "stat")]),
    "refresh": ("mmap", lambda store: store.refresh(), [(os, "stat"), (os, "read")]),
    "attrs": ("mmap", lambda store: store.attrs.update(a=1), [(os, "stat"), (current, "write_some")]),
}


@pytest.mark.parametrize(("use", "call"), [(use, call) for use in USES for call in range(len(USES[use][2]))])
def test_a_stale_file_is_one_that_was_replaced(use, call, tmp_path, monkeypatch):
    io, work, calls = USES[use]
    save(tmp_path / "store", {"x": X}, sync=False)
    store = md.open(tmp_path / "store", "r+" if use == "attrs" else "r", backend="numpy", io=io)
    if use == "late mapping":
        store._plan.source.unmap()
    with pytest.raises(md.FormatError, match=r"store.* was replaced.*Open it again"), monkeypatch.context() as patch:
        patch.setattr(*calls[call], stale)
        work(store)


def test_a_schema_that_another_host_replaces_as_it_is_read_is_read_again(tmp_path, monkeypatch):
    save(tmp_path / "store", {"x": X}, sync=False)
    reads = iter([stale, stale])
    monkeypatch.setattr(os, "read", lambda *arguments, real=os.read: next(reads, real)(*arguments))
    assert len(md.open(tmp_path / "store", backend="numpy")) == 6 and next(reads, None) is None
