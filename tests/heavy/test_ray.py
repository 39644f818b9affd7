"""The source and the sink, with Ray's own tasks, blocks and write planner, run in this process.

No cluster is started here, and retries are played by calling `write` again. test_ray_cluster.py has a real one.
"""

import os
import runpy

import ml_dtypes
import numpy as np
import pytest
from support.pages import ROOT

import memmapdict as md

os.environ.update(RAY_ENABLE_AUTO_CONNECT="0", RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

import pyarrow as pa
import ray
from ray.data.block import BlockAccessor
from ray.data.datasource import WriteResult
from support.ray_tasks import attempt, contents, read, write

from memmapdict.integrations.ray import MemmapDictSink, MemmapDictSource

# Ray warns about the defaults of its own DataContext.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.data.context")

SCHEMA = {
    "id": "int64",
    "flag": "bool",
    "obs": {"pixels": "uint8[2, 3]", "mask": "bool[3]", "deep": {"half": "float16", "brain": "bfloat16[2]"}},
    "large": "uint64",
    "eighth": "float8_e4m3fn",
    "wave": "complex64[2]",
    "tokens": "int32[null]",
    "boxes": "bfloat16[null, 4]",
    "grid": "float64[null, null]",
    "caption": "str",
    "blob": "bytes",
}


@pytest.fixture(autouse=True)
def no_cluster():
    yield
    assert not ray.is_initialized()


@pytest.fixture
def store(tmp_path):
    store, rng = md.create(tmp_path / "in", SCHEMA, backend="numpy"), np.random.default_rng(0)
    for n in range(23):
        deep = {"half": n / 7, "brain": np.array([n / 3, [np.inf, -0.0, 1e30][n % 3]], ml_dtypes.bfloat16)}
        row = {"id": n, "flag": n % 2 == 0, "large": np.uint64(2**64 - 1 - n), "eighth": n / 8}
        row["obs"] = {"pixels": rng.integers(256, size=(2, 3)), "mask": rng.random(3) < 0.5, "deep": deep}
        row |= {"wave": np.array([n + 1j, 0.1j], np.complex64), "tokens": np.arange(n // 4, dtype=np.int32)}
        row |= {"boxes": rng.random((n % 3, 4)), "grid": rng.random((n % 2, n % 5))}
        store.append({**row, "caption": "é\0" * (n % 3), "blob": bytes(n % 4)})
    return store


#: What lies between the source and the sink: nothing, or the conversions of a `map_batches` or a repartition.
BETWEEN = {
    "nothing": lambda block: block,
    "numpy": lambda block: BlockAccessor.batch_to_block(BlockAccessor.for_block(block).to_batch_format("numpy")),
    "sliced": lambda block: pa.concat_tables([block.slice(0, 1), block.slice(1)]),
}


@pytest.mark.parametrize("parallelism", [1, 6, 99])
@pytest.mark.parametrize("between", BETWEEN)
def test_rows_round_trip_exactly(store, tmp_path, between, parallelism):
    tasks = read(MemmapDictSource(tmp_path / "in"), parallelism)
    write(MemmapDictSink(tmp_path / "out", store.schema), [list(map(BETWEEN[between], task)) for task in tasks])
    assert contents(md.concat(tmp_path / "out", backend="numpy")) == contents(store)
    assert len(os.listdir(tmp_path / "out")) == min(parallelism, 23)
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]
    again = read(MemmapDictSource(tmp_path / "out"), 2)
    assert [n for task in again for block in task for n in block["id"].to_pylist()] == list(range(23))


def test_without_a_schema_the_columns_give_it(store, tmp_path):
    kept = store.exclude("wave", "eighth", "boxes", ("obs", "deep", "brain"))
    write(MemmapDictSink(tmp_path / "out"), read(MemmapDictSource(kept), 6))
    assert contents(md.concat(tmp_path / "out", backend="numpy")) == contents(kept)


def test_compressed_rows_round_trip(store, tmp_path):
    kept = store.exclude("wave", "eighth", "boxes", ("obs", "deep", "brain"))
    packed = md.save(tmp_path / "packed", kept, codec=dict.fromkeys(kept.keys(True, True), "zstd"))
    tasks = [[*first, *second] for first, second in zip(*[iter(read(MemmapDictSource(packed), 4))] * 2, strict=True)]
    write(MemmapDictSink(tmp_path / "out", codec={"tokens": "zstd", ("obs", "pixels"): "png"}), tasks)
    out = md.concat(tmp_path / "out", backend="numpy")
    assert contents(out) == contents(kept) and out.schema["tokens"].codec.name == "zstd"
    files = out.encoded(("obs", "pixels")).tolist()
    write(MemmapDictSink(tmp_path / "files", {"x": "uint8[2, 3]"}, codec={"x": "png"}), [[pa.table({"x": files})]])
    assert md.concat(tmp_path / "files").encoded("x").tolist() == files


def test_the_source_takes_views_limits_and_a_block_size(store):
    source, context = MemmapDictSource(store.select("id", "obs")[20:2:-2], separator="."), ray.data.DataContext()
    context.target_max_block_size = 1
    tasks = read(source, 2, per_task_row_limit=3, data_context=context)
    assert [[block["id"].to_pylist() for block in task] for task in tasks] == [[[20], [18], [16]], [[12], [10], [8]]]
    assert tasks[0][0].column_names == ["id", "obs.pixels", "obs.mask", "obs.deep.half", "obs.deep.brain"]
    assert read(MemmapDictSource(store[:0]), 4) == []
    whole = MemmapDictSource(store)
    store.extend(store[[0, 1]])
    assert sum(task.metadata.num_rows for task in whole.get_read_tasks(3)) == 23


def test_the_size_of_many_rows_is_estimated_from_all_over_the_store(tmp_path):
    rows = 100_000
    store = md.save(tmp_path / "s", {"id": np.arange(rows), "text": ["x" * (row // 1000) for row in range(rows)]})
    assert MemmapDictSource(store).estimate_inmemory_data_size() == pytest.approx(store.nbytes, rel=0.01)
    assert MemmapDictSource(store.select("id")).estimate_inmemory_data_size() == 8 * rows


def test_structs_and_lists_become_groups_and_variable_leaves(tmp_path):
    rows = [{"a": {"b": n, "c": [0.5] * n}, "pairs": [[n, 1]] * (n + 1)} for n in range(3)]
    table = pa.Table.from_pylist(rows)
    write(MemmapDictSink(tmp_path / "out"), [[table.slice(0, 1)], [table.slice(0, 0)], [table.slice(1)]])
    found = md.concat(tmp_path / "out", backend="numpy").read()
    assert found["a"]["b"].tolist() == [0, 1, 2]
    assert [row.tolist() for row in found["a"]["c"]] == [row["a"]["c"] for row in rows]
    assert [row.tolist() for row in found["pairs"]] == [row["pairs"] for row in rows]
    write(MemmapDictSink(tmp_path / "pandas"), [[pa.table({"x": [1, 2], "y": ["a", "b"]}).to_pandas()]])
    assert md.concat(tmp_path / "pandas", backend="numpy").read()["y"] == ["a", "b"]


def test_only_the_attempts_that_ray_accepted_count(store, tmp_path):
    def dying(blocks):
        yield from blocks
        raise ConnectionError("the node is lost")

    tasks, sink = read(MemmapDictSource(store), 2), MemmapDictSink(tmp_path / "out", SCHEMA)
    sink.on_write_start()
    with pytest.raises(ConnectionError):
        attempt(sink, 0, dying(tasks[0]))
    attempt(sink, 1, tasks[0])  # it ended, but its answer was lost
    results = [attempt(sink, number, blocks) for number, blocks in enumerate(tasks)]
    attempt(sink, 0, tasks[1])  # it was given up on, and went on
    assert not (tmp_path / "out").exists()
    assert len(md.concat(tmp_path)) == 23
    sink.on_write_complete(WriteResult.combine(*results))
    assert contents(md.concat(tmp_path / "out", backend="numpy")) == contents(store)
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


@pytest.mark.parametrize(
    ("schema", "second", "message"),
    [
        (None, {"x": [0.5]}, "Give the sink a schema"),
        ({"x": "int64"}, {"x": [0.5]}, "'x'"),
        (None, {"x": [1, None]}, "'x' has nulls"),
        (None, {"x": [[1, None]]}, "'x' has a null inside a list"),
        (None, {"x": [[[1], [1, 2]]]}, "differ in length"),
        (None, {"x": [["a"]]}, "cannot hold"),
        (None, {"x": pa.array([1], pa.timestamp("s"))}, "cannot hold"),
        (None, {"x": [{"y": 1}], "x/y": [2]}, "two columns"),
    ],
)
def test_a_failed_job_leaves_nothing(tmp_path, schema, second, message):
    with pytest.raises(md.SchemaError, match=message):
        write(MemmapDictSink(tmp_path / "out", schema), [[pa.table(second)], [pa.table({"x": [1]})]])
    assert os.listdir(tmp_path) == []


def test_json_goes_out_as_json_and_takes_any_column(tmp_path):
    rows = [{"a": [1, None]}, None, "é"]
    store = md.create(tmp_path / "in", {"x": "json"}, 0)
    store.extend({"x": rows})
    write(MemmapDictSink(tmp_path / "out"), read(MemmapDictSource(store), 2))
    assert list(md.concat(tmp_path / "out", backend="numpy")["x"][:]) == rows
    write(MemmapDictSink(tmp_path / "any", {"x": "json"}), [[pa.table({"x": [["a"], None]})]])
    assert list(md.concat(tmp_path / "any", backend="numpy")["x"][:]) == [["a"], None]


def test_no_rows_need_a_schema(tmp_path):
    with pytest.raises(md.SchemaError, match="no rows"):
        write(MemmapDictSink(tmp_path / "out"), [[]])
    write(MemmapDictSink(tmp_path / "out", SCHEMA), [[]])
    assert len(md.concat(tmp_path / "out")) == 0


def test_what_exists_is_left_alone(store, tmp_path):
    with pytest.raises(FileExistsError):
        MemmapDictSink(tmp_path / "in")
    slower = MemmapDictSink(tmp_path / "out")
    result = attempt(slower, 0, [pa.table({"x": [1]})])
    write(MemmapDictSink(tmp_path / "out"), [[pa.table({"x": [2]})]])
    with pytest.raises(FileExistsError):
        slower.on_write_complete(result)
    assert md.concat(tmp_path / "out", backend="numpy").read()["x"].tolist() == [2]


def test_the_source_refuses_what_is_no_table(tmp_path):
    with pytest.raises(ValueError, match="another separator"):
        MemmapDictSource(md.create(tmp_path / "a", {"a/b": "int8"}, 1))
    with pytest.raises(ValueError, match="Flatten"):
        MemmapDictSource(md.create(tmp_path / "b", {"a": "int8"}, [2, 2]))


def test_the_examples_shards_are_sampled_in_proportion(tmp_path):
    example, rng = runpy.run_path(ROOT / "examples" / "ray_replay.py"), np.random.default_rng(0)
    for number, steps in enumerate([10, 0, 45]):
        example["Shard"](tmp_path, number, 30).collect(steps)
    shards = [example["Shard"](tmp_path, number, 30) for number in range(3)]
    asked = zip(shards, example["shares"]([shard.length() for shard in shards], 40_000, rng), strict=True)
    batch = example["joined"]([shard.sample(count) for shard, count in asked if count])
    _, counts = np.unique(batch["shard"] * 100 + batch["row_id"], return_counts=True)
    assert len(counts) == 40
    assert np.abs(counts - 1000).max() < 220  # seven standard deviations
