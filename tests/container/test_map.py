"""`store.map`, into the store itself and into a new one."""

import io
import itertools
import os
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from support.disk import finish, start, stopped_at, without_syncs

import memmapdict as md

pytestmark = pytest.mark.usefixtures("no_syncs")


@pytest.fixture
def no_syncs():
    with without_syncs():
        yield


@pytest.fixture
def source(tmp_path):
    return md.save(tmp_path / "source", {"n": np.arange(20)}, backend="numpy")


@pytest.fixture(params=["in place", "to a path"])
def path(request, tmp_path):
    return None if request.param == "in place" else tmp_path / "mapped"


def runs(batch):
    return {"run": [list(range(n // 8 + 1)) for n in batch["n"].tolist()], "g": {"twice": batch["n"] * 2}}


def check_runs(store, length=20):
    assert [row.tolist() for row in store["run"]] == [list(range(n // 8 + 1)) for n in range(length)]
    assert store["g", "twice"].tolist() == list(range(0, 2 * length, 2))
    md.verify(store.path)
    assert not [name for name in os.listdir(store.path) if name[0] in "@."]


def failing(fn, at, seen=None):
    def wrapped(batch):
        if at in batch["n"]:
            raise ZeroDivisionError
        (seen if seen is not None else []).append(int(batch["n"][0]))
        return fn(batch)

    return wrapped


@pytest.mark.parametrize("workers", [0, 2])
def test_results_become_leaves_whose_fields_widen(source, path, workers):
    mapped = source.map(runs, path, 3, workers)
    assert (mapped is source, "n" in mapped) == (path is None, path is None)
    check_runs(md.open(mapped.path))
    assert str(mapped.schema["run"]) == "int64[null]"


def test_a_store_with_room_to_spare_can_grow_afterwards(source):
    source.append({"n": 20})
    source.select("n").map(runs, codec={"run": "zstd"})
    source.append({"n": 21, "run": [0, 1, 2], "g": {"twice": 42}})
    check_runs(md.open(source.path), 22)
    assert source.schema["run"].codec.name == "zstd"


def test_a_group_gets_the_keys_that_its_function_returns(mixed):
    whole = mixed["g"].map(lambda batch: {"size": [len(text) for text in batch["text"]]})
    assert whole["g", "size"].tolist() == mixed["g", "size"].tolist() == [1, 0, 2, 1]


def test_padded_batches_a_schema_and_tensors_that_need_gradients(mixed, tmp_path):
    weight = torch.ones((), requires_grad=True)
    schema = md.Schema({"sum": "float16"}, attrs={"model": "sum"})
    mapped = mixed.map(lambda batch: {"sum": batch["tokens"].sum(1) * weight}, tmp_path / "m", pad=0, schema=schema)
    assert (mapped["sum"].tolist(), mapped["sum"].dtype, mapped.attrs) == ([1, 0, 63, 30], torch.half, schema.attrs)


def test_more_batch_dims(tmp_path, path):
    grid = md.save(tmp_path / "grid", {"n": np.arange(12).reshape(4, 3)}, (4, 3), backend="numpy")
    mapped = grid.map(lambda batch: {"half": batch["n"] // 2 if batch["n"].min() < 6 else batch["n"] / 2}, path, 2)
    assert (mapped.batch_size, mapped["half"].ravel().tolist()) == ((4, 3), [0, 0, 1, 1, 2, 2, *np.arange(6, 12) / 2])


@pytest.mark.parametrize("empty", [0, 1])
def test_a_batch_with_nothing_found(source, empty):
    nothing = [np.zeros((0, 4)), []][empty]
    source.map(lambda batch: {"boxes": [nothing if n % 2 == empty else [[1] * 4] for n in batch["n"]]}, batch_size=1)
    assert str(source.schema["boxes"]) == "int64[null, 4]"
    assert [len(row) for row in source["boxes"]] == [empty, 1 - empty] * 10


@pytest.mark.parametrize(
    ("early", "late", "field"),
    [
        ([], [0.5], "float64[null]"),
        ([], [[1, 2]], "int64[null, 2]"),
        ("a", None, "json"),
        (None, "a", "json"),
        (1, None, "json"),
        ([1, 2], [1, None], "json"),
    ],
)
def test_first_batches_that_do_not_show_the_field(source, early, late, field):
    source.map(lambda batch: {"x": [early if n < 10 else late for n in batch["n"]]}, batch_size=5)
    assert str(source.schema["x"]) == field
    assert [row.tolist() if hasattr(row, "tolist") else row for row in source["x"]] == [early] * 10 + [late] * 10


def test_another_view_that_starts_alike_does_not_resume(source, tmp_path):
    with pytest.raises(ZeroDivisionError):
        source.map(failing(runs, 13), tmp_path / "mapped", 4)
    with pytest.raises(md.SchemaError, match="batch at row 8"):
        source.subset(np.r_[0:4, 19:3:-1]).map(runs, tmp_path / "mapped", 4)


def test_image_files_are_kept(source, path):
    def png(n):
        Image.new("L", (4 + n // 10, 4), int(n)).save(file := io.BytesIO(), "png")
        return file.getvalue()

    mapped = source.map(lambda batch: {"image": [png(n) for n in batch["n"]]}, path, 5, codec="png")
    assert mapped.encoded("image").tolist() == [png(n) for n in range(20)]


def test_no_rows(tmp_path, path):
    mapped = md.create(tmp_path / "none", {"n": "int32"}).map(lambda batch: {"x": batch["n"] / 2}, path, workers=2)
    assert (len(mapped), mapped.schema["x"].dtype) == (0, "float32")


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_shows_nothing_and_the_same_call_resumes(source, path, workers):
    with pytest.raises(ZeroDivisionError) as caught:
        source.map(failing(runs, 13), path, 4, workers)
    assert "at rows 12 to 15" in str(caught.value.__notes__) and "12 rows before it" in str(caught.value.__notes__)
    assert list(md.open(source.path).keys()) == ["n"]
    if path:
        with pytest.raises(md.FormatError, match="not complete"):
            md.open(path)
    check_runs(source.map(failing(runs, -1, seen := []), path, 4))
    assert seen == [0, 8, 12, 16]


@pytest.mark.parametrize(
    ("other", "options", "difference"),
    [
        (lambda batch: {**runs(batch), "g": {"twice": batch["n"] + 1}}, {}, "other values of"),
        (lambda batch: {"other": batch["n"]}, {}, "the keys 'other'"),
        (runs, {"codec": "zstd"}, "the codec zstd"),
    ],
)
def test_two_functions_never_mix(source, path, other, options, difference):
    with pytest.raises(ZeroDivisionError):
        source.map(failing(runs, 13), path, 4)
    if path:
        with pytest.raises(md.SchemaError, match=difference):
            source.map(other, path, 4, **options)
        source.map(failing(other, -1, seen := []), path, 4, overwrite=True, **options)
    else:
        with pytest.warns(RuntimeWarning, match=f"starts anew.*{difference}"):
            source.map(failing(other, -1, seen := []), path, 4, **options)
    assert seen[-5:] == [0, 4, 8, 12, 16]


def test_a_killed_map_resumes(source, path):
    def dying(batch):
        if 13 in batch["n"]:
            os.kill(os.getpid(), signal.SIGKILL)
        return runs(batch)

    assert os.waitpid(start(source.map, dying, path, 4), 0)[1] == signal.SIGKILL
    md.verify(source.path)
    check_runs(source.map(failing(runs, -1, seen := []), path, 4))
    assert seen == [0, 8, 12, 16]


def test_a_map_that_is_killed_at_any_line_that_changes_the_disk_is_all_or_nothing(tmp_path):
    for step in itertools.count():
        store = md.save(tmp_path / str(step), {"n": np.arange(10)}, backend="numpy")
        if not stopped_at(step, lambda store=store: store.map(runs, batch_size=8)):
            break
        found = md.open(store.path, "r+", backend="numpy")
        if list(found.keys()) != ["n"]:
            assert found["g", "twice"].tolist() == list(range(0, 20, 2))
            found["g", "twice"][9] = -1  # which must not come back from a draft
            del found["g"], found["run"]
        check_runs(found.map(runs, batch_size=8), 10)
    assert step > 40


def test_two_maps_of_one_store_take_turns(source):
    def adding(key):
        source.map(lambda batch: {key: batch["n"] + ord(key)}, batch_size=1)

    for child in [start(adding, key) for key in "ab"]:
        assert finish(child) == 0
    assert (source.refresh()["a"][5], source["b"][5]) == (102, 103)


def test_rows_that_were_added_meanwhile(source):
    def adding(batch):
        if 19 in batch["n"]:
            md.open(source.path, "r+").append({"n": 20})
        return runs(batch)

    with pytest.raises(md.SchemaError, match="21 rows by now"):
        source.map(adding)
    check_runs(source.refresh().map(runs), 21)


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda batch: None, TypeError, "rows 0 to 9 it returned None"),
        (lambda batch: {}, md.SchemaError, "no keys"),
        (lambda batch: {"x": batch["n"].sum()}, md.SchemaError, "'x' is one value, and the batch has 10 rows"),
        (lambda batch: {"x": batch["n"][1:]}, md.SchemaError, "'x' has 9 rows"),
        (lambda batch: {f"x{batch['n'][0]}": batch["n"]}, md.SchemaError, "rows 10 to 19: it has the keys 'x10'"),
        (lambda batch: {"x": ["a"] * 10 if batch["n"][0] else batch["n"]}, md.SchemaError, "str, and in the rows"),
        (lambda batch: {"x": [0.5 if batch["n"][0] else 2**53 + 1] * 10}, md.SchemaError, "cannot represent"),
        (lambda batch: {"x": [2**53 + 1 if batch["n"][0] else 0.5] * 10}, md.SchemaError, "cannot represent"),
        (lambda batch: batch, md.SchemaError, "has the key 'n' already"),
        (lambda batch: {"n": {"x": batch["n"]}}, md.SchemaError, "has the key 'n' already"),
        (lambda batch: next(iter(())), RuntimeError, "StopIteration"),
        ("n", TypeError, "not a str"),
    ],
)
def test_a_wrong_function_changes_nothing(source, fn, error, message):
    with pytest.raises(error, match=message):
        source.map(fn, batch_size=10)
    assert list(md.open(source.path).keys()) == ["n"]


def test_where_results_cannot_go_is_said_before_any_work(source, tmp_path):
    ring = md.ReplayBuffer(tmp_path / "ring", 4, {"n": "int64"})
    other = md.save(tmp_path / "other", {"n": [1]})
    other.seal()
    for store, path, error in [
        (source[2:], None, TypeError),
        (md.concat([source, source]), None, TypeError),
        (source[0], tmp_path / "new", TypeError),
        (md.open(source.path), None, PermissionError),
        (other, None, PermissionError),
        (md.open(ring.path, "r+"), None, md.SchemaError),
        (source, other.path, FileExistsError),
        (source, source.path, ValueError),
    ]:
        with pytest.raises(error):
            store.map(lambda batch: 1 / 0, path)
    assert not list(tmp_path.glob("*/@map*"))
