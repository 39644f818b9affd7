import collections
import dataclasses
import enum
import fcntl
import itertools
import multiprocessing
import os
import signal
import threading

import numpy as np
import pyarrow
import pytest
import torch
from PIL import Image
from support.loading import Samples, check_built, logged, run, sample, start, wait_until_gone
from tensordict import TensorDict

import memmapdict as md
from memmapdict import system
from memmapdict.container import draft
from memmapdict.loading import sample_writer

WAYS = pytest.mark.parametrize("way", [0, 2, "iterable"])


def build(path, dataset, way=0, **options):
    if way == "iterable":
        return md.build(path, map(dataset.__getitem__, range(len(dataset))), backend="numpy", **options)
    return md.build(path, dataset, way, backend="numpy", **options)


def fields(store):
    return {".".join(key): str(field) for key, field in store.schema.fields.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@WAYS
@pytest.mark.parametrize("length", [3, 300])
def test_every_sample_is_read_once_and_becomes_its_row(path, tmp_path, way, length):
    threads = threading.active_count()
    check_built(build(path, Samples(length, log=tmp_path / "log"), way), length)
    store = md.open(path, backend="numpy")
    assert fields(store) == {"id": "int64", "image": "uint8[2, 3]", "boxes": "float32[null, 4]", "meta.name": "str"}
    assert np.load(path / "id.npy").tolist() == list(range(length))
    indices, pids = logged(tmp_path / "log")
    assert sorted(indices) == list(range(length))
    assert (len(pids), os.getpid() in pids) == ((2, False) if way == 2 else (1, True))
    assert (threading.active_count(), multiprocessing.active_children()) == (threads, [])


Pair = collections.namedtuple("Pair", "x y")
Kind = enum.IntEnum("Kind", "CAT DOG")


@dataclasses.dataclass
class Record:
    pair: Pair
    name: str


@pytest.mark.parametrize(
    ("item", "options", "expected"),
    [
        ((np.ones(2, "f2"), 3), {}, {"0": "float16[2]", "1": "int64"}),
        ([torch.ones(2), 0.5], {}, {"0": "float32[2]", "1": "float64"}),
        ((Image.new("RGB", (4, 2)), Kind.DOG), {"keys": ["a", "b"]}, {"a": "uint8[2, 4, 3]", "b": "int64"}),
        ((np.ones(2), {"n": 3}), {"schema": {"x": "int8[2]", "y": {"n": "int8"}}}, {"x": "int8[2]", "y.n": "int8"}),
        (Pair(True, b"\0\xff"), {}, {"x": "bool", "y": "bytes"}),
        (Record(Pair(1, (1.5, 2)), "a"), {}, {"pair.x": "int64", "pair.y": "float64[2]", "name": "str"}),
        (Image.new("P", (4, 2)), {}, {"data": "uint8[2, 4]"}),
        (torch.ones(2, dtype=torch.bfloat16, requires_grad=True), {"keys": "x"}, {"x": "bfloat16[2]"}),
        ([1, 2, 3], {}, {"data": "int64[3]"}),
        (np.str_("text"), {}, {"data": "str"}),
        (TensorDict({"a": {"b": torch.ones(2)}, "t": "text"}), {}, {"a.b": "float32[2]", "t": "str"}),
    ],
)
def test_kinds_of_sample(path, item, options, expected):
    store = build(path, [item] * 20, 1, **options)
    assert (fields(store), len(store)) == (expected, 20)


def test_torch_datasets_and_stores_are_datasets(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return 5

        def __iter__(self):
            return map(sample, range(5))

    first = build(tmp_path / "a", Stream(), 2)
    check_built(first, 5)
    check_built(build(tmp_path / "b", md.open(tmp_path / "a")), 5)
    pairs = md.build(tmp_path / "c", torch.utils.data.TensorDataset(torch.eye(40), torch.arange(40)), 2)
    assert torch.equal(pairs["0"], torch.eye(40))


def test_a_generator_may_reuse_its_memory(path):
    def reused():
        row = np.zeros(2)
        for index in range(50):
            row[:] = index
            yield row

    assert md.build(path, reused())["data"][:, 0].tolist() == list(range(50))


@pytest.mark.parametrize("nothing", [[], np.array([])])
def test_empty_lists_take_the_form_of_later_rows(path, nothing):
    rows = [{"boxes": nothing}] * 40 + [{"boxes": np.ones((n, 4), "f4")} for n in (1, 2)]
    store = build(path, rows)
    assert fields(store) == {"boxes": "float32[null, 4]"}
    assert [len(row) for row in store.read()["boxes"]] == [0] * 40 + [1, 2]


@WAYS
def test_a_late_sample_of_another_size_widens_the_field_and_keeps_the_work(path, tmp_path, way):
    faults = {100: {"image": np.ones((5, 3), "u1")}, 150: {"image": np.ones((1, 1), "u1")}, 170: {"id": 0.5}}
    dataset = Samples(200, faults, tmp_path / "log")
    with pytest.warns(RuntimeWarning) as caught:
        store = build(path, dataset, way)
    caught = [warning for warning in caught if warning.category is RuntimeWarning]  # Python 3.12 warns of each fork
    assert [str(warning.message)[:10] for warning in caught] == ["sample 100", "sample 150", "sample 170"]
    assert "'image' from uint8[2, 3] to uint8[null, 3]" in str(caught[0].message)
    assert all(logged(tmp_path / "log")[0].count(index) == 1 for index in range(100))
    assert (fields(store)["image"], fields(store)["id"]) == ("uint8[null, null]", "float64")
    batch = store.read()
    for key in ("image", "boxes", "id"):
        assert [row.tolist() for row in batch[key]] == [np.asarray(dataset[i][key]).tolist() for i in range(200)]
    assert sorted(os.listdir(tmp_path)) == ["log", "store"]


@WAYS
@pytest.mark.parametrize("index", [3, 70])
@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"image": ...}, "image"),
        ({"extra": 1}, "extra"),
        ({"image": 7}, "image"),
        ({"image": np.full((2, 3), 300)}, "image"),
        ({"id": "seven"}, "id"),
        ({"image": None}, "image"),
        ({"boxes": np.ones(4, "f4")}, "boxes"),
        ({"meta": {"name": 5}}, "name"),
    ],
)
def test_a_bad_sample_is_named_with_its_key(path, way, index, change, key):
    with pytest.raises(md.SchemaError, match=rf"^sample {index}: [^\n]*'{key}'"):
        build(path, Samples(80, {index: change}), way)
    with pytest.raises((md.FormatError, FileNotFoundError)):
        md.open(path)


@pytest.mark.parametrize(
    ("dataset", "options", "error", "message"),
    [
        (torch.utils.data.DataLoader(range(8), 4), {}, TypeError, "each would become one row"),
        (Samples, {}, TypeError, "Samples is not a dataset. Call it"),
        (sample, {}, TypeError, "sample is not a dataset. Call it"),
        (Samples(3), {"keys": ["id"]}, md.SchemaError, "keys of its own, such as 'image'"),
        ([{"captions": [b"a", b"b"]}], {}, md.SchemaError, "sample 0: 'captions' is a list of byte strings"),
        (Samples(3, {2: {"boxes": np.ones(4, np.float32)}}), {}, md.SchemaError, r"2: .* the value has shape \[4\]"),
    ],
)
def test_common_mistakes_are_explained(path, dataset, options, error, message):
    with pytest.raises(error, match=message):
        build(path, dataset, **options)
    assert not path.exists()


def test_a_loader_is_a_dataset_only_if_it_gives_samples_or_is_made_an_iterator(path, tmp_path):
    store = build(path, torch.utils.data.DataLoader(range(4), None))
    with pytest.raises(TypeError, match="each would become one row"):
        build(tmp_path / "batches", md.Loader(store, 2))
    assert build(tmp_path / "batches", iter(md.Loader(store, 2)))["data"].tolist() == [[0, 1], [2, 3]]


def test_a_given_schema_is_never_widened(path):
    with pytest.raises(md.SchemaError, match=r"sample 1: 'x' is float32\[2\], and the value has shape \[3\]"):
        build(path, [np.ones(2), np.ones(3)], schema={"x": "float32[2]"})


@WAYS
def test_after_an_error_the_build_resumes_at_that_sample(path, tmp_path, way):
    with pytest.raises(OSError, match="at sample 70 of the dataset"):
        build(path, Samples(100, {70: OSError("bad file")}), way)
    for attempt in (md.open, lambda path: md.concat([path])):
        with pytest.raises(md.FormatError, match="not complete"):
            attempt(path)
    check_built(build(path, Samples(100, log=tmp_path / "log"), way), 100)
    assert sorted(logged(tmp_path / "log")[0]) == ([*range(100)] if way == "iterable" else [0, *range(69, 100)])


@pytest.mark.parametrize("workers", [0, 2])
def test_stop_iteration_does_not_pass_for_the_end(path, workers):
    with pytest.raises(RuntimeError, match="sample 50: the dataset raised StopIteration"):
        build(path, Samples(60, {50: StopIteration()}), workers)


def test_a_dead_worker_is_reported(path):
    with pytest.raises(RuntimeError, match="killed by signal 9"):
        build(path, Samples(100, {70: "die"}), 2)
    check_built(build(path, Samples(100), 2), 100)


@pytest.mark.parametrize(("workers", "fault"), [(0, "die"), (2, "kill parent")])
def test_a_killed_build_resumes_and_leaves_no_worker(path, tmp_path, workers, fault):
    code = """
        import memmapdict.loading.sample_writer
        memmapdict.loading.sample_writer.PIECE_SECONDS = 0.002
        md.build(sys.argv[1], Samples(1000, {800: sys.argv[3]}, sys.argv[4]), int(sys.argv[2]), backend="numpy")
    """
    run(code, path, workers, fault, tmp_path / "first", status=-signal.SIGKILL)
    wait_until_gone(logged(tmp_path / "first")[1])
    with pytest.raises(md.FormatError, match="not complete"):
        md.open(path)
    check_built(build(path, Samples(1000, log=tmp_path / "second"), workers), 1000)
    assert len(logged(tmp_path / "second")[0]) < 700


def test_a_process_that_the_dataset_forked_does_not_hold_up_the_resume(path):
    code = """
        class Forking(Samples):
            def __getitem__(self, index):
                if index == 30 and not os.fork():
                    print(os.getpid(), flush=True)
                    os.kill(os.getppid(), signal.SIGKILL)
                    time.sleep(60)
                    os._exit(0)
                time.sleep(60 * (index == 30))
                return sample(index)

        md.build(sys.argv[1], Forking(40), backend="numpy")
    """
    with start(code, path) as builder:
        orphan = int(builder.stdout.readline())
        try:
            assert builder.wait() == -signal.SIGKILL
            with open(path / "@build") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises where the build would wait
            check_built(build(path, Samples(40)), 40)
        finally:
            os.kill(orphan, signal.SIGKILL)


@pytest.mark.parametrize("way", [0, "iterable"])
def test_after_a_power_loss_only_flushed_rows_count(path, monkeypatch, way):
    monkeypatch.setattr(sample_writer, "PIECE_SECONDS", -1)
    monkeypatch.setattr(draft, "_FLUSH_SECONDS", -1)
    with pytest.raises(OSError, match="stop"):
        build(path, Samples(100, {30: OSError("stop")}), way)
    monkeypatch.setattr(draft, "_FLUSH_SECONDS", 1e9)
    with pytest.raises(OSError, match="stop"):
        build(path, Samples(100, {70: OSError("stop")}), way)
    with open(path / "id.npy", "r+b") as file:
        file.seek(4096 + 30 * 8)
        file.write(bytes(40 * 8))
    monkeypatch.setattr(system, "boot_id", lambda: b"another boot now")
    check_built(build(path, Samples(100), way), 100)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Samples(99), {}, "that had 100 samples, and this has 99"),
        (Samples(100), {"way": "iterable"}, "no length"),
        (Samples(100), {"schema": {"id": "int32"}}, "'id' was int64, and is int32"),
        (Samples(100, {0: {"image": np.zeros((3, 3), "u1")}}), {}, "sample 0 does not fit"),
        (Samples(100, {0: {"image": np.zeros((2, 3), "f4")}}), {}, "'image' was uint8, and is float32"),
        (Samples(100, {0: {"more": 1}}), {}, "'more'"),
    ],
)
def test_a_resume_notices_another_dataset_and_loses_nothing(path, tmp_path, dataset, options, message):
    with pytest.raises(OSError, match="stop"):
        build(path, Samples(100, {70: OSError("stop")}))
    with pytest.raises(md.SchemaError, match=f"70 rows from an unfinished build.*{message}"):
        build(path, dataset, **options)
    check_built(build(path, Samples(100, log=tmp_path / "log")), 100)
    assert len(logged(tmp_path / "log")[0]) == 32


def test_a_resume_notices_a_shorter_or_changed_iterable(path):
    with pytest.raises(OSError, match="stop"):
        build(path, Samples(100, {70: OSError("stop")}), "iterable")
    with pytest.raises(md.SchemaError, match="ends after 60 samples"):
        build(path, Samples(60), "iterable")
    with pytest.warns(RuntimeWarning, match="'id' of sample 0 has changed"):
        build(path, Samples(100, {0: {"id": 5}}), "iterable")


@pytest.mark.parametrize("how", ["list", "workers", "iterable", "table"])
def test_a_resume_notices_samples_that_have_shifted(path, how):
    def build(numbers):
        samples = [{"n": number} for number in numbers]
        dataset = {"iterable": iter, "table": pyarrow.Table.from_pylist}.get(how, list)(samples)
        return md.build(path, dataset, 2 * (how == "workers"), schema={"n": "uint8"}, backend="numpy")

    with pytest.raises(md.SchemaError, match="300"):
        build([1, 2, 3, 4, 300, 5])
    with pytest.warns(RuntimeWarning, match="'n' of sample 3 has changed"):
        assert build([1, 9, 2, 3, 4, 5])["n"].tolist() == [1, 2, 3, 4, 4, 5]


@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 5)])
def test_lost_progress_is_named_and_overwrite_starts_again(path, damage):
    with pytest.raises(OSError, match="stop"):
        build(path, Samples(100, {70: OSError("stop")}))
    damage(path / "@build")
    with pytest.raises(md.FormatError, match="missing or damaged"):
        build(path, Samples(100))
    check_built(build(path, Samples(9), overwrite=True), 9)


def test_only_overwrite_replaces_a_store_and_nothing_replaces_a_folder(path, tmp_path):
    build(path, Samples(5))
    samples = map(sample, itertools.count())
    with pytest.raises(FileExistsError, match="overwrite=True"):
        md.build(path, samples)
    assert next(samples)["id"] == 0
    check_built(build(path, Samples(7), overwrite=True), 7)
    with pytest.raises(FileExistsError, match="not a store"):
        build(tmp_path, Samples(5), overwrite=True)


def test_workers_draw_different_random_numbers(path):
    class Noise(Samples):
        def __getitem__(self, index):
            return np.random.random(), torch.rand((), dtype=torch.float64)

    assert [len(set(leaf.tolist())) for leaf in build(path, Noise(200), 2).values()] == [200, 200]


def test_an_empty_dataset_needs_a_schema(path):
    with pytest.raises(md.SchemaError, match="empty"):
        build(path, [])
    assert len(build(path, [], 2, schema={"x": "int64"})) == 0


def test_progress(tmp_path, capsys):
    build(tmp_path / "a", Samples(30))
    assert capsys.readouterr().err == ""
    build(tmp_path / "b", Samples(30), progress=True)
    assert "30/30" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("dataset", "options", "error", "message"),
    [
        ({"x": [1]}, {}, TypeError, "md.save"),
        (5, {}, TypeError, "not iterable"),
        ([1], {"workers": -1}, ValueError, "workers"),
        ([(1, 2)], {"keys": ["a", "a"]}, ValueError, "distinct"),
        ([(1, 2)], {"keys": ["a"]}, md.SchemaError, "sample 0: it has 2 items"),
        ([{"x": []}], {}, md.SchemaError, "'x' is an empty list"),
        ([1], {"schema": md.Schema.infer({"x": np.ones(5)})}, md.SchemaError, "batch_size"),
    ],
)
def test_bad_arguments_make_nothing(path, dataset, options, error, message):
    with pytest.raises(error, match=message):
        md.build(path, dataset, **options)
    assert not path.exists()


@pytest.mark.parametrize("late", [1, 20])
@pytest.mark.parametrize("kind", [np.float64, float])
def test_inferred_floats_widen_where_a_sample_would_be_rounded(tmp_path, recwarn, late, kind):
    times = [np.float32(1)] * late + [kind(0.5), kind(1_700_000_001.5)]
    store = md.build(
        tmp_path / "store", [{"time": time, "half": np.float32(1) if time == 1 else 0.5} for time in times]
    )
    assert store["time"].tolist() == [float(time) for time in times]
    assert store.schema["half"].dtype == "float32" and len(recwarn) == (late > 16)


STAMP, NAN = 1_700_000_000_000_000_001, float("nan")


@pytest.mark.parametrize(
    ("values", "way"),
    [
        ([2**53 + 1, NAN], 0),
        ([NAN, STAMP], 0),
        *[([STAMP] * 40 + [NAN], way) for way in (0, 2, "iterable")],
        *[([NAN] * 40 + [STAMP], way) for way in (0, 2, "iterable")],
        ([[STAMP, NAN]], 0),
        ([[0.5, 0.5]] * 20 + [[STAMP, NAN]], 0),
        ([[STAMP], [1, 2]] * 10 + [[NAN]], 0),
        ([np.float32(0.5)] * 20 + [np.int64(STAMP)], 0),
        ([1j, STAMP], 0),
    ],
)
def test_inferred_floats_never_round_an_int(path, values, way):
    with pytest.raises(md.SchemaError, match=r"^sample \d+: 'time'.* cannot represent \d{16}"):
        build(path, [{"time": value} for value in values], way)


@pytest.mark.parametrize("late", [1, 20])
@pytest.mark.parametrize(("first", "last"), [(2**60, 0.5), (0.5, 2**60), (np.float32(0.5), 2**24 + 1)])
def test_inferred_floats_take_the_ints_that_they_can_hold(path, recwarn, late, first, last):
    assert build(path, [first] * late + [last])["data"].tolist() == [first] * late + [last]
