"""The disk fills: an `OSError` with the bytes needed and free, old rows intact, no SIGBUS and no litter.

These tests need a fixture `disk`, which is a `SizeLimit` in tests/disk and a `SmallDisk` in tests/heavy.
"""

import contextlib
import errno
import os
import resource

import numpy as np
import pytest
from support.disk import FIELDS, finish, load, make, numbers_in, plain, row, rows, start

import memmapdict as md

SIZE = 4 << 20


class SmallDisk:
    """A mounted file system of `SIZE` bytes. Work runs in a child, so that a SIGBUS fails only its own test."""

    def __init__(self, path):
        self.path = path

    def run(self, work):
        return finish(start(work))

    def fill(self):
        with open(self.path / "filler", "wb", buffering=0) as file:
            for size in (1 << 16, 1024, 1024):
                os.fsync(file.fileno())
                with contextlib.suppress(OSError):
                    while file.write(bytes(size)):
                        pass

    def make_room(self):
        os.unlink(self.path / "filler")


class SizeLimit(SmallDisk):
    """A limit on the size of files, which needs no rights. It cannot make a write to a hole fail."""

    def run(self, work):
        return super().run(lambda: (self.make_room(), work()))

    def fill(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))

    def make_room(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, resource.RLIM_INFINITY))


@contextlib.contextmanager
def no_space():
    with pytest.raises(OSError, match=r"[\d,]+ bytes are needed and [\d,]+ are free") as caught:
        yield
    assert caught.value.errno in (errno.ENOSPC, errno.EFBIG)


def names(path):
    return {str(found.relative_to(path)) for found in path.rglob("*")} - {"filler"}


class FullDiskTests:
    """What holds on every kind of `disk`."""

    def test_making_a_store_that_does_not_fit(self, disk):
        def work():
            make(disk.path / "old", 5).close()
            (disk.path / "empty").mkdir()
            before = names(disk.path)
            for full in (False, True):
                if full:
                    disk.fill()
                for name in ("new", "empty", "old"):
                    with no_space():
                        md.create(disk.path / name, FIELDS, 10 if full else 10_000, overwrite=True, backend="numpy")
                    for data in (np.ones(SIZE, np.int16), ["x" * (SIZE // 4)] * 5):
                        with no_space():
                            md.save(disk.path / name, {"x": data}, overwrite=True, backend="numpy")
                    assert names(disk.path) == before
            assert numbers_in(load(disk.path / "old")) == list(range(5))

        assert disk.run(work) == 0

    def test_a_batch_that_does_not_fit_gives_its_space_back(self, disk):
        def work():
            store = make(disk.path / "store", 5)
            sizes = lambda: {file: file.stat().st_size for file in (disk.path / "store").rglob("*.npy")}  # noqa: E731
            before = sizes()
            for batch in (rows(range(4000)), {**rows(range(5)), "text": ["x" * (SIZE // 4)] * 5}):
                with no_space():
                    store.extend(batch)
                assert sizes() == before
            store.append(row(5))
            assert numbers_in(load(disk.path / "store")) == list(range(6))

        assert disk.run(work) == 0

    @pytest.mark.parametrize("sparse", [False, True])
    def test_appending_until_the_disk_is_full(self, disk, sparse):
        def work():
            store = make(disk.path / "store", sparse=sparse)
            with no_space():
                while True:
                    store.extend(rows(range(len(store), len(store) + 50)))
            with no_space():
                while True:
                    store.append(row(len(store)))
            length = len(store)
            store.close()
            assert length * 1200 > SIZE // 3
            assert numbers_in(load(disk.path / "store")) == list(range(length))
            assert len(np.load(disk.path / "store" / "id.npy")) == length
            md.verify(disk.path / "store")

        assert disk.run(work) == 0

    def test_changes_on_a_full_disk(self, disk):
        def work():
            path = disk.path / "store"
            store = make(path, 4)
            store.append(row(4))
            before = names(disk.path)
            disk.fill()
            store.set_at_("id", 1, 0)
            with no_space():
                store[[1]] = {**rows([9]), "text": ["x" * 50_000]}
            with no_space():
                store["group", "new"] = np.ones((5, 9000))
            if not isinstance(disk, SizeLimit):
                for change in (lambda: store.attrs.update(a="x" * 5000), store.seal):
                    with no_space():
                        change()
            store.flush()
            assert names(disk.path) == before
            assert numbers_in(load(path)) == list(range(5))
            disk.make_room()
            store.close()
            assert md.Schema.from_yaml(path / "schema.yaml").batch_size == (5,)

        assert disk.run(work) == 0

    @pytest.mark.parametrize("codec", [None, "zstd"])
    @pytest.mark.parametrize("kind", [md.ReplayBuffer, md.EpisodeBuffer])
    def test_a_ring_whose_heap_cannot_grow_evicts_nothing(self, disk, kind, codec):
        def work():
            def step(obs, following):
                return {"obs": obs, "next_obs": following, "note": obs, "reward": 0, "terminated": 0, "truncated": 0}

            heaped = {key: {"dtype": "bytes", "codec": codec} for key in ("obs", "next_obs", "note")}
            schema = {**heaped, "reward": "float32", "terminated": "bool", "truncated": "bool"}
            buffer, large = (
                kind(disk.path / "buffer", 3, schema, backend="numpy"),
                np.random.default_rng(0).bytes(90_000),
            )
            buffer.extend(step([b"a", b"b", b"c"], [b"b", b"c", b"d"]))
            before = plain(buffer[:])
            disk.fill()
            for write in (step(b"d", large), step(large, b"e")):
                with no_space():
                    buffer.add(write)
            with no_space():
                buffer.update([1], {"note": large})
            with no_space():
                buffer.snapshot(disk.path / "copy")
            assert plain(buffer[:]) == before
            buffer.add(step(b"d", b"e"))
            disk.make_room()
            buffer.add(step(b"e", large))
            assert buffer[:]["next_obs"] == [b"d", b"e", large] and not buffer[:]["truncated"].any()
            buffer.close()
            md.verify(disk.path / "buffer")

        assert disk.run(work) == 0
