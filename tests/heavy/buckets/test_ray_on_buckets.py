"""The Ray source and sink on URLs, with Ray's tasks run in this process. test_two_nodes.py has a real cluster."""

import os
import shutil
import tempfile
import traceback

import numpy as np
import pytest
from support.seaweed import READER_KEY, SECRET

import memmapdict as md
from memmapdict.remote.cache import cache_at

os.environ.update(RAY_ENABLE_AUTO_CONNECT="0", RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

import pyarrow as pa
from ray.data.datasource import WriteResult
from support.ray_tasks import attempt, contents, read, write

from memmapdict.integrations._shard_targets import BucketTarget
from memmapdict.integrations.ray import MemmapDictSink, MemmapDictSource

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.data.context")
TWO_SHARDS = ["shard_000000-of-000002", "shard_000001-of-000002"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """A task leaves nothing on its node's disk."""
    monkeypatch.setenv("MEMMAPDICT_CACHE", str(tmp_path / "default"))
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    yield
    assert os.listdir(tempfile.tempdir) == []


@pytest.fixture
def store(tmp_path):
    data = {"id": np.arange(9), "a+b": {"tokens": [np.arange(n % 4) for n in range(9)]}, "text": list("abcdefghi")}
    return md.save(tmp_path / "run1", data, backend="numpy")


def blocks(*values):
    return [pa.table({"x": [value]}) for value in values]


def values(s3, url):
    return md.concat(url, backend="numpy", storage_options=s3.options).read()["x"].tolist()


def folders(s3, url):
    return sorted({file["path"].split("/")[0] for file in s3.objects(url).list().collect()})


def is_copy(request):
    return "x-amz-copy-source" in request.headers


def test_rows_go_from_a_bucket_to_a_bucket_and_not_through_the_driver(s3, proxy, store, tmp_path):
    url, options = s3.new_url(), {"storage_options": proxy.options}
    for name in ("run1", "run10"):  # the URL of a store is no prefix
        s3.upload(store.path, f"{url}/{name}")
    tasks = read(MemmapDictSource(f"{url}/run1", cache=tmp_path / "own", cache_size="8MB", **options), 2)
    assert cache_at(tmp_path / "own").usage() and not (tmp_path / "default").exists()

    sink = MemmapDictSink(f"{url}/out/", store.schema, **options)
    results = [attempt(sink, number, task) for number, task in enumerate(tasks)]
    proxy.totals()
    sink.on_write_complete(WriteResult.combine(*results))
    assert sum(request.received for request in proxy.requests if request.method == "PUT") == 0
    assert folders(s3, f"{url}/out") == TWO_SHARDS
    assert contents(md.concat(f"{url}/out", backend="numpy", **options)) == contents(store)
    (again,) = read(MemmapDictSource(f"{url}/out", **options), 1)
    assert pa.concat_tables(again)["id"].to_pylist() == list(range(9))


def test_the_source_reads_a_web_server_and_the_sink_refuses_one(web, store):
    shutil.copytree(store.path, web.folder / "run1")
    url = f"{web.url}/run1"
    assert [len(block) for task in read(MemmapDictSource(url), 2) for block in task] == [4, 5]
    with pytest.raises(PermissionError, match="Give a bucket") as refusal:
        MemmapDictSink(f"{url.replace('//', f'//me:{SECRET}@')}?token={SECRET}")
    assert SECRET not in str(refusal.value)


def test_only_the_attempts_that_ray_accepted_count_however_late_the_others_end(s3):
    def dying():
        yield from blocks(-1)
        raise ConnectionError("the node is lost")

    sink = MemmapDictSink(url := s3.new_url(), storage_options=s3.options)
    with pytest.raises(ConnectionError):
        attempt(sink, 0, dying())
    attempt(sink, 1, blocks(-2))  # it ended, but its answer was lost
    results = [attempt(sink, number, blocks(number)) for number in range(2)]
    with pytest.raises(FileNotFoundError):
        values(s3, url)
    sink.on_write_complete(WriteResult.combine(*results))
    assert folders(s3, url) == TWO_SHARDS
    attempt(sink, 0, blocks(-3))  # it was given up on, and went on
    assert values(s3, url) == [0, 1]


def test_a_reader_never_gets_only_some_of_the_shards(s3, proxy):
    sink, seen = MemmapDictSink(url := s3.new_url(), storage_options=proxy.options), []
    results = [attempt(sink, number, blocks(number)) for number in range(2)]

    def look(request):  # as after a kill at this moment
        if is_copy(request) or request.method in ("POST", "DELETE"):
            try:
                seen.append(values(s3, url))
            except (FileNotFoundError, md.FormatError):
                seen.append("an error")

    proxy.rule = look
    sink.on_write_complete(WriteResult.combine(*results))
    assert {str(each) for each in seen} == {"an error", "[0, 1]"}
    with pytest.warns(RuntimeWarning, match="only 1 of the 2 shards"):
        values(s3, f"{url}/shard_000000")  # as if it had listed the first shard alone, and opened it only now


def test_a_job_that_fails_at_its_end_leaves_nothing(s3, proxy):
    url = s3.new_url()
    with pytest.raises(md.SchemaError, match="tasks differ"):
        write(MemmapDictSink(url, storage_options=proxy.options), [blocks(1), blocks(0.5)])
    assert folders(s3, url) == []
    proxy.script(403, when=lambda request: request.method == "PUT" and request.path.endswith(f"{TWO_SHARDS[1]}/state"))
    with pytest.raises(PermissionError):
        write(MemmapDictSink(url, storage_options=proxy.options), [blocks(1), blocks(2)])
    assert folders(s3, url) == []
    write(MemmapDictSink(url, storage_options=s3.options), [blocks(3), blocks(4)])
    assert values(s3, url) == [3, 4]


@pytest.mark.parametrize(("moment", "winner"), [("/.claimed", [2]), ("/state", [1, 1])])
def test_of_two_jobs_that_end_at_once_one_gets_the_path(s3, proxy, moment, winner):
    url, refused = s3.new_url(), []
    first, second = (MemmapDictSink(url, storage_options=server.options) for server in (proxy, s3))
    results = {first: [attempt(first, n, blocks(1)) for n in range(2)], second: [attempt(second, 0, blocks(2))]}

    def end(sink):
        try:
            sink.on_write_complete(WriteResult.combine(*results[sink]))
        except FileExistsError as error:
            refused.append(sink)
            sink.on_write_failed(error)

    def interrupt(request):
        if request.method == "PUT" and request.path.endswith(moment):
            proxy.calm()
            end(second)

    proxy.rule = interrupt
    end(first)
    assert (len(refused), values(s3, url), len(folders(s3, url))) == (1, winner, len(winner))
    with pytest.raises(FileExistsError, match=url):
        MemmapDictSink(url, storage_options=s3.options)


def test_a_long_task_sends_several_shards_and_an_empty_job_one(s3, monkeypatch):
    monkeypatch.setattr(BucketTarget, "full", 16)
    write(MemmapDictSink(url := s3.new_url(), storage_options=s3.options), [blocks(0, 1, 2), [], blocks(3, 4)])
    assert (values(s3, url), len(folders(s3, url))) == ([0, 1, 2, 3, 4], 3)
    write(MemmapDictSink(url := s3.new_url(), {"x": "int8"}, storage_options=s3.options), [[]])
    assert values(s3, url) == []


def test_no_secret_is_in_what_ray_shows(s3, store):
    options = {**s3.options, "access_key_id": READER_KEY}
    source = MemmapDictSource(s3.upload(store.path), storage_options=options)
    sink = MemmapDictSink(s3.new_url(), storage_options=options)
    with pytest.raises(PermissionError) as refusal:
        write(sink, [blocks(1)])
    (task,) = source.get_read_tasks(1)
    shown = [source, source.get_name(), sink, sink.get_name(), task.metadata, task.read_fn]
    assert SECRET not in repr([shown, vars(source), vars(sink), traceback.format_exception(refusal.value)])
