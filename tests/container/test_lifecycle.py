"""A store on a real directory against a model, through any sequence of changes by two handles."""

import contextlib
import os
import shutil

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support import container as c

import memmapdict as md
from memmapdict.disk.leaves import LeafFile

keys = st.sampled_from([*c.KEYS, ("A",), ("g", "e")])


class Lifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.path = self.cleanup.enter_context(c.scratch()) / "store"

    def teardown(self):
        self.cleanup.close()

    @initialize(schema=c.schemas, inner=st.sampled_from([(), (2,)]), rng=c.generators, backend=c.backends)
    def create(self, schema, inner, rng, backend):
        self.schema, self.inner, self.rng, self.backend = dict(schema), inner, rng, backend
        self.store, self.model = c.make(self.path, schema, (0, *inner), rng, backend)
        self.other = md.open(self.path, "r+", backend="numpy")
        self.length, self.attrs, self.older = 0, {}, None

    def grow(self, new, count):
        self.model = {key: np.concatenate([leaf, new[key]]) for key, leaf in self.model.items()}
        self.length += count

    @rule()
    def append(self):
        new = c.random_model(self.rng, self.schema, (1, *self.inner))
        self.store.append(c.as_batch({key: leaf[0, ...] for key, leaf in new.items()}))
        self.grow(new, 1)

    @rule(count=st.sampled_from([3, 0, 1, 40]))
    def extend(self, count):
        new = c.random_model(self.rng, self.schema, (count, *self.inner))
        self.store.extend(c.as_batch(new))
        self.grow(new, count)

    @precondition(lambda self: self.length < 40)
    @rule()
    def extend_with_itself(self):
        self.store.extend(self.store[::-1])
        self.grow({key: leaf[::-1] for key, leaf in self.model.items()}, self.length)

    @rule()
    def append_a_row_that_lacks_a_key(self):
        row = c.random_model(self.rng, dict(list(self.schema.items())[1:]), self.inner)
        with pytest.raises(md.SchemaError, match="every key"):
            self.store.append(c.as_batch(row))

    @precondition(lambda self: self.length)
    @rule()
    def overwrite(self):
        rows = self.rng.integers(-self.length, self.length, 3)
        new = c.random_model(self.rng, self.schema, (3, *self.inner))
        self.store[rows] = c.as_batch(new)
        for key, leaf in new.items():
            self.model[key][rows] = leaf

    @rule(key=keys, field=c.dense_fields)
    def add(self, key, field):
        if key not in self.schema:
            self.schema[key] = field
        leaf = self.model[key] = c.random_leaf(self.rng, self.schema[key], (self.length, *self.inner))
        self.store[key] = leaf.tolist() if leaf.dtype == object else leaf.copy()

    @rule(data=st.data(), key=keys)
    def copy_a_leaf(self, data, key):
        old = data.draw(st.sampled_from(list(self.schema)))
        if key not in self.schema:
            self.store[key] = self.store[old]
            self.schema[key], self.model[key] = self.schema[old], self.model[old].copy()

    @precondition(lambda self: len(self.schema) > 1)
    @rule(data=st.data())
    def drop(self, data):
        key = data.draw(st.sampled_from(list(self.schema)))
        del self.store[key], self.schema[key], self.model[key]

    @rule(data=st.data(), new=keys)
    def rename(self, data, new):
        old = data.draw(st.sampled_from(list(self.schema)))
        if new not in self.schema:
            self.store.rename_key_(old, new)
            self.schema[new], self.model[new] = self.schema.pop(old), self.model.pop(old)

    @rule(name=st.sampled_from("xy"), value=st.sampled_from([None, 1, "no", [1.5, {"a": "b"}]]))
    def set_attr(self, name, value):
        self.store.attrs[name] = self.attrs[name] = value

    @rule()
    def change_hands(self):
        self.store, self.other = self.other.refresh(), self.store

    @rule()
    def reopen(self):
        self.store.close()
        self.store = md.open(self.path, "r+", backend=self.backend)
        for key, field in self.schema.items():
            if not field.varying_dims and len(key) == 1 and key[0].islower():
                assert np.load(self.path / f"{key[0]}.npy").tobytes() == self.model[key].tobytes()

    @rule()
    def take_a_view(self):
        self.older = self.store[:], self.length

    @invariant()
    def agrees(self):
        assert self.store.batch_size == (self.length, *self.inner)
        assert dict(self.store.schema.fields) == self.schema
        assert self.store.attrs == self.attrs
        c.assert_holds(self.store[np.arange(self.length)[-6:]], {key: leaf[-6:] for key, leaf in self.model.items()})

    @rule()
    def read_everything(self):
        c.assert_holds(md.open(self.path, backend="numpy"), self.model)
        if self.older:
            view, length = self.older
            c.assert_holds(view.refresh()[:5], {key: leaf[:length][:5] for key, leaf in self.model.items()})
            assert len(view) == length


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = c.examples(20, stateful_step_count=25)


@pytest.mark.parametrize("url", ["s3://bucket/data", "local:///data", "file:///data"])
def test_a_url_is_not_taken_for_a_relative_path(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        md.create(url, {"x": "int64"})
    assert not list(tmp_path.iterdir())


def test_a_sealed_store_is_not_overwritten(store):
    store.seal()
    with pytest.raises(PermissionError, match="sealed"):
        md.create(store.path, {"x": "int64"}, overwrite=True)
    md.verify(store.path)
    store.unseal()
    assert not len(md.create(store.path, {"x": "int64"}, overwrite=True))


def test_a_copy_of_a_store_that_is_being_written_warns_of_its_rows(tmp_path):
    store = md.save(tmp_path / "live", {"x": [1, 2], "y": [1, 2]})
    store.append({"x": 3, "y": 3})
    store.flush()
    shutil.copytree(store.path, tmp_path / "copy")
    assert len(md.open(tmp_path / "copy")) == 3
    store.append({"x": 4, "y": 4})
    for name in ("x.npy", "state"):  # as if `y.npy` had been copied a moment earlier
        shutil.copy(store.path / name, tmp_path / "copy")
    with pytest.warns(RuntimeWarning, match="or it was copied.* row 3 may be wrong"):
        md.open(tmp_path / "copy")
    md.repair(tmp_path / "copy", drop_unflushed=True)
    assert md.open(tmp_path / "copy")["y"].tolist() == [1, 2, 3]
    store.path.rename(tmp_path / "moved")
    assert len(md.open(tmp_path / "moved")) == 4


def test_a_flush_moves_the_times_that_a_backup_goes_by(tmp_path):
    buffer = md.ReplayBuffer(tmp_path / "buffer", 4, prioritized=True)
    buffer.extend({"x": np.arange(4)})
    files = [buffer.path / name for name in ("state", "x.npy", "@replay/priorities.npy", "@replay/tree.npy")]
    for file in files:
        os.utime(file, (1, 1))
    buffer.add({"x": 9}, priority=5)  # into pages that are dirty already
    buffer.close()
    assert all(file.stat().st_mtime > 1 for file in files)
    os.utime(files[1], (1, 1))
    md.open(buffer.path, "r+").flush()
    assert files[1].stat().st_mtime == 1


@pytest.mark.parametrize("step", [lambda store: store.flush(), lambda store: store.append(store[0].read())])
def test_a_writer_learns_that_a_leafs_file_was_replaced_under_it(store, step):
    shutil.copy(store.path / "n.npy", store.path / "other")
    os.replace(store.path / "other", store.path / "n.npy")
    store[[0]] = {"n": [77]}
    with pytest.raises(md.FormatError, match=r"n\.npy was replaced or removed while the store was open"):
        step(store)


def test_a_leaf_can_be_mapped_while_another_thread_makes_it_grow(store, monkeypatch):
    table, check = store._plan.source, LeafFile.open

    def grow_after_opening(file, *arguments):
        monkeypatch.undo()
        opened = check(file, *arguments)
        store.extend({"x": np.ones((50_000, 3), "float32"), "n": 0, "g": {"u": 0}})
        return opened

    store.append(store[0].read())
    table.unmap()
    monkeypatch.setattr(LeafFile, "open", grow_after_opening)
    assert store[[1]]["x"].tolist() == [[3, 4, 5]] and store[[50_006]]["x"].tolist() == [[1, 1, 1]]
