"""Each message of the Loader's that gives advice is provoked, and the advice is followed."""

import pytest
import torch
from support.loading import flat, ids_of, numbered
from torch.utils.data import ConcatDataset

import memmapdict as md

ALL = list(range(6))


def copies(store, count=2):
    return [store.read(slice(2)) for _ in range(count)]


#: From a store, the arguments that are wrong. Then the message, the changes that it advises, and the rows they give.
ADVICE = [
    (lambda s: {"store": ConcatDataset([s, s])}, "md.concat", lambda s: {"store": md.concat([s, s])}, ALL * 2),
    (lambda s: {"store": s[[3, 1]]}, r"store.subset\(indices\)", lambda s: {"store": s.subset([3, 1])}, [3, 1]),
    (lambda s: {"rank": 0}, "give both rank and world_size, or neither", lambda s: {"rank": None}, ALL),
    (
        lambda s: {"store": s[:3], "batch_size": 1, "rank": 0, "world_size": 2},
        "Pass drop_last=True",
        lambda s: {"drop_last": True},
        [0],
    ),
    (lambda s: {"block": 6}, "needs shuffle=True", lambda s: {"shuffle": True, "store": s[:1]}, [0]),
    (
        lambda s: {"store": md.open(s.path, backend="numpy"), "device": "cpu:0"},
        'backend="torch"',
        lambda s: {"store": md.open(s.path, backend="torch")},
        ALL,
    ),
    (lambda s: {"buffers": []}, "Give at least one batch", lambda s: {"buffers": copies(s, 1)}, ALL),
    (lambda s: {"buffers": [s[:2]]}, r"store.read\(slice\(2\)\)", lambda s: {"buffers": copies(s)}, ALL),
    (lambda s: {"buffers": [s[:2].to_dict()]}, r"store.read\(slice\(2\)\)", lambda s: {"buffers": copies(s)}, ALL),
    (lambda s: {"buffers": copies(s, 1) * 2}, "Allocate each on its own", lambda s: {"buffers": copies(s)}, ALL),
    (
        lambda s: {"buffers": copies(s), "workers": 1},
        r"call share_memory_\(\)",
        lambda s: {"buffers": [batch.share_memory_() for batch in copies(s)]},
        ALL,
    ),
    (lambda s: {"transform": lambda batch: None}, "must return the batch", lambda s: {"transform": lambda b: b}, ALL),
    (
        lambda s: {"buffers": copies(s), "transform": lambda batch: batch.to(torch.float64)},
        "Make it return exactly that",
        lambda s: {"transform": lambda batch: batch.clone()},
        ALL,
    ),
]


@pytest.mark.parametrize(("wrong", "message", "advised", "expected"), ADVICE, ids=[case[1] for case in ADVICE])
def test_advice(tmp_path, wrong, message, advised, expected):
    store = numbered(tmp_path / "s", 6, "torch")
    given = {"store": store, "batch_size": 2} | wrong(store)
    with pytest.raises((TypeError, ValueError, RuntimeWarning), match=message):
        list(md.Loader(**given))
    assert flat(ids_of(md.Loader(**given | advised(store)))) == expected


def test_set_epoch_serves_where_a_state_does_not_fit(tmp_path):
    store = numbered(tmp_path / "s", 6)
    earlier, later = md.Loader(store, 2, True, 0), md.Loader(store, 3, True, 0)
    earlier.set_epoch(4)
    with pytest.raises(ValueError, match="call set_epoch instead"):
        later.load_state_dict(earlier.state_dict())
    later.set_epoch(4)
    assert flat(ids_of(later)) == flat(ids_of(earlier))
