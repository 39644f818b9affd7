"""Each message of the Ray source's and sink's that gives advice is provoked, and the advice is followed. No cluster."""

import os

import numpy as np
import pytest

import memmapdict as md

os.environ.update(RAY_ENABLE_AUTO_CONNECT="0", RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

import pyarrow as pa
from ray.data._internal.execution.interfaces import TaskContext
from ray.data.datasource import WriteResult

from memmapdict.integrations.ray import MemmapDictSink, MemmapDictSource

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.data.context")
MIXED, UNEQUAL = [{"x": [1]}, {"x": [0.5]}], [{"x": [1], "y": [2]}, {"x": [3]}]


def written(path, tasks, **options):
    sink = MemmapDictSink(path, **options)
    sink.on_write_start()
    shards = [sink.write(map(pa.table, blocks), TaskContext(number, "Write")) for number, blocks in enumerate(tasks)]
    sink.on_write_complete(WriteResult(sum(map(len, tasks)), 0, shards))
    return md.concat(path, backend="numpy").read()


@pytest.mark.parametrize(
    ("tasks", "message", "advised", "expected"),
    [
        ([MIXED], "blocks differ.*Give the sink a schema", {"schema": {"x": "float32"}}, [1, 0.5]),
        ([MIXED[:1], MIXED[1:]], "tasks differ.*Give the sink a schema", {"schema": {"x": "float32"}}, [1, 0.5]),
        ([UNEQUAL], "select_columns", {"tasks": [[{"x": [1]}, {"x": [3]}]]}, [1, 3]),
        ([UNEQUAL[:1], UNEQUAL[1:]], "select_columns", {"tasks": [[{"x": [1]}], [{"x": [3]}]]}, [1, 3]),
        ([[{"x": [1], "g": [{"y": 1}], "g/y": [2]}]], "another separator", {"separator": "."}, [1]),
        ([[{"x": [None]}]], "Fill them", {"tasks": [[{"x": [0]}]]}, [0]),
    ],
)
def test_advice_of_the_sink(tmp_path, tasks, message, advised, expected):
    with pytest.raises(md.SchemaError, match=message):
        written(tmp_path / "out", tasks)
    assert written(tmp_path / "out", **{"tasks": tasks, **advised})["x"].tolist() == expected


def test_advice_of_the_source(tmp_path):
    store = md.save(tmp_path / "s", {"a/b": np.arange(4).reshape(2, 2)}, [2, 2])
    with pytest.raises(ValueError, match="Flatten it"):
        MemmapDictSource(store)
    with pytest.raises(ValueError, match="another separator"):
        MemmapDictSource(store.flatten(0, 1))
    (task,) = MemmapDictSource(store.flatten(0, 1), separator=".").get_read_tasks(1, None, None)
    assert pa.concat_tables(task())["a/b"].to_pylist() == [0, 1, 2, 3]


def test_episodes_and_windows_are_read_without_their_lists(tmp_path):
    episodes = md.save(tmp_path / "steps", {"x": [1, 2, 3], "task": ["a", "b", "c"]}).episodes(ends=[2])
    for view, expected in ((episodes, [[1, 2], [3]]), (episodes.windows(2, edge=0), [[1, 2], [2, 0], [3, 0]])):
        with pytest.raises(md.SchemaError, match=r"'task' has a list.* Exclude it"):
            MemmapDictSource(view)
        (task,) = MemmapDictSource(view.exclude("task")).get_read_tasks(1)
        assert [list(row) for block in task() for row in block["x"].to_pylist()] == expected
