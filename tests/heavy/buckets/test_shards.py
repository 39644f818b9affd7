"""Stores in a bucket: finding shards, what opening them costs, and what only a listing can tell."""

import gc
import multiprocessing
import operator
import threading

import numpy as np
import pytest

import memmapdict as md
from memmapdict.remote import obstore_calls
from memmapdict.remote.urls import locate
from memmapdict.remote.version import read_version
from memmapdict.workers.prefetch import side_by_side


def save(path, *numbers):
    md.save(path, {"x": np.array(numbers), "text": [str(number) for number in numbers]}, sync=False).close()


def numbers_in(store):
    batch = store.read()
    assert np.ravel(batch["text"]).tolist() == list(map(str, batch["x"].ravel()))
    return batch["x"].tolist()


@pytest.fixture(scope="module")
def tree(s3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tree")
    for number, name in enumerate(["a/ep_2", "a/ep_10", "a/ep_1", "a/other", "a/.hidden", "b/ep_1", "b/ep_1x"]):
        (folder / name).parent.mkdir(exist_ok=True)
        save(folder / name, 2 * number, 2 * number + 1)
    (folder / "a/ep_notes.txt").write_text("no data")
    return folder, s3.upload(folder)


@pytest.mark.parametrize("pattern", ["a/ep_", "a", "a/", "a/ep_1", "a/ep_1/", "a/ep_[12]", "*/ep_1", "a/*", "b/ep_1"])
def test_a_pattern_stands_for_what_it_does_on_a_disk(s3, tree, pattern):
    folder, url = tree
    for join in (md.concat, md.stack):
        local = join(f"{folder}/{pattern}", backend="numpy")
        remote = join(f"{url}/{pattern}", backend="numpy", storage_options=s3.options)
        assert remote.paths == [f"{url}/{path.relative_to(folder)}" for path in local.paths]
        assert numbers_in(remote) == numbers_in(local)


def test_nothing_there(s3, tree):
    with pytest.raises(FileNotFoundError, match=r"no store matches.*a/run_"):
        md.concat(f"{tree[1]}/a/run_", storage_options=s3.options)
    with pytest.raises(FileNotFoundError, match="take a prefix"):
        md.open(f"{tree[1]}/a/ep_", storage_options=s3.options)


def test_shards_open_side_by_side_and_each_in_two_trips(proxy, tree):
    proxy.delay = 0.2
    md.open(f"{tree[1]}/a/ep_1", storage_options=proxy.options)
    first, second = proxy.requests[:2], proxy.requests[2:]
    assert sorted("list-type" in request.query for request in first) == [False, True]
    assert all("if-match" in request.headers for request in second)
    assert proxy.totals().most_in_flight == len(second) == 5
    md.concat(f"{tree[1]}/a", storage_options=proxy.options)
    assert proxy.totals().most_in_flight > 5


def test_leave_to_list_is_not_needed(proxy, tree):
    proxy.rule = lambda request: 403 if "list-type" in request.query else None
    assert numbers_in(md.open(f"{tree[1]}/a/ep_2", backend="numpy", storage_options=proxy.options)) == [0, 1]


def test_refresh_takes_in_rows_and_shards_but_no_half_of_one(s3, tmp_path):
    save(tmp_path / "ep_0", 0)
    url = s3.upload(tmp_path)
    joined = md.concat(f"{url}/ep_", backend="numpy", storage_options=s3.options)
    view = joined[:]
    with md.open(tmp_path / "ep_0", "r+") as store:
        store.append({"x": 1, "text": "1"})
    save(tmp_path / "ep_1", 2)
    s3.upload(tmp_path, url)
    assert (numbers_in(joined.refresh()), numbers_in(view)) == ([0, 1, 2], [0])
    s3.objects(url).put("ep_2/x.npy", tmp_path / "ep_1/x.npy")
    with pytest.raises(FileNotFoundError, match="ep_2 is named like the stores beside it"):
        joined.refresh()


def test_the_listing_tells_an_edited_schema_from_one_that_is_cut_short(s3, tmp_path):
    save(tmp_path / "run", 5)
    url, text = s3.upload(tmp_path / "run"), (tmp_path / "run/schema.yaml").read_bytes()
    s3.objects(url).put("schema.yaml", text.removesuffix(b"...\n"))
    assert numbers_in(md.open(url, backend="numpy", storage_options=s3.options)) == [5]
    s3.objects(url).put("schema.yaml", text[: text.index(b"  text")])
    with pytest.raises(md.FormatError, match="cut short: it has no field for text"):
        md.open(url, storage_options=s3.options)


def test_keys_that_need_escaping(s3, tmp_path):
    data = {name: np.arange(3) + at for at, name in enumerate(["Up", "a b", "50%", "né", "a+b", "q?#", "state"])}
    md.save(tmp_path / "run", data).close()
    found = md.load(s3.upload(tmp_path / "run"), backend="numpy", storage_options=s3.options)
    assert str(found) == str(data)


def test_a_spawned_process_reads_a_join(s3, tree, tmp_path):
    joined = md.concat(f"{tree[1]}/a/ep_", backend="numpy", storage_options=s3.options, cache=tmp_path)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(operator.getitem, (joined[1:], [4, 0]))["text"] == ["3", "5"]


@pytest.fixture(scope="module")
def crowded(s3, tmp_path_factory):
    """A folder with more files than one request lists. They are in a store, and come before its own."""
    folder = tmp_path_factory.mktemp("crowded")
    save(folder / "run", 1, 2)
    url = s3.upload(folder)
    bucket, key = locate(url, s3.options)
    side_by_side(lambda number: bucket.put(f"{key}/run/logs/{number}", b""), range(1001))
    return url


def test_a_folder_that_is_no_store_is_listed_no_further(proxy, crowded):
    proxy.delay = 0.05
    before = set(threading.enumerate())
    assert read_version(*locate(crowded, proxy.options)) is None
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "memmapdict"]
    assert sum("list-type" in request.query for request in proxy.requests) == 1


def test_a_store_may_have_more_files_than_one_request_lists(s3, crowded):
    assert numbers_in(md.open(f"{crowded}/run", backend="numpy", storage_options=s3.options)) == [1, 2]


def test_the_client_of_a_bucket_and_its_sockets_go_with_the_handle(s3, tree):
    before = set(obstore_calls.stores)
    store = md.open(f"{tree[1]}/a/ep_2", backend="numpy", storage_options=s3.options)
    assert numbers_in(store) == [0, 1]
    assert obstore_calls.stores.keys() - before
    del store
    gc.collect()
    assert not obstore_calls.stores.keys() - before
