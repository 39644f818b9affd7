"""The storage and the writer, beside TorchRL's own."""

import itertools
import os
import pickle
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
from support.disk import replica
from support.torchrl import assert_same, modules, objectives, ours, rl, steps, theirs
from support.tracer import at_line, die, killed
from tensordict import TensorDict, lazy_stack

import memmapdict as md
from memmapdict.compression import zstd
from memmapdict.integrations.torchrl import MemmapDictStorage, MemmapDictWriter

SAMPLERS = {
    "random": rl.RandomSampler,
    "without replacement": rl.SamplerWithoutReplacement,
    "slices by episode": lambda: rl.SliceSampler(slice_len=3, traj_key="episode"),
    "slices by end, cached": lambda: rl.SliceSampler(slice_len=3, end_key=("next", "done"), cache_values=True),
}
ZSTD = {"observation": "zstd", ("next", "observation"): "zstd", ("agents", "mood"): "zstd", "index": "zstd"}
EITHER = pytest.mark.parametrize("codec", [None, ZSTD], ids=["plain", "zstd"])


def drawn(buffer, seed):
    torch.manual_seed(seed)
    return buffer.sample(6)


def forked(work):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # that this process has threads
        child = os.fork()
    if not child:
        try:
            torch.set_num_threads(1)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return child


@pytest.mark.parametrize("envs", [None, 2])
@pytest.mark.parametrize(("sampler", "codec"), [*((name, None) for name in SAMPLERS), ("slices by episode", ZSTD)])
def test_samples_are_those_of_lazy_memmap_storage(tmp_path, sampler, codec, envs):
    size, ndim = (20, 1) if envs is None else (40, 2)
    mine = ours(tmp_path / "a", size, ndim, codec=codec, sampler=SAMPLERS[sampler]())
    peer = theirs(tmp_path / "b", size, ndim, sampler=SAMPLERS[sampler]())
    for start, stop in itertools.pairwise([0, 14, 18, 20, 31, 33, 47]):
        assert torch.equal(mine.extend(steps(start, stop, envs)), peer.extend(steps(start, stop, envs)))
        assert (len(mine), mine.write_count) == (len(peer), peer.write_count)
        assert mine.storage.shape == peer.storage.shape
        assert_same(drawn(mine, stop), drawn(peer, stop))
        assert_same(mine[:], peer[:])


@EITHER
def test_indexing_and_writing_in_place_match(tmp_path, codec):
    mine, peer = ours(tmp_path / "a", 10, codec=codec), theirs(tmp_path / "b", 10)
    for buffer in (mine, peer):
        assert [buffer.add(row) for row in steps(0, 3)] == [0, 1, 2]
        buffer.extend(lazy_stack(list(steps(3, 8))))
        buffer[1] = steps(50, 51)[0]
        buffer[torch.tensor([4, 2])] = steps(60, 62).select("t", ("next", "reward"))
        buffer[5:7] = steps(70, 72)
        buffer[:]["observation"][0] += 5
        buffer.set_at_(("next", "observation"), torch.ones(2, 3), torch.tensor([6, 0]))
        buffer.set_(("agents", "mood"), buffer["agents", "mood"] * 2)
    mask = torch.arange(8) % 3 == 0
    for index in (0, -1, slice(2, 5), slice(None, None, 2), [3, 1], torch.tensor([[-1, 0], [2, 2]]), mask):
        assert_same(mine.storage[index], peer.storage[index])
    for index in (8, torch.tensor([8]), torch.tensor([-9])):
        with pytest.raises(IndexError):
            mine[index]
    with pytest.raises(RuntimeError, match="locked"):
        mine["t"] = torch.zeros(8)


def test_a_plain_buffer_takes_tensors_dicts_and_lists(tmp_path):
    lone = ours(tmp_path / "a", 4, kind=rl.ReplayBuffer)
    lone.extend(torch.arange(6.0))
    lone.add(torch.tensor(6.0))
    assert lone[:].tolist() == [4, 5, 6, 3]
    lone.extend(lone[:])
    assert lone[:].tolist() == [5, 6, 3, 4]
    tree = ours(tmp_path / "b", 4, kind=rl.ReplayBuffer)
    tree.extend([{"a": {"b": torch.full((2,), n)}} for n in range(3)])
    assert ours(tmp_path / "b", kind=rl.ReplayBuffer)[torch.tensor([2])]["a"]["b"].tolist() == [[2, 2]]
    assert tree[1]["a"]["b"].tolist() == [1, 1]


@pytest.mark.parametrize("written", [13, 20, 33])
def test_resumes_with_the_length_and_the_cursor(tmp_path, written):
    sampler = SAMPLERS["slices by end, cached"]
    peer = theirs(tmp_path / "b", 20, sampler=sampler())
    for buffer in (ours(tmp_path / "a", 20), peer):
        buffer.extend(steps(0, 13))
        for row in steps(13, written):
            buffer.add(row)
    mine = ours(tmp_path / "a", sampler=sampler())
    assert (len(mine), mine.write_count) == (len(peer), written)
    for seed in range(10):
        assert_same(drawn(mine, seed), drawn(peer, seed))
    assert torch.equal(mine.extend(steps(written, written + 4)), peer.extend(steps(written, written + 4)))
    assert_same(mine[:], peer[:])
    assert md.open(tmp_path / "a").read()["t"].tolist() == list(range(written + 4))[-20:]
    md.verify(tmp_path / "a")


@pytest.mark.parametrize(("before", "added"), [(8, 5), (13, None)])
def test_a_kill_at_any_line_leaves_all_of_a_write_or_none(tmp_path, before, added):
    def rows(start, stop):
        return steps(start, stop).select("t", "observation")

    def write(path, line):
        buffer, new = ours(path), rows(before, before + (added or 0))
        len(buffer)  # opens the directory
        at_line(line, die, lambda: buffer.extend(new) if added else buffer.empty(empty_write_count=False))

    ours(tmp_path / "start", 10).extend(rows(0, before))
    outcomes = set()
    for line in itertools.count():
        path = replica(tmp_path / "start", tmp_path / str(line))
        watching = ours(path)
        stopped = killed(forked(lambda: write(path, line)))  # noqa: B023
        buffer = watching if line % 2 else ours(path)
        found = buffer[:]
        stop = int(found["t"].max()) + 1 if len(found) else 0
        assert found["t"].tolist() == sorted(range(stop)[-10:], key=lambda t: t % 10)
        assert torch.equal(found["observation"][:, 2], found["t"].float())
        assert buffer.extend(rows(stop, stop + 1)).tolist() == [stop % 10]
        if not stopped:
            break
        outcomes.add(stop)
    assert outcomes == {before, before + added if added else 0}


@pytest.mark.parametrize("codec", [None, "zstd"])
def test_a_sampler_beside_writers_in_other_processes_sees_whole_rows(tmp_path, codec):
    def write():
        writer = pickle.loads(pickle.dumps(buffer))
        for t in range(1, 150):
            writer.extend(TensorDict({"x": torch.full((3, 4096), t), "y": torch.full((3,), t)}, [3]))

    buffer = ours(tmp_path / "a", 4, codec=codec)
    buffer.extend(TensorDict({"x": torch.zeros(4, 4096).long(), "y": torch.zeros(4).long()}, [4]))
    children = [forked(write) for _ in range(2)]
    for child in children:
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            batch = buffer.sample(4)
            assert (batch["x"] == batch["y"][:, None]).all()
        assert ended[1] == 0
    assert buffer.write_count == 4 + 2 * 149 * 3


def test_emptying_starts_again_at_index_zero(tmp_path):
    buffer = ours(tmp_path / "a", 10)
    buffer.extend(steps(0, 13))
    buffer.empty()
    assert (len(buffer), buffer.write_count, len(ours(tmp_path / "a"))) == (0, 0, 0)
    assert len(buffer.storage[::2]) == len(buffer.storage[torch.arange(0)]) == 0
    assert buffer.extend(steps(20, 24)).tolist() == [0, 1, 2, 3]
    buffer.empty(empty_write_count=False)
    buffer.extend(steps(30, 42))
    assert (ours(tmp_path / "a")["t"].tolist(), buffer.write_count) == ([40, 41, *range(32, 40)], 16)


@pytest.mark.parametrize(("written", "codec"), [(6, None), (10, None), (13, None), (13, ZSTD)])
def test_checkpoints_are_frozen_copies(tmp_path, written, codec):
    buffer = ours(tmp_path / "a", 10, codec=codec)
    buffer.extend(steps(0, written))
    expected = buffer[:].clone()
    for _ in range(2):
        buffer.dumps(tmp_path / "checkpoint")
    torch.save(buffer.state_dict(), tmp_path / "state.pt")
    buffer.extend(steps(50, 57))
    buffer.loads(tmp_path / "checkpoint")
    other = ours(tmp_path / "b", 10)
    other.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=False))
    for loaded in (buffer, other, ours(tmp_path / "checkpoint" / "storage")):
        assert_same(loaded[:], expected)
        assert loaded.write_count == written
        assert loaded.add(steps(0, 1)[0]) == written % 10
    with pytest.raises(ValueError, match="another max_size"):
        ours(tmp_path / "c", 5).load_state_dict(buffer.state_dict())


def test_torchrls_own_writer_is_refused_once_its_cursor_is_wrong(tmp_path):
    first = rl.TensorDictReplayBuffer(storage=MemmapDictStorage(tmp_path / "a", 10))
    first.extend(steps(0, 12))
    first.add(steps(12, 13)[0])
    resumed = rl.TensorDictReplayBuffer(storage=MemmapDictStorage(tmp_path / "a"))
    with pytest.raises(ValueError, match="writer=MemmapDictWriter"):
        resumed.extend(steps(13, 15))
    assert resumed["t"].tolist() == [10, 11, 12, *range(3, 10)]


@EITHER
def test_bad_writes_change_nothing(tmp_path, codec):
    buffer = ours(tmp_path / "a", 4, codec=codec)
    buffer.extend(steps(0, 5))
    expected = buffer[:].clone()
    for rows, error, message in [
        (steps(5, 7).exclude("t"), md.SchemaError, "lack 't'"),
        (steps(5, 7).set("extra", torch.ones(2)), KeyError, "extra"),
        (steps(5, 7).set("t", torch.tensor([0.5, 1])), md.SchemaError, "'t'"),
        (steps(5, 7).set("observation", torch.ones(2, 4)), md.SchemaError, r"\[2, 3\], not \[2, 4\]"),
        (steps(5, 7).set_non_tensor("note", "text"), TypeError, "'note'"),
    ]:
        with pytest.raises(error, match=message):
            buffer.extend(rows)
    with pytest.raises(md.SchemaError, match="'episode'"):
        buffer[:2] = steps(5, 7).set("episode", torch.tensor([0.5, 1]))
    assert_same(buffer[:], expected)
    assert buffer.write_count == 5


def test_arguments_that_contradict_the_directory_are_refused(tmp_path):
    buffer = ours(tmp_path / "a", 4)
    buffer.extend(steps(0, 5))
    md.ReplayBuffer(tmp_path / "b", 4, {"x": "int8"})
    with pytest.raises(ValueError, match="max_size=4, not 5"):
        MemmapDictStorage(tmp_path / "a", 5)
    with pytest.raises(ValueError, match="ndim=1, not 2"):
        MemmapDictStorage(tmp_path / "a", ndim=2)
    with pytest.raises(ValueError, match="not a MemmapDictStorage"):
        MemmapDictStorage(tmp_path / "b")
    with pytest.raises(FileNotFoundError, match="max_size"):
        MemmapDictStorage(tmp_path / "c")
    with pytest.raises(TypeError, match="not a LazyTensorStorage"):
        rl.ReplayBuffer(storage=rl.LazyTensorStorage(4), writer=MemmapDictWriter())
    with pytest.raises(ValueError, match="consumed"):
        ours(tmp_path / "a", consume_after_n_samples=1)
    pickled = pickle.dumps(buffer.storage)
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(md.FormatError, match="removed"):
        pickle.loads(pickled)


@pytest.mark.parametrize("source", ["storage", "md.ReplayBuffer"])
def test_a_loss_module_steps_on_our_batches(tmp_path, source):
    torch.manual_seed(0)
    if source == "storage":
        buffer = ours(tmp_path / "a", 20)
    else:
        buffer = md.ReplayBuffer(tmp_path / "a", 20, prioritized=True, seed=0)
    buffer.extend(steps(0, 30))
    actor = modules.QValueActor(torch.nn.Linear(3, 2), in_keys=["observation"], spec=rl.OneHot(2))
    loss = objectives.DQNLoss(actor, action_space="one_hot", delay_value=False)
    optimizer = torch.optim.SGD(loss.parameters(), 1e-4)
    before = loss(steps(10, 30))["loss"].item()
    for _ in range(10):
        optimizer.zero_grad()
        loss(batch := buffer.sample(16))["loss"].backward()
        optimizer.step()
        if source != "storage":
            buffer.update_priority(batch["row_id"], batch["td_error"].squeeze(-1))
    assert loss(steps(10, 30))["loss"].item() < before


def test_a_missing_extra_says_how_to_install_it():
    code = "import sys; sys.modules['pyarrow'] = None; import memmapdict.integrations.ray"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[ray]"' in done.stderr


@pytest.mark.parametrize("checkpoint", ["theirs", "missing"])
def test_loading_what_is_no_copy_of_ours_loses_nothing(tmp_path, checkpoint):
    mine, peer = ours(tmp_path / "a", 20, 1), theirs(tmp_path / "b", 20, 1)
    mine.extend(steps(0, 7, None))
    peer.extend(steps(0, 9, None))
    peer.dumps(tmp_path / "theirs")
    with pytest.raises(FileNotFoundError, match="no copy of a MemmapDictStorage"):
        mine.storage.loads(tmp_path / checkpoint / "storage")
    assert len(mine) == len(MemmapDictStorage(tmp_path / "a")) == 7


def test_the_names_of_a_rows_dims_are_kept(tmp_path):
    data = TensorDict(x=torch.rand(4, 6, 3), next={"r": torch.rand(4, 6, 3)}, batch_size=[4, 6, 3])
    data.names = [None, "time", "env"]
    mine, peer = ours(tmp_path / "a", 4, 1), theirs(tmp_path / "b", 4, 1)
    for buffer in (mine, peer):
        buffer.extend(data.clone())
    for index in (torch.tensor([2, 0]), slice(1, 3), 1):
        found = MemmapDictStorage(tmp_path / "a").get(index)
        assert found.names == found["next"].names == peer.storage.get(index).names
        assert found.names[-2:] == ["time", "env"]


def test_rows_with_no_leaf_but_their_index(tmp_path):
    buffer = rl.TensorDictReplayBuffer(storage=MemmapDictStorage(tmp_path / "rows", 5), writer=MemmapDictWriter())
    assert buffer.extend(TensorDict(index=torch.arange(7, 10), batch_size=[3])).tolist() == [0, 1, 2]
    assert buffer.storage[:]["index"].tolist() == [0, 1, 2]


def test_torchs_default_device_changes_nothing(tmp_path):
    storage, rows, index = MemmapDictStorage(tmp_path / "s", 8), torch.arange(3), torch.tensor([0])
    with torch.device("meta"):
        storage.set(slice(0, 3), rows)
        storage.set(index, rows[2:], set_cursor=False)
    assert storage.get(rows).tolist() == [2, 1, 2]


def test_a_checkpointer_with_a_hook_is_refused(tmp_path):
    buffer = ours(tmp_path / "s", 8)
    buffer.extend(steps(0, 3))
    buffer.register_save_hook(lambda data, path=None: data)
    with pytest.raises(TypeError, match="no checkpointer or hooks"):
        buffer.dumps(tmp_path / "copy")


def test_slices_decode_only_the_rows_that_are_drawn(tmp_path, monkeypatch):
    buffer = ours(tmp_path / "a", 100, codec={"observation": "zstd"}, sampler=SAMPLERS["slices by episode"]())
    buffer.extend(steps(0, 130))
    decode, counts = zstd.decode, []
    monkeypatch.setattr(zstd, "decode", lambda parts: (counts.append(len(parts[0].entries)), decode(parts)))
    batch, rows = buffer.sample(6), buffer[:]["observation"]
    assert (rows.shape, rows.dtype, rows.device.type) == ((100, 3), torch.float32, "cpu")
    assert torch.equal(batch["observation"][:, 0], batch["t"].float()) and rows[40:][2, 0] == 42
    assert max(counts) == 6
    for write in (rows.zero_, lambda: rows.__iadd__(1), lambda: rows.__setitem__((0, 1), 5)):
        with pytest.raises(RuntimeError, match=r"'observation' is compressed.*whole rows"):
            write()
    peer = theirs(tmp_path / "b", 100)
    peer.extend(buffer[:])
    assert_same(peer[:], buffer[:].clone())


def test_compressed_rows_of_many_envs_are_overwritten_in_part(tmp_path):
    mine, peer = ours(tmp_path / "a", 20, 2, codec=ZSTD), theirs(tmp_path / "b", 20, 2)
    for buffer in (mine, peer):
        buffer.extend(steps(0, 8, 2))
        buffer.extend(steps(8, 13, 2))
        buffer.storage[torch.tensor([4, 1, 4]), torch.tensor([0, 1, 1])] = steps(60, 63)
        buffer.storage[2:4] = steps(70, 72, 2)
    assert_same(mine[:], peer[:])


def test_the_codec_is_the_directorys(tmp_path):
    ours(tmp_path / "a", 4, codec={"observation": "zstd"}).extend(steps(0, 2))
    assert len(ours(tmp_path / "a", codec={"observation": "zstd"})) == 2
    with pytest.raises(ValueError, match="has codec=zstd for 'observation', not None"):
        ours(tmp_path / "a", codec="none")
    with pytest.raises(md.SchemaError, match="unknown codec"):
        ours(tmp_path / "b", 4, codec="zip")
    with pytest.raises(md.SchemaError, match="several images"):
        grey = TensorDict({"pixels": torch.zeros(3, 1, 8, 8, dtype=torch.uint8)}, [3, 1])
        ours(tmp_path / "b", 6, 2, codec={"pixels": "jpeg"}).extend(grey)
    assert not (tmp_path / "b").exists()


def test_a_checkpoint_keeps_the_files_of_lossy_images(tmp_path):
    buffer = ours(tmp_path / "a", 4, codec={"pixels": "jpeg"})
    pixels = torch.randint(256, (6, 16, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    buffer.extend(TensorDict({"pixels": pixels}, [6]))
    expected = buffer[:].clone()
    buffer.dumps(tmp_path / "checkpoint")
    buffer.loads(tmp_path / "checkpoint")
    buffer.load_state_dict(buffer.state_dict())
    assert_same(buffer[:], expected)


@pytest.mark.parametrize("codec", [None, {"tokens": "zstd"}])
def test_jagged_leaves(tmp_path, codec):
    def rows(*numbers):
        tokens = torch.nested.nested_tensor([torch.full((n % 5,), n) for n in numbers], layout=torch.jagged)
        return TensorDict({"tokens": tokens, "n": torch.tensor(numbers)}, [len(numbers)])

    def numbers_in(batch):
        assert [row.tolist() for row in batch["tokens"].unbind()] == [[n] * (n % 5) for n in batch["n"].tolist()]
        return batch["n"].tolist()

    buffer = ours(tmp_path / "a", 5, codec=codec)
    buffer.extend(rows(1, 2, 3, 4))
    buffer.extend(rows(5, 6, 7))
    buffer.add(TensorDict({"tokens": torch.full((3,), 8), "n": 8}))
    buffer[torch.tensor([4, 0])] = rows(14, 11)
    assert numbers_in(buffer[:]) == [11, 7, 8, 4, 14] and buffer[1]["tokens"].tolist() == [7, 7]
    assert set(numbers_in(buffer.sample(50))) == {11, 7, 8, 4, 14}
    torch.save(buffer.state_dict(), tmp_path / "state.pt")
    buffer.dumps(tmp_path / "checkpoint")
    first, second = ours(tmp_path / "b", 5), ours(tmp_path / "c", 5)
    first.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=False))
    second.loads(tmp_path / "checkpoint")
    assert numbers_in(first[:]) == numbers_in(second[:]) == [11, 7, 8, 4, 14]
