import itertools
import pickle

import numpy as np
import pytest
from support.loading import flat

import memmapdict as md
from memmapdict.engine.storage import Spans
from memmapdict.loading import buckets
from memmapdict.loading.shuffle import permute_runs

LENGTHS = np.random.default_rng(0).integers(1, 501, 1024)
SIZES = pytest.mark.parametrize(
    "size",
    [{"batch_size": 7}, {"batch_size": None, "max_tokens": 1500}, {"batch_size": 7, "max_tokens": 1500}],
    ids=["rows", "tokens", "both"],
)


def texts(path, lengths):
    data = {"id": np.arange(len(lengths)), "tokens": [np.ones(length, np.uint8) for length in lengths]}
    return md.save(path, data, sync=False, backend="numpy")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return texts(tmp_path_factory.mktemp("buckets") / "s", LENGTHS)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


@pytest.mark.parametrize("length", [1000, 1024, 20_480])
def test_batches_have_little_padding_and_are_new_and_in_a_random_order_in_each_epoch(store, length):
    rows = np.arange(length) % len(store)
    loader = md.Loader(store.subset(rows), 32, True, 0, bucket="tokens", pad=0)
    epochs = [list(loader), list(loader)]
    for batches in epochs:
        assert len(batches) == len(loader) == -(-length // 32)
        assert sorted(flat(ids(batches))) == sorted(rows)
        assert sum(batch["tokens"].size for batch in batches) < 1.05 * LENGTHS[rows].sum()
        assert 0.35 < np.mean(np.diff([batch["tokens"].shape[1] for batch in batches]) > 0) < 0.65
    first, second = ({tuple(sorted(batch)) for batch in ids(batches)} for batches in epochs)
    assert len(first & second) < len(first) / 4


def test_rows_of_which_no_two_are_alike_still_change_batches(tmp_path):
    loader = md.Loader(texts(tmp_path / "s", range(64)), 8, True, 0, bucket="tokens")
    assert len({frozenset(batch) for _ in range(4) for batch in ids(loader)}) > 16


def test_the_order_is_pinned_as_saved_states_depend_on_it(store):
    assert ids(md.Loader(store[:9], 2, True, 0, bucket="tokens")) == [[0, 1], [3, 2], [5, 7], [8], [6, 4]]


def test_each_run_is_shuffled_on_its_own():
    bounds = np.cumsum([0, 1, 2, 3, 4, 5, 5, 64, 65, 5000])
    found = [permute_runs(key, bounds, np.arange(bounds[-1])) for key in range(3)]
    for order, (start, stop) in itertools.product(found, itertools.pairwise(bounds)):
        assert sorted(order[start:stop]) == list(range(start, stop))
    assert (found[0] == found[1]).sum() < 20


@SIZES
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_ranks_get_equally_many_batches_that_fit(store, size, shuffle, drop_last, ranks):
    options = {"shuffle": shuffle, "seed": 0, "drop_last": drop_last, "world_size": ranks, "bucket": "tokens", **size}
    loaders = [md.Loader(store[:101], rank=rank, **options) for rank in range(ranks)]
    shares = list(map(ids, loaders))
    assert {*map(len, shares)} == {len(loaders[0])}
    batches, rows = flat(shares), flat(flat(shares))
    assert len(rows) == len(set(rows))
    assert all(0 < len(batch) <= (size["batch_size"] or 1500) for batch in batches)
    assert all(len(batch) * LENGTHS[batch].max() <= size.get("max_tokens", 7 * 500) for batch in batches)
    if not drop_last:
        assert len(rows) == 101
    elif "max_tokens" in size:
        assert len(loaders[0]) == len(md.Loader(store[:101], **{**options, "world_size": 1})) // ranks
    else:
        assert len(rows) == 101 - 101 % (7 * ranks) == 7 * len(batches)


def test_drop_last_drops_other_rows_in_each_epoch(store):
    loader = md.Loader(store[:50], 8, True, 0, True, bucket="tokens")
    assert set(flat(flat(ids(loader) for _ in range(4)))) == set(range(50))


def test_without_shuffle_the_shortest_come_first_in_full_batches(store, monkeypatch):
    monkeypatch.setattr(buckets, "_PIECE", 100)
    batches = ids(md.Loader(store, None, bucket="tokens", max_tokens=4000))
    assert flat(batches) == LENGTHS.argsort(kind="stable").tolist()
    assert all((len(batch) + 1) * LENGTHS[after[0]] > 4000 for batch, after in itertools.pairwise(batches))


def test_rows_that_cannot_be_split_among_the_ranks_are_left_out_with_a_warning(tmp_path):
    loader = md.Loader(
        texts(tmp_path / "s", [9, 8, 9, 9, 9]), None, rank=1, world_size=2, bucket="tokens", max_tokens=10
    )
    with pytest.warns(RuntimeWarning, match="leaves out 1"):
        assert len(ids(loader)) == len(loader) == 2


def test_no_rows_and_empty_rows(store, tmp_path):
    for shuffle in (False, True):
        assert list(md.Loader(store[:0], 4, shuffle, bucket="tokens")) == []
    assert ids(md.Loader(texts(tmp_path / "s", [0, 2, 0, 0]), None, bucket="tokens", max_tokens=2)) == [
        [0, 2],
        [3],
        [1],
    ]


def test_views_joins_episodes_text_and_codecs(tmp_path):
    def order(view, key, **options):
        return ids(md.Loader(view, **{"batch_size": 9, **options}, bucket=key))

    data = {
        "id": np.arange(6),
        "episode": np.array([0, 0, 0, 1, 2, 2]),
        "g": {"boxes": [np.ones((count, 4), np.int8) for count in (3, 1, 2, 6, 5, 4)]},
        "text": ["ééé", "abcd", "", "a", "abcde", "ab"],
    }
    store = md.save(tmp_path / "s", data, backend="numpy", sync=False)
    packed = md.save(tmp_path / "packed", data, backend="numpy", sync=False, codec={("g", "boxes"): "zstd"})
    boxes = ("g", "boxes")
    assert order(store, boxes) == order(packed, boxes) == [[1, 2, 0, 5, 4, 3]]
    assert order(store, boxes, max_tokens=9) == [[1, 2, 0], [5], [4], [3]]
    assert order(store, "text") == [[2, 3, 5, 1, 4, 0]]
    assert order(store[::-2], boxes) == [[1, 5, 3]]
    assert order(md.concat([store[3:5], packed[:2]]), boxes) == [[1, 0, 4, 3]]
    assert order(md.stack([store[:3], store[3:]], dim=1), boxes, max_tokens=20) == [[[2, 5], [1, 4]], [[0, 3]]]
    assert order(store.windows(2), boxes) == [[[1, 2], [0, 1], [2, 3], [4, 5], [3, 4]]]
    assert order(store.episodes(), "id", max_tokens=4, pad=-1) == [[[3, -1], [4, 5]], [[0, 1, 2]]]
    assert order(store.episodes(), boxes, max_tokens=12, pad=-1) == [[[0, 1, 2], [3, -1, -1]], [[4, 5]]]


def test_no_value_is_read_for_the_lengths(store, monkeypatch):
    monkeypatch.delattr(Spans, "read")
    assert len(md.Loader(store, None, bucket="tokens", max_tokens=10**6)) == 1


def test_workers_and_pickles_give_the_same_batches(store):
    loader = md.Loader(store[:50], None, True, 0, bucket="tokens", max_tokens=4000)
    expected = ids(pickle.loads(pickle.dumps(loader)))
    assert ids(md.Loader(store[:50], None, True, 0, workers=2, bucket="tokens", max_tokens=4000)) == expected
    assert ids(loader) == expected


def test_padding_on_the_left_also_in_buffers(tmp_path):
    store = texts(tmp_path / "s", [2, 3, 1])
    options = {"bucket": "tokens", "pad": 0, "padding_side": "left"}
    assert [batch["tokens"].tolist() for batch in md.Loader(store, 2, **options)] == [[[0, 1], [1, 1]], [[1, 1, 1]]]
    buffers = [{"id": np.empty(2, np.int64), "tokens": np.empty((2, 3), np.uint8)}]
    found = [batch["tokens"].tolist() for batch in md.Loader(store, 2, buffers=buffers, max_tokens=3, **options)]
    assert found == [[[0, 0, 1]], [[0, 1, 1]], [[1, 1, 1]]]


def test_each_epoch_takes_the_lengths_as_they_are_and_a_state_knows_them(tmp_path):
    store = texts(tmp_path / "s", [1, 2, 3])
    loader = md.Loader(store, 2, bucket="tokens")
    state = loader.state_dict()
    store[0] = {"tokens": np.ones(4, np.uint8)}
    assert ids(loader) == [[1, 2], [0]]
    with pytest.raises(ValueError, match="saved with bucket='lengths"):
        loader.load_state_dict(state)
    with pytest.raises(ValueError, match="this loader has bucket=None"):
        md.Loader(store, 2).load_state_dict(state)
    store.extend({"id": [3, 4], "tokens": [np.ones(1, np.uint8)] * 2})
    assert (len(loader), ids(loader)) == (3, [[3, 4], [1, 2], [0]])


def test_the_disk_is_asked_one_batch_ahead(store, monkeypatch):
    asked = []
    monkeypatch.setattr("memmapdict.engine.plan.Plan.prefetch", lambda self, numbers: asked.append(numbers.tolist()))
    assert ids(md.Loader(store[:50], None, True, bucket="tokens", max_tokens=2000))[1:] == asked


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_tokens": 499}, ValueError, f"row {LENGTHS.argmax()} of 'tokens' has length 500"),
        ({"max_tokens": 0}, ValueError, "max_tokens"),
        ({"max_tokens": 1e4}, TypeError, "max_tokens"),
        ({"max_tokens": 500, "bucket": None}, ValueError, "needs bucket"),
        ({"batch_size": None}, TypeError, "only with bucket and max_tokens"),
        ({"bucket": True}, TypeError, "key of a leaf"),
        ({"bucket": "token"}, KeyError, "Did you mean 'tokens'"),
        ({"bucket": "id"}, ValueError, "vary in length"),
        ({"weights": [1] * 1024}, ValueError, "not go with weights"),
        ({"block": 4, "shuffle": True}, ValueError, "not go with block"),
        ({"batch_size": None, "max_tokens": 500, "buffers": []}, ValueError, "fixed number of rows"),
        ({"padding_side": "left"}, ValueError, "needs `pad`"),
    ],
)
def test_bad_arguments_are_refused_at_once(store, options, error, message):
    with pytest.raises(error, match=message):
        md.Loader(store, **{"batch_size": 4, "bucket": "tokens", **options})


def test_a_much_longer_row_does_not_break_up_the_batch_before_it(tmp_path):
    assert ids(md.Loader(texts(tmp_path / "s", [1, 5, 1, 1]), None, bucket="tokens", max_tokens=5)) == [[0, 2, 3], [1]]
