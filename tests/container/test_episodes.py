"""Where episodes end, and what episodes and windows refuse. Their values are tried in test_against_numpy.py."""

import pickle
import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from support.container import lower

import memmapdict as md


@pytest.fixture
def save(tmp_path):
    def saved(data, *batch_size, **options):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        return md.save(path, data, *batch_size, sync=False, backend="numpy", **options)

    return saved


@pytest.fixture
def steps(save):
    return save(
        {
            "x": np.arange(7),
            "episode": [5, 5, 5, 2, 2, 5, 5],
            "done": np.array([0, 1, 0, 0, 1, 0, 0], bool),
            "g": {"timeout": np.array([0, 0, 0, 1, 1, 0, 1], "float32")[:, None]},
            "task": ["a", "a", "ab", "b", "b", "b", ""],
            "goal": [[1], [1], [1], [1, 1], [], [], [2]],
            "level": np.array([[np.nan, 1, 1]] * 4 + [[np.nan, 1, 2]] * 3, "float32"),
        }
    )


def rows(view, key="x"):
    return [row.tolist() for row in view[key]]


@pytest.mark.parametrize("block", [1, 2, 1 << 20])
@pytest.mark.parametrize(
    ("arguments", "lengths"),
    [
        ({}, [3, 2, 2]),
        ({"by": "task"}, [2, 1, 3, 1]),
        ({"by": "goal"}, [3, 1, 2, 1]),
        ({"by": "level"}, [4, 3]),
        ({"ends": "done"}, [2, 3, 2]),
        ({"ends": ("g", "timeout")}, [4, 1, 2]),
        ({"ends": ["done", ("g", "timeout")]}, [2, 2, 1, 2]),
        ({"ends": [1, 7]}, [1, 6]),
        ({"ends": (1, 4)}, [1, 3, 3]),
        ({"ends": torch.tensor([3], dtype=torch.uint8)}, [3, 4]),
        ({"ends": []}, [7]),
        ({"ends": np.arange(7) % 3 == 0}, [1, 3, 3]),
    ],
)
def test_each_way_to_say_where_they_end(steps, arguments, lengths, block, monkeypatch):
    lower(monkeypatch, BLOCK_ROWS=block, _VARIABLE_ROWS=block)
    assert rows(steps.episodes(**arguments)) == [part.tolist() for part in np.split(range(7), np.cumsum(lengths)[:-1])]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"ends": [3, 3, 7]}, ValueError, r"ends\[1\] is 3 after 3"),
        ({"ends": [3, 2, 2]}, ValueError, "for lengths, pass their cumsum"),
        ({"ends": [0, 3]}, ValueError, r"rise from above 0, and ends\[0\] is 0"),
        ({"ends": [-1]}, ValueError, r"ends\[0\] is -1"),
        ({"ends": [3, 8]}, ValueError, r"ends\[1\] is 8, and there are 7 steps"),
        ({"ends": np.array([2**64 - 1], "uint64")}, ValueError, "there are 7 steps"),
        ({"ends": [2.0, 7.0]}, TypeError, "int offsets, not float"),
        ({"ends": 3}, TypeError, "int offsets"),
        ({"ends": np.ones(6, bool)}, ValueError, r"shape \[6\], not \[7\]"),
        ({"ends": "episode"}, md.SchemaError, "'episode' holds 5.*`by`"),
        ({"ends": "level"}, md.SchemaError, "one flag for each step"),
        ({"ends": "task"}, md.SchemaError, "one flag for each step"),
        ({"ends": ["done", 3]}, TypeError, "needs a key, not 3"),
        ({"ends": "donee"}, KeyError, "'done'"),
        ({"by": "g"}, md.SchemaError, "'g' is a group"),
        ({"by": np.arange(7)}, TypeError, "`by` needs a key"),
        ({"by": "x", "ends": "done"}, TypeError, "not both"),
    ],
)
def test_wrong_ends_are_refused(steps, arguments, error, words):
    with pytest.raises(error, match=words):
        steps.episodes(**arguments)


def test_with_nothing_to_go_by_the_error_shows_both_arguments(steps):
    with pytest.raises(ValueError, match=r"by=.*ends="):
        steps.exclude("episode").episodes()
    with pytest.raises(TypeError, match="no batch dim"):
        steps[0].episodes()
    with pytest.raises(TypeError, match="episodes already"):
        steps.episodes().episodes()


def test_the_edge_of_a_member_always_ends_an_episode(save):
    parts = [np.arange(3), np.arange(0), np.arange(3, 5), np.arange(5, 9)]
    stores = [save({"x": x, "episode": x // 7, "done": x == 0}) for x in parts]
    for joined in (md.concat(stores), md.concat([md.concat(stores[:3]), stores[3]])):
        assert rows(joined.episodes()) == [[0, 1, 2], [3, 4], [5, 6], [7, 8]]
        with pytest.warns(RuntimeWarning, match="each member counts as one"):
            assert rows(joined.exclude("episode").episodes()) == [part.tolist() for part in parts]
        assert rows(joined.episodes(ends="done")) == [[0], [1, 2], [3, 4], [5, 6, 7, 8]]
        assert rows(joined.episodes(ends=[4])) == [[0, 1, 2], [3], [4], [5, 6, 7, 8]]
        assert rows(joined[2:6].select("x").episodes()) == [[2], [], [3, 4], [5]]
        assert rows(joined[::2].episodes()) == [[0, 2], [4], [6], [8]]
        assert rows(joined.subset([8, 7, 0, 1, 4]).episodes(ends=[])) == [[8, 7], [0, 1], [4]]
        assert rows(joined.episodes().subset([1, 2]).flatten(0, 1).episodes()) == [[3, 4], [5, 6]]


def test_episodes_undo_a_flatten(save):
    uneven, grid = [[0, 1], [], [2], [3, 4, 5], []], np.arange(6).reshape(3, 2)
    ragged = save({"x": [np.array(row, int) for row in uneven]})
    assert rows(ragged.flatten(0, 1).episodes()) == uneven
    assert rows(ragged.flatten(0, 1).episodes().subset([3, 1, 3]).flatten(0, 1).episodes()) == [
        uneven[3],
        [],
        uneven[3],
    ]
    assert rows(md.concat([ragged.flatten(0, 1)[1:4]] * 2).episodes()) == [[1], [], [2], [3]] * 2
    assert rows(md.concat([ragged, ragged]).flatten(0, 1).episodes(ends=[])) == [[*range(6)]] * 2
    assert rows(ragged.flatten(0, 1).episodes().windows(2, edge=-1)) == [
        [0, 1],
        [1, -1],
        [2, -1],
        [3, 4],
        [4, 5],
        [5, -1],
    ]
    for dense in (save({"x": grid}), save({"x": grid}, [3, 2])):
        assert rows(dense.flatten(0, 1).episodes()) == grid.tolist()
        assert rows(dense[::-2].flatten(0, 1).episodes()) == grid[::-2].tolist()
        assert rows(dense.flatten(0, 1).episodes(ends=[3])) == [[0, 1, 2], [3, 4, 5]]
        assert rows(md.concat([dense, dense]).flatten(0, 1).episodes(ends=[])) == [[*range(6)]] * 2


def test_time_runs_along_the_last_batch_dim(save):
    grid = np.arange(8).reshape(2, 4)
    store = save({"x": grid, "done": grid == 1}, [2, 4])
    assert rows(store.episodes()) == grid.tolist()
    assert rows(store.episodes(ends="done")) == [[0, 1], [2, 3], [4, 5, 6, 7]]
    assert rows(store.windows(3)) == [[0, 1, 2], [1, 2, 3], [4, 5, 6], [5, 6, 7]]
    assert rows(md.stack([store[:, env] for env in range(4)]).episodes()) == grid.T.tolist()
    assert rows(md.stack([store[0], store[1]], dim=1).episodes()) == grid.T.tolist()


def filled_buffer(path):
    """Env 0 counts from 0 and ends an episode every third step. Env 1 counts from 100. The ring has wrapped."""
    buffer = md.EpisodeBuffer(path, 10, envs=2)
    for step in range(7):
        obs = np.array([step, 100 + step])
        flags = {"terminated": [step % 3 == 2, False], "truncated": False}
        buffer.extend({"obs": obs, "next_obs": obs + 1, "reward": 0.0, **flags})
    return buffer


def test_the_envs_of_an_episode_buffer_are_sorted_apart(tmp_path):
    with filled_buffer(tmp_path / "buffer") as buffer:
        store, expected = md.open(buffer.path), [[2], [102, 103, 104, 105, 106], [3, 4, 5], [6]]
        assert rows(store.episodes(), "obs") == rows(store.episodes(ends="terminated"), "obs") == expected
        assert rows(md.concat([store, md.open(buffer.path)]).episodes(), "obs") == expected * 2
        assert rows(store.episodes().subset([2, 0]).flatten(0, 1).episodes(), "obs") == [[3, 4, 5], [2]]
        windows = store.episodes().windows(3)
        assert rows(windows, "obs") == [[102, 103, 104], [103, 104, 105], [104, 105, 106], [3, 4, 5]]
        with pytest.warns(RuntimeWarning, match=r"mix them. Call episodes\(\)"):
            store.windows(2)
        buffer.extend({"obs": [7, 107], "next_obs": [8, 108], "reward": 0.0, "terminated": False, "truncated": False})
        for evicted in (lambda: windows[[0]], store.episodes):
            with pytest.raises(IndexError, match="overwritten"):
                evicted()


def test_a_buffer_whose_links_are_cut_short_is_named(tmp_path):
    filled_buffer(tmp_path / "buffer").close()
    links = tmp_path / "buffer/@replay/links.npy"
    links.write_bytes(links.read_bytes()[:-8])
    with pytest.raises(md.FormatError, match=r"links\.npy does not have 10 rows"):
        md.open(tmp_path / "buffer").episodes()


def test_files_that_are_opened_in_place(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(10, dtype="uint16"))
    assert rows(md.open(tmp_path / "tokens.npy").windows(4, stride=3), "data") == [
        [0, 1, 2, 3],
        [3, 4, 5, 6],
        [6, 7, 8, 9],
    ]
    torch.save({"x": torch.arange(6).reshape(2, 3).T, "episode": torch.tensor([0, 0, 1])}, tmp_path / "steps.pt")
    assert rows(md.open(tmp_path / "steps.pt").episodes()) == [[[0, 3], [1, 4]], [[2, 5]]]


def test_one_episode_is_its_steps(steps):
    episodes = md.open(steps.path, "r+").episodes()
    episodes[1]["x"] += 10
    episodes[0]["x"][1:] = -1
    episodes["x"][2, 0] = 50
    episodes[2]["task"] = "new"
    episodes.subset([0, 2])["done"] = True
    assert steps["x"].tolist() == [0, -1, -1, 13, 14, 50, 6]
    assert steps["done"].tolist() == [True, True, True, False, True, True, True]
    assert (episodes[2]["task"].tolist(), episodes["task"][0, 2]) == (["new", "new"], "ab")


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("x", [[1, 1], [1, 1, 1]], "item 0 has 2 steps, and its episode has 3"),
        ("task", [["a"] * 3, ["b"]], "item 1 has 1 steps, and its episode has 2"),
        ("task", ["a", "b"], "a list of steps for each of"),
        ("x", [[1, 1, 1], [1, 0.5]], "cannot represent"),
    ],
)
def test_a_write_that_does_not_fit_its_episodes_changes_nothing(steps, key, value, words):
    with pytest.raises(md.SchemaError, match=words):
        steps.episodes()[:2] = {"episode": 0, key: value}
    assert steps["episode"].tolist() == [5, 5, 5, 2, 2, 5, 5]


@pytest.mark.parametrize(
    ("offsets", "options", "error", "words"),
    [
        (4, {}, ValueError, "spans 4 steps, and the longest episode has 3"),
        ({"x": [-2], "done": [1]}, {}, ValueError, "spans 4 steps"),
        (0, {}, ValueError, "at least 1"),
        ([], {}, ValueError, "from 1 to"),
        (10**12, {"edge": 0}, ValueError, "at most 16,777,216"),
        (range(10**30), {"edge": 0}, ValueError, "from 1 to 16,777,216"),
        ([10**30], {"edge": 0}, ValueError, "within"),
        ([-0.1, 0.0], {}, TypeError, "count steps, so they must be ints"),
        ([True], {}, TypeError, "must be ints"),
        ([[0, 1]], {}, TypeError, "must be ints"),
        ("x", {}, TypeError, "a number of steps, or a list"),
        ({"xx": 2}, {}, KeyError, "'xx', which is no key"),
        ({"x": 2, ("x",): 1}, {}, ValueError, "twice"),
        ({"g": 2, ("g", "timeout"): 1}, {}, ValueError, "and its group 'g'"),
        (2, {"stride": 0}, ValueError, "stride must be at least 1"),
        (2, {"edge": "zeros"}, ValueError, '"repeat" or a number'),
        (2, {"edge": True}, TypeError, '"repeat" or a number'),
        ({"x": 2}, {"edge": np.nan}, md.SchemaError, "'x' holds int64, so it cannot be filled with edge=nan"),
    ],
)
def test_wrong_windows_are_refused(steps, offsets, options, error, words):
    with pytest.raises(error, match=words):
        steps.episodes().windows(offsets, **options)


def test_offsets_longer_than_every_episode_are_padding(steps):
    windows = steps.episodes().windows({"x": torch.tensor([-(2**48), 0, 2**48])}, edge="repeat")
    assert rows(windows)[3:5] == [[3, 3, 4], [3, 4, 4]]
    assert rows(windows, ("is_pad", "x")) == [[True, False, True]] * 7


def test_no_steps_give_no_episodes_and_no_windows(steps):
    assert (len(steps[:0].episodes()), len(steps[:0].episodes().windows(9)), len(steps[:0].windows(9))) == (0, 0, 0)
    assert steps.episodes()[:0].windows(9).read()["level"].shape == (0, 9, 3)


def test_the_masks_take_no_key_of_the_users(save):
    store = save({"x": [1, 2], "is_pad": [False, True]})
    assert rows(store.windows(2), "is_pad") == [[False, True]]
    with pytest.raises(md.SchemaError, match="'is_pad', which is taken"):
        store.windows(2, edge=0)


def test_windows_cannot_be_written_by_any_route(steps):
    windows = md.open(steps.path, "r+").windows({"x": 2})
    assert "read-only" in repr(windows)
    for write in (
        lambda: windows.fill_("x", 0),
        lambda: windows["x"].__setitem__((0, 0), 9),
        lambda: windows["goal"].__setitem__((0, 0), 9),
        lambda: windows[0]["x"].add_(1),
        lambda: windows.episodes(ends=[2])[0].fill_("x", 0),
    ):
        with pytest.raises(PermissionError):
            write()
    assert steps["x"].tolist() == [*range(7)]


def test_joins_of_views_of_other_stores(steps, save):
    other = save({"old": {"x": [7, 8], "episode": [5, 5]}})["old"]
    both = [steps.select("x", "episode").episodes(), other.episodes()]
    assert rows(md.concat(both).windows(2)) == [[0, 1], [1, 2], [3, 4], [5, 6], [7, 8]]
    windows = [each.windows({"x": [-1, 0]}, edge=0) for each in both]
    joined = pickle.loads(pickle.dumps(md.concat([windows[1][::-1], windows[0][2:4]])))
    assert rows(joined) == [[7, 8], [0, 7], [1, 2], [0, 3]]
    batch = torch.utils.data.default_collate([windows[1][0], windows[0][1]])
    assert batch["is_pad"]["x"].tolist() == [[True, False], [False, False]]
    for unlike in ({"offsets": {"x": [0, 1]}, "edge": 0}, {"offsets": {"x": [-1, 0]}, "edge": 1}):
        with pytest.raises(md.SchemaError, match="differ in offsets, stride or edge"):
            md.concat([windows[0], both[1].windows(**unlike)])
    saved = save(both[1])
    with pytest.raises(md.SchemaError, match=r"are episodes, and those of member 1 .* are not"):
        md.concat([both[0], saved])
    assert rows(md.concat([both[0], saved.flatten(0, 1).episodes()]))[-2:] == [[5, 6], [7, 8]]


def test_siblings_are_stacked_in_windows(save):
    windows = save({"cam_1": [1, 2, 3], "cam_2": [4, 5, 6]}).windows(2)
    assert np.asarray(windows.stack_keys("cam_", dim=1)["data"]).tolist() == [[[1, 2], [4, 5]], [[2, 3], [5, 6]]]


def test_lists_cannot_be_stored_or_nested(steps, tmp_path):
    windows = steps.windows(2)
    for copy in (md.convert, md.export, lambda view, path: md.create(path, view.schema)):
        with pytest.raises((md.FormatError, md.SchemaError), match=r"'task'.* no leaf can hold"):
            copy(windows, tmp_path / "copy")
    with pytest.raises(md.SchemaError, match="'task' is a list already"):
        windows.windows(2)
    with pytest.raises(md.SchemaError, match="'task' varies in size"):
        windows.select("task").flatten(0, 1)
    md.export(windows.select("x"), tmp_path / "windows.h5")
    with h5py.File(tmp_path / "windows.h5") as file:
        assert file["x"][:].tolist() == [[step, step + 1] for step in range(6)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_gives_each_window_and_episode_once(steps, workers):
    episodes = md.open(steps.path).episodes()
    batches = list(md.Loader(episodes.windows({"x": 2, "task": 2}, edge=-1), 4, shuffle=True, workers=workers))
    found = sorted(pair for batch in batches for pair in zip(batch["x"].tolist(), batch["task"], strict=True))
    assert (len(found), found[1:3]) == (7, [([1, 2], ["a", "ab"]), ([2, -1], ["ab", ""])])
    (batch,) = md.Loader(episodes, 3, pad=0, workers=workers)
    assert batch["x"].tolist() == [[0, 1, 2], [3, 4, 0], [5, 6, 0]]
    assert batch["sizes", "goal"][..., 0].tolist() == [[1, 1, 1], [2, 0, 0], [0, 1, 0]]


def test_memory_goes_by_episodes_and_not_by_steps(tmp_path):
    store = md.create(tmp_path / "store", {"x": "uint8"}, 10**10, sparse=True, backend="numpy")
    tracemalloc.start()
    episodes = store.episodes(ends=np.arange(1, 101) * 10**8)
    windows = md.concat([episodes.subset([9, 3]), episodes]).windows(64, edge="repeat")
    shapes = windows[[0, -1]]["x"].shape, episodes.subset([9, 3]).flatten(0, 1).batch_size, episodes.nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shapes == ((2, 64), (2 * 10**8,), 10**10)
    assert peak < 1 << 20


def test_saved_episodes_are_episodes_again(steps, save):
    saved = save(steps.select("x", "episode").episodes().subset([2, 0]))
    assert rows(saved.episodes()) == [[5, 6], [0, 1, 2]]
    with pytest.raises(TypeError, match=r"call episodes\(\) first"):
        saved.windows(2)


@pytest.mark.parametrize("copy", [md.convert, lambda source, path: md.save(path, source)])
def test_episodes_that_a_copy_would_fuse_are_warned_of(steps, copy, tmp_path):
    steps = steps.select("x", "episode")
    for number, source in enumerate(
        [md.concat([steps, steps[:0], steps]), steps.episodes().subset([1, 1]).flatten(0, 1)]
    ):
        with pytest.warns(RuntimeWarning, match="in 1 places an episode is followed by another with the same number"):
            made = copy(source, tmp_path / f"copy{number}")
        lengths = [len(steps) for steps in source.episodes()["episode"]]
        made["episode"] = np.repeat(range(len(lengths)), lengths)
        assert (
            rows(made.episodes()) == rows(source.episodes()) == [[[0, 1, 2], [3, 4], [5, 6]] * 2, [[3, 4]] * 2][number]
        )
    assert len(copy(md.concat([steps[:5], steps]), tmp_path / "apart").episodes()) == 5


def test_likely_slips_are_warned_of(steps):
    with pytest.warns(RuntimeWarning, match="pass ends='done'"):
        steps.episodes("done")
    with pytest.warns(RuntimeWarning, match="choose the keys afterwards"):
        md.concat([steps, steps]).select("x").episodes()
    assert len(md.concat([steps[:3], steps[3:5]]).select("x").episodes()) == 2
    with pytest.raises(TypeError, match="For flags, pass bools"):
        steps.episodes(ends=steps["done"].astype(int))
