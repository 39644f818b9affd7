"""Stores over HTTP. tests/container/test_against_numpy.py has the views, and tests/heavy/buckets the prefixes."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import checkpoints, frozen
from support.container import assert_holds
from support.disk import without_syncs

import memmapdict as md
from memmapdict.disk import state

FROZEN = Path(__file__).parents[1] / "stores"


@pytest.fixture(autouse=True)
def quickly():
    with without_syncs():
        yield


def rows(start, stop):
    return {"x": np.arange(start, stop), "g": {"text": [f"row {number}" for number in range(start, stop)]}}


def opened(url, **options):
    return md.open(url, backend="numpy", **options)


def exactly(value):
    if isinstance(value, dict):
        return {key: exactly(item) for key, item in value.items()}
    if isinstance(value, list):
        return [exactly(item) for item in value]
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)


def holds(store, start, stop):
    return exactly(store.read()) == exactly(rows(start, stop))


def set_words(path, **words):
    (path / "state").write_bytes(state.read(str(path))._replace(**words).pack())


@pytest.fixture
def path(web):
    md.save(web.folder / "run", rows(0, 4), attrs={"seed": 1}).close()
    return web.folder / "run"


@pytest.fixture
def url(web, path):
    return f"{web.url}/run"


@pytest.fixture
def longer(path, tmp_path):
    """The same store, after an append."""
    with md.open(shutil.copytree(path, tmp_path / "longer"), "r+") as store:
        store.extend(rows(4, 6))
    return tmp_path / "longer"


def test_the_frozen_stores_read_as_they_do_on_a_disk(web):
    for folder in ("v1", "v2", "replay-2"):
        shutil.copytree(FROZEN / folder, web.folder / folder)
    names = sorted(str(path.parent.relative_to(web.folder)) for path in web.folder.glob("*/*/schema.yaml"))
    names.remove("replay-2/updating")
    assert len(names) > 20
    for name in names:
        local, remote = opened(web.folder / name), opened(f"{web.url}/{name}")
        assert (remote.schema, exactly(remote.read())) == (local.schema, exactly(local.read())), name
        if "episodes" in name:
            assert exactly(remote.episodes().read()) == exactly(local.episodes().read()), name
    with pytest.raises(md.FormatError, match="middle of an update"):
        opened(f"{web.url}/replay-2/updating")
    loaded = md.load(f"{web.url}/v2/checkpoint")
    assert checkpoints.exactly(loaded) == checkpoints.exactly(frozen.checkpoint())
    assert loaded["model"]["head.weight"] is loaded["model"]["embed.weight"]
    with pytest.warns(RuntimeWarning, match="is an EpisodeBuffer"):
        md.save(web.folder / "steps", opened(f"{web.url}/v1/episodes"))


def test_the_episodes_of_a_buffer_are_fetched_once(web):
    shutil.copytree(FROZEN / "v1/episodes", web.folder / "run")
    store = opened(f"{web.url}/run")
    first = exactly(store.episodes().read())
    web.totals()
    assert exactly(store.episodes().read()) == first
    assert web.totals().requests == 0


@pytest.mark.parametrize("end", ["?user=me@hush&sig=hush", "#me@hush"])
def test_a_url_that_is_refused_is_shown_without_its_query(web, end):
    with pytest.raises(ValueError, match=f"'{web.url}/run' is a URL"):
        md.save(f"{web.url}/run{end}", rows(0, 1))


def test_opening_costs_by_leaves_and_a_pickle_costs_nothing(web):
    costs = []
    for length in (10, 100_000):
        md.save(web.folder / str(length), {"x": np.arange(length), "y": np.arange(length)}).close()
        store = opened(f"{web.url}/{length}")
        assert len(pickle.loads(pickle.dumps(store))) == length
        assert "read-only" in repr(store)
        costs.append(web.totals())
    assert costs[0].requests == costs[1].requests <= 8
    assert costs[1].sent < 3 * 4096


def test_a_handle_names_its_url_without_secrets(web, url):
    store = opened(url.replace("://", "://user:hunter2@") + "/?token=hunter2")
    assert (store.path, store[1:].paths, store.attrs) == (url, [url], {"seed": 1})
    assert url in repr(store)
    assert "hunter2" not in repr(store) + store._repr_html_()
    assert holds(store, 0, 4)


def test_all_that_is_handed_out_is_a_copy(url, tmp_path):
    store = opened(url, cache=tmp_path / "cache")
    assert isinstance(store["x"], md.Leaf)
    taken = [store["x"][2], np.asarray(store["x"][1:3]), store[[3]]["x"], md.load(url, backend="numpy")["x"]]
    store._plan.source.cache.clear()
    assert [value.tolist() for value in taken] == [2, [1, 2], [3], [0, 1, 2, 3]]


def test_the_features_that_read(url, tmp_path):
    store = opened(url, io="pread")
    assert exactly(md.stats(store.select("x"))) == exactly(md.stats(opened(tmp_path / "web/run").select("x")))
    doubled = store.map(lambda batch: {"twice": 2 * batch["x"]}, tmp_path / "doubled")
    doubled.close()
    assert md.zip(url, tmp_path / "doubled", backend="numpy")[[3]]["twice"].tolist() == [6]
    assert [block["x"].tolist() for block in store.blocks(3, evict=True)] == [[0, 1, 2], [3]]
    store.release()
    view = store[1:]
    store.close()
    assert holds(view, 1, 4)


def test_a_list_may_mix_urls_paths_and_handles(web, url, path, longer):
    joined = md.concat([url, path, opened(url)[:1], url], backend="numpy")
    assert joined.read()["x"].tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0, 0, 1, 2, 3]
    assert md.stack([url, path], backend="numpy")[[1, 0], 2]["x"].tolist() == [2, 2]
    alone = md.concat([url], backend="numpy")
    shutil.copytree(longer, path, dirs_exist_ok=True)
    assert holds(alone.refresh(), 0, 6)
    with pytest.raises(ValueError, match="Give a list of URLs"):
        md.concat(f"{web.url}/ru")
    with pytest.raises(FileNotFoundError, match=f"{web.url}/other"):
        md.concat([url, f"{web.url}/other"])


WRITES = [
    lambda store: store.__setitem__("x", 0),
    lambda store: store.__setitem__("new", np.arange(4)),
    lambda store: store[1:].__setitem__(0, {"x": 1}),
    lambda store: store["x"].__setitem__(0, 1),
    lambda store: store.__delitem__("x"),
    lambda store: store.rename_key_("x", "y"),
    lambda store: store.extend(rows(0, 1)),
    lambda store: store.attrs.update(seed=2),
    lambda store: store.map(lambda batch: {"y": batch["x"]}),
    lambda store: store.seal(),
    lambda store: md.concat([store, store]).zero_(),
    lambda store: md.repair(store.path),
    lambda store: md.open(store.path, "r+"),
    lambda store: md.concat([store.path], "r+"),
    lambda store: md.stack(store.path, mode="r+"),
]


def test_writes_are_refused(url):
    store = opened(url)
    for write in WRITES:
        with pytest.raises(PermissionError, match=r"read-only.*md\.copy"):
            write(store)
    with pytest.raises(PermissionError, match=r"read-only.*md\.convert"):
        md.open(f"{url}/x.npy", "r+")


MAKERS = [
    lambda url: md.save(url, rows(0, 1)),
    lambda url: md.create(url, {"x": "int64"}),
    lambda url: md.build(url, [{"x": 1}]),
    lambda url: md.ReplayBuffer(url, 4),
    lambda url: md.EpisodeBuffer(url, 4),
    lambda url: md.convert("run", url),
    lambda url: md.export("run", url, format="npz"),
    lambda url: md.open("run").map(lambda batch: batch, url),
]


def test_nothing_is_made_at_a_url(web, path, monkeypatch):
    monkeypatch.chdir(web.folder)
    for make in MAKERS:
        with pytest.raises(ValueError, match=r"is a URL.*md\.copy") as caught:
            make(f"{web.url}/new?token=hunter2".replace("://", "://user:hunter2@"))
        assert "hunter2" not in str(caught.value)
    with pytest.raises(ValueError, match="lacks the second slash"):
        md.save("s3:/bucket/run", {"x": [1]})
    with pytest.raises(ValueError, match="cannot have a line break"):
        md.open(f"{web.url}/run\n")
    with pytest.raises(ValueError, match="a Path cannot hold a URL"):
        md.save(Path(web.url, "new"), rows(0, 1))
    assert (list(web.folder.iterdir()), web.totals().requests) == ([path], 0)


def test_an_append_shows_once_its_state_is_there(url, path, longer):
    reader = opened(url)
    view = reader[:2]
    for file in [*longer.rglob("*.npy"), longer / "schema.yaml"]:
        shutil.copy(file, path / file.relative_to(longer))
        assert holds(opened(url), 0, 4)
    with pytest.raises(md.FormatError, match=r"leaf 'x'.*refresh\(\)"):
        reader["x"][[0]]
    shutil.copy(longer / "state", path)
    assert holds(reader.refresh(), 0, 6)
    assert holds(view, 0, 2)


def test_refresh_takes_in_rows_keys_and_attrs(url, path):
    reader = opened(url)
    assert holds(reader, 0, 4)
    leaf = reader["g", "text"]
    with md.open(path, "r+") as writer:
        writer["x"], writer["y"], writer.attrs["seed"] = 7, np.arange(4), 2
        del writer["g"]
    assert holds(reader, 0, 4)  # from the cache
    assert_holds(reader.refresh().read(), {("x",): np.full(4, 7), ("y",): np.arange(4)})
    assert reader.attrs == {"seed": 2}
    with pytest.raises(KeyError, match="removed"):
        leaf.tolist()
    md.save(path, rows(0, 9), overwrite=True).close()
    with pytest.raises(md.FormatError, match="replaced, moved or removed"):
        reader.refresh()


def test_a_view_of_a_ring_does_not_show_the_rows_that_took_its_slots(web):
    with md.ReplayBuffer(web.folder / "ring", 3, {"x": "int64"}) as buffer:
        buffer.extend({"x": np.arange(4)})
        buffer.flush()
        web.rule = lambda request: None if (web.folder / request.path[1:]).exists() else 403  # as S3 may answer
        reader = opened(f"{web.url}/ring")
        view = reader[:]
        buffer.add({"x": 4})
    assert reader.refresh()["x"].tolist() == [2, 3, 4]
    assert view[1:]["x"].tolist() == [2, 3]
    with pytest.raises(IndexError, match="overwritten"):
        view.read()


def test_a_copy_at_any_moment_of_an_open_gives_one_version(web, url, path, tmp_path):
    """Here rows change in place. Each step of the copy comes before each request in turn, and the rest of it later."""
    old, new = shutil.copytree(path, tmp_path / "old"), shutil.copytree(path, tmp_path / "new")
    with md.open(new, "r+") as store:
        store[:] = rows(10, 14)
    set_words(new, boot=b"other" * 3 + b"!")  # as md.copy tells one content from another
    assert holds(opened(url), 0, 4)  # now in the cache, where no condition guards the old rows
    web.totals()
    opened(url)
    count, seen = web.totals().requests, set()
    for first, second in [(at, later) for at in range(count) for later in (at + 1, at + 4, count)]:
        shutil.copytree(old, path, dirs_exist_ok=True)

        def rule(request, first=first, second=second):
            if len(web.requests) == first + 1:
                set_words(path, unfinished=1)
                shutil.copy(new / "x.npy", path)
            if len(web.requests) == second + 1:
                shutil.copytree(new, path, dirs_exist_ok=True)

        web.totals()
        web.rule = rule
        try:
            seen.add(str(opened(url).read()))
        except md.FormatError as error:
            seen.add("refused")
            assert "not complete" in str(error) or "refresh()" in str(error)
    assert {str(rows(10, 14))} <= seen <= {str(rows(0, 4)), str(rows(10, 14)), "refused"}


def cut(name, size):
    return lambda path, longer: (path / name).write_bytes((path / name).read_bytes()[:size])


DAMAGE = {
    "not complete.*md.copy": lambda path, longer: set_words(path, unfinished=1),
    "not complete": lambda path, longer: (set_words(path, unfinished=1), (path / "schema.yaml").unlink()),
    "state is missing": lambda path, longer: (path / "state").unlink(),
    "schema.yaml is missing": lambda path, longer: (path / "schema.yaml").unlink(),
    "leaf 'x' is missing": lambda path, longer: (path / "x.npy").unlink(),
    "needs 4,128 bytes.*md.copy": cut("x.npy", 4100),
    "cut off inside its header": cut("g/text@values.npy", 0),
    "may be cut short": cut("schema.yaml", -4),
    "different stores": lambda path, longer: set_words(path, id=bytes(16)),
    "has 4 rows, but the store had 6": lambda path, longer: (
        shutil.copy(longer / "state", path),
        (path / "x.npy").write_bytes((path / "x.npy").read_bytes() + bytes(4096)),
    ),
    "the header has '<f8'": lambda path, longer: (path / "x.npy").write_bytes(
        (path / "x.npy").read_bytes().replace(b"<i8", b"<f8")
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_store_that_is_not_whole_is_refused(url, path, longer, message):
    DAMAGE[message](path, longer)
    with pytest.raises(md.FormatError, match=message) as caught:
        opened(url)
    assert url in str(caught.value)


def test_rows_that_were_not_flushed_are_left_out(url, path):
    with md.open(path, "r+") as writer:
        writer.extend(rows(4, 6))
        with pytest.warns(RuntimeWarning, match="after its first 4 are left out"):
            assert holds(opened(url), 0, 4)
        writer["x"] = 0
        with pytest.warns(RuntimeWarning, match="all rows are in doubt"):
            opened(url)


def test_a_store_that_is_named_like_a_file(web):
    md.save(web.folder / "rows.npy", rows(0, 2)).close()
    assert holds(opened(f"{web.url}/rows.npy"), 0, 2)
