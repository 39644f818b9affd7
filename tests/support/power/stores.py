"""Writers of stores and checkpoints."""

import contextlib
import os
import re

import numpy as np
import pytest
from support.power.rows import (
    NUMPY,
    PLAIN,
    VALUES,
    Flushed,
    assert_alone,
    assert_column,
    assert_rows,
    assert_sound,
    read,
    row,
    rows,
    warnings_of,
)

import memmapdict as md


class Appends:
    """`sizes` are the lengths at which batches end."""

    def __init__(self, schema, codec, sizes):
        self.schema, self.codec, self.sizes = schema, codec, sizes

    def write(self, path):
        schema, (first, second, third) = self.schema, self.sizes
        store = md.create(path, schema, codec=self.codec, **NUMPY)
        store.extend(rows(schema, range(first)))
        store.flush()
        yield Flushed(first, first)
        store.extend(rows(schema, range(first, second)))
        yield Flushed(first, second)
        if self.codec:
            assert np.load(path / "text@dictionary.npy").size
        store.flush()
        yield Flushed(second, second)
        for number in range(second, third):
            store.append(row(schema, number))
        yield Flushed(second, third)
        store.close()
        yield Flushed(third, third)

    def check(self, path, before, after, rng):
        schema = self.schema
        if before is None:
            with md.create(path, schema, overwrite=True, codec=self.codec, **NUMPY) as store:
                store.extend(rows(schema, range(3)))
            return assert_sound(path, schema, range(3))
        assert np.load(path / "id.npy")[: before.rows].tolist() == list(range(before.rows))
        with warnings_of() as warned:
            store = md.open(path, **NUMPY)
        trusted = length = len(store)
        if warned and (doubted := re.search(r"rows? ([\d,]+).* may be wrong", warned[0])):
            trusted = int(doubted[1].replace(",", ""))
        assert trusted in (before.rows, after.rows)
        assert warned or trusted >= before.written
        assert_rows(read(store, 0, trusted), schema, range(trusted))
        if self.codec:  # a compressed row is whole, or empty if it is its entry that was lost
            assert all(text in ("", VALUES["text"](number)) for number, text in enumerate(read(store)["text"]))
        if not warned:
            assert_sound(path, schema, range(length))
        elif rng.integers(2):
            with warnings_of():
                md.repair(path, drop_unflushed=True)
            assert_sound(path, schema, range(length := trusted))
        else:
            with warnings_of():
                md.open(path, "r+", **NUMPY).flush()
            md.repair(path)  # text may have lost a page in the middle of a letter
        with md.open(path, "r+", **NUMPY) as store:
            store.extend(rows(schema, range(9000, 9020)))
        md.verify(path)
        assert_rows(read(store := md.open(path, **NUMPY), 0, trusted), schema, range(trusted))
        assert_rows(read(store, length), schema, range(9000, 9020))


class Overwrites:
    """Rows 10 to 29 of a store get the values of others, in place, and it is then sealed."""

    old, new = list(range(40)), [*range(10), *range(110, 130), *range(30, 40)]

    def write(self, path):
        store = md.save(path, rows(PLAIN, self.old), **NUMPY)
        yield "saved"
        store[10:30] = rows(PLAIN, self.new[10:30])
        yield "written"
        store.flush()
        yield "flushed"
        store.seal()
        yield "sealed"
        store.unseal()
        yield "unsealed"

    def check(self, path, before, after, rng):
        if before is None and not path.exists():
            return
        with warnings_of() as warned:
            store = md.open(path, **NUMPY)
        if not warned:
            assert_sound(path, PLAIN, self.old if before in (None, "saved") else self.new)
            if before == after:
                with pytest.raises(PermissionError) if before == "sealed" else contextlib.nullcontext():
                    md.open(path, "r+", **NUMPY).append(row(PLAIN, 0))
            return
        assert before in ("saved", "written")
        assert "all rows are in doubt" in warned[0]
        assert_rows(store[np.r_[:10, 30:40]], PLAIN, [*range(10), *range(30, 40)])
        with warnings_of():
            md.repair(path)
            store = md.open(path, "r+", **NUMPY)
        with store:
            store[10:30] = rows(PLAIN, self.new[10:30])
        assert_sound(path, PLAIN, self.new)


class Repairs:
    """A store of 40 rows has lost the end of one file."""

    def write(self, path):
        md.save(path, rows(PLAIN, range(40)), **NUMPY)
        with open(path / "id.npy", "r+b") as file:
            file.truncate(4096 + 8 * 25)
            os.fsync(file.fileno())
        yield "damaged"
        md.repair(path)
        yield "repaired"

    def check(self, path, before, after, rng):
        if before == "damaged":
            md.repair(path)
        if before:
            assert_sound(path, PLAIN, range(25))
            assert_column(np.load(path / "repair@1/dropped/group/fixed.npy"), "fixed", range(25, 40))


class Saves:
    """With `in_folder`, the first save fills a directory that is there already."""

    def __init__(self, in_folder):
        self.in_folder = in_folder

    def write(self, path):
        if self.in_folder:
            path.mkdir()
        md.save(path, rows(PLAIN, range(30)), **NUMPY)
        yield range(30)
        with open(path / "README", "w") as file:
            file.write("The user's own.")
            file.flush()
            os.fsync(file.fileno())
        md.save(path, rows(PLAIN, range(100, 120)), overwrite=True, **NUMPY)
        yield range(100, 120)

    def check(self, path, before, after, rng):
        numbers = None
        if before or (path / "schema.yaml").exists():
            ids = md.open(path, **NUMPY)["id"]
            numbers = range(ids[0], ids[-1] + 1)
            assert numbers in (before, after)
            assert_sound(path, PLAIN, numbers)
        if before == range(100, 120):
            assert (path / "README").read_text() == "The user's own."
        md.save(path, rows(PLAIN, range(5)), overwrite=numbers is not None, **NUMPY)
        assert_sound(path, PLAIN, range(5))
        assert_alone(path)
        if numbers == range(100, 120):
            assert (path / "README").read_text() == "The user's own."


class Checkpoints:
    def __init__(self, sync):
        self.sync = sync

    def state(self, step):
        weights = np.arange(5000, dtype=np.float32) + step
        return {"model": {"in": weights, "out": weights}, "optimizer": {0: [weights * 2, 0.9]}, "step": step}

    def write(self, path):
        for step in 1, 2:
            md.save(path, self.state(step), overwrite=True, sync=self.sync, tied=True, **NUMPY)
            yield step

    def check(self, path, before, after, rng):
        if self.sync and (before or path.exists()):
            found = md.load(path, **NUMPY)
            assert found["step"] in (before, after)
            np.testing.assert_equal(found, self.state(found["step"]))
            md.verify(path)
        elif path.exists():  # nothing is promised, but that wrong values do not pass for right ones
            with contextlib.suppress(md.FormatError), warnings_of() as warned:
                md.load(path, **NUMPY)
                warned.append("loaded")
            assert warned != ["loaded"]
        md.save(path, self.state(3), overwrite=True, **NUMPY)
        np.testing.assert_equal(md.load(path, **NUMPY), self.state(3))
        assert_alone(path)


class Keys:
    """Each key is named for the kind of its values. With `unflushed`, rows have been appended since the last flush."""

    def __init__(self, unflushed):
        self.unflushed = unflushed

    def keys(self, store):
        return sorted(store.schema.fields), dict(store.attrs)

    def write(self, path):
        store = md.save(path, rows({"id": "", "tokens": ""}, range(30)), **NUMPY)
        yield self.keys(store)
        if self.unflushed:
            store.extend(rows({"id": "", "tokens": ""}, range(30, 60)))
        store["new", "text"] = rows(PLAIN, range(len(store)))["text"]
        yield self.keys(store)
        store.rename_key_("tokens", ("moved", "tokens"))
        yield self.keys(store)
        del store["new"]
        yield self.keys(store)
        store.attrs["note"] = "kept"
        yield self.keys(store)
        store.map(self.mapped, batch_size=10)
        yield self.keys(store)

    def mapped(self, batch):
        return rows({"fixed": "", "text": ""}, batch["id"].tolist())

    def check(self, path, before, after, rng):
        if before is None:
            return
        with warnings_of() as warned:
            assert self.keys(md.open(path, **NUMPY)) in (before, after)
        if warned:
            assert self.unflushed
            with warnings_of():
                md.repair(path, drop_unflushed=True)
        with md.open(path, "r+", **NUMPY) as store:
            if ("fixed",) not in store.schema.fields:
                store.map(self.mapped, batch_size=10)
            store["last", "id"] = np.arange(len(store))
        md.verify(path)
        batch = read(store := md.open(path, **NUMPY))
        assert len(store) in (30, 60)
        for key in store.schema.fields:
            assert_column(batch[key[0]][key[1]] if key[1:] else batch[key[0]], key[-1], range(len(store)))
        assert len(list(path.glob("[!@]*/*.npy"))) == sum(
            1 + (key[-1] != "id") for key in store.schema.fields if key[1:]
        ) + len(list(path.glob("repair@*/*.npy")))
