"""A codec changes how a buffer's rows are stored, and nothing else. Nor do rows need a bound on their size."""

import json
import pickle

import numpy as np
import pytest
from support import images
from support import replay as made
from support.disk import plain
from support.replay import episodes, framed, framed_steps, numbers_in, replay, rows, step

import memmapdict as md
from memmapdict.compression import pixels
from memmapdict.replay import step_blocks

REST = {"reward": 1.0, "terminated": False, "truncated": False}
PICTURES = {
    "obs": {"dtype": "uint8", "shape": [None, None, 3], "codec": "jpeg"},
    "reward": "float32",
    "terminated": "bool",
    "truncated": "bool",
}


def codecs_of(buffer):
    return {"/".join(key): str(field.codec) for key, field in buffer.schema.fields.items() if field.codec}


def files_in(buffer):
    return md.open(buffer.path, backend="numpy").encoded("obs").tolist()


def noise(count):
    """JPEG changes it again each time that it is encoded."""
    return np.random.default_rng(0).integers(0, 256, (count, 16, 16, 3), np.uint8)


@pytest.mark.parametrize("make", [replay, episodes])
@pytest.mark.parametrize("schema", [None, framed_steps(None)])
def test_the_codec_is_the_directorys(path, make, schema):
    codec, one = {"obs": {"frame": {"name": "zstd", "level": 5}}}, framed(step(1))
    learner = make(path, 4, schema, codec=codec, samples_per_insert=8)
    for _ in range(2):
        for other in ("none", {("obs", "frame"): "zstd"}):
            with pytest.raises(ValueError, match=r"has codec=\{name: zstd, level: 5\} for .*frame.*Leave codec out"):
                make(path, codec=other)
        make(path, codec={("obs", "frame"): codec["obs"]["frame"]})
        with make(path) as actor:
            actor.add(one if make is episodes or not schema else {key: one[key] for key in schema})
    wanted = ["obs/frame", "next_obs/frame"] if make is episodes else ["obs/frame"]
    assert codecs_of(learner) == dict.fromkeys(wanted, "{name: zstd, level: 5}")
    assert plain(pickle.loads(pickle.dumps(learner))[0]["obs"]) == plain(one["obs"])
    assert learner.samples_per_insert == 8


def test_a_schema_that_comes_later_or_has_no_codec_takes_the_stored_one(path):
    learner = episodes(path, 4, codec="zstd")
    with pytest.raises(ValueError, match="has codec=zstd, not None"):
        episodes(path, schema=made.STEPS, codec="none")
    for _ in range(2):
        assert codecs_of(episodes(path, schema=made.STEPS)) == {"obs/wide": "zstd", "next_obs/wide": "zstd"}
    assert len(codecs_of(learner)) == 2
    replay(other := path.parent / "other", 4)
    with pytest.raises(ValueError, match="has codec=None, not zstd"):
        replay(other, codec="zstd")
    replay(other, schema=framed_steps(None))
    with pytest.raises(md.SchemaError, match="has no codec, but png"):
        replay(other, schema=framed_steps("png"))


def test_damaged_choices_are_named(path):
    replay(path, 4, codec={"x": "zstd"})
    found = json.loads((settings := path / "@replay/settings.json").read_text())
    for damage in (None, [[["x"], "zip"]], [[5, "zstd"]], [["x"]]):
        settings.write_text(json.dumps(found | {"codecs": damage}))
        with pytest.raises(md.FormatError, match="is damaged"):
            replay(path)


@pytest.mark.parametrize("schema", [None, framed_steps(None)])
@pytest.mark.parametrize(
    ("codec", "words"),
    [
        ({"truncated": "zstd"}, "'truncated' cannot have a codec"),
        ({"next_obs": "zstd"}, "has the codec of .*obs alone"),
        ({("obs", "frame"): "png", ("next_obs", "frame"): "jpeg"}, "cannot be given jpeg"),
        ({"reward": "png"}, "png"),
        ({"ob": "zstd"}, "no key 'ob'"),
    ],
)
def test_what_cannot_be_compressed_is_refused(path, schema, codec, words):
    with pytest.raises(md.SchemaError, match=words):
        episodes(path, 4, schema, codec=codec).add(framed(step(1)))
    assert episodes(path).schema is None if schema is None else not path.exists()


def test_variable_rows_need_no_bound(path):
    buffer = replay(path, 3)
    buffer.extend({"text": ["a", ""], "tokens": [[1], [2, 3]]})
    buffer.extend({"text": ["é" * 50_000, "b"], "tokens": [np.arange(9000), []]})
    buffer.update([1], {"text": "x" * 99})
    assert buffer.schema == md.Schema({"text": "str", "tokens": "int64[null]"}) == replay(path, 3, buffer.schema).schema
    assert buffer[:]["text"] == ["x" * 99, "é" * 50_000, "b"]
    assert buffer.read([1, 3], pad=-1)["tokens"].tolist() == [[2, 3], [-1, -1]]
    copy = replay(path.parent / "copy", 3, codec="none")
    copy.extend(md.open(path, backend="numpy"))
    assert copy.schema == buffer.schema and plain(copy[:]) == plain(buffer[:])


DRAWS = [
    lambda eb, **more: eb.sample(9, **more),
    lambda eb, **more: eb.sample(9, 3, 0.5, 4, **more),
    lambda eb, **more: eb.sample(9, frame_stack=3, edge="repeat", **more),
    lambda eb, **more: eb.sample(9, frame_stack=2, edge=7, **more),
    lambda eb, **more: eb.sample(9, offsets={"obs": [-1, 0], "next_obs": 2, "latent": 3}, edge=0, **more),
    lambda eb, **more: eb.sample_windows(5, 3, 2, 0.5, 2, **more),
    lambda eb, **more: eb.sample_windows(5, 7, frame_stack=2, across=True, **more),
    lambda eb, **more: eb.read(np.array(eb.row_ids)[:6].reshape(2, 3), **more),
]


@pytest.mark.parametrize(("codec", "backend"), [("zstd", "torch"), ("png", "numpy")])
def test_transitions_are_those_of_a_buffer_with_no_codec(path, codec, backend):
    chosen = {("obs", "frame"): codec, ("obs", "wide"): "zstd", "reward": "zstd", "latent": "zstd"}
    options = {"envs": 2, "prioritized": True, "seed": 0, "backend": backend}
    pair = [md.EpisodeBuffer(path.parent / str(n), 30, codec=each, **options) for n, each in enumerate((chosen, None))]
    for buffer in pair:
        for start in (0, 10, 20, 30):
            for n in range(start + 1, start + 6 - start // 30):
                buffer.extend({**framed(made.counted([n, n + 100])), "latent": np.zeros((2, 3))})
        buffer.update([20, 35], {"latent": np.eye(3)[:2], "reward": 9})

    def same(left, right):
        return plain(left) == plain(right) if backend == "numpy" else (left == right).all()

    for draw in DRAWS:
        ours, theirs = map(draw, pair)
        assert type(ours["obs"]["frame"]) is type(theirs["obs"]["frame"]) and same(ours, theirs)
        assert draw(pair[0], out=ours) is ours and same(ours, draw(pair[1]))


def test_a_lossy_next_obs_is_the_next_obs_and_is_encoded_once(path, monkeypatch):
    buffer, given, encode, calls = episodes(path, 9, codec={"obs": "jpeg"}), noise(7), pixels.encode, []
    monkeypatch.setattr(pixels, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    latest = []
    for t in range(3):
        buffer.add({"obs": given[t], "next_obs": given[t + 1], **REST})
        latest.append(buffer[-1]["next_obs"])
    buffer.extend({"obs": given[3:6], "next_obs": given[4:], **REST})
    found = buffer[:]
    assert np.array_equal(found["obs"][1:], found["next_obs"][:-1]) and np.array_equal(found["obs"][1:4], latest)
    assert not found["truncated"].any() and len(calls) == 7


@pytest.mark.parametrize("make", [replay, episodes])
def test_a_first_write_may_have_files(path, make):
    files, codec = [images.jpeg(seed=seed) for seed in range(4)], {"obs": "jpeg", "next_obs": "jpeg"}
    (photo := path.parent / "photo.jpg").write_bytes(files[1])
    make(path, 9, codec=codec)
    (buffer := make(path)).add({"obs": files[0], "next_obs": photo, **REST})
    buffer.extend({"obs": [photo, files[2]], "next_obs": files[2:], **REST})
    with pytest.raises(md.SchemaError, match="next_obs"):
        buffer.add({"obs": files[3], "next_obs": images.jpeg(8, 8), **REST})
    assert str(buffer.schema["obs"]) == "uint8[20, 28, 3]" and files_in(buffer) == files[:3]
    assert plain(buffer[:]["next_obs"]) == plain(np.stack([images.seen(file) for file in files[1:]]))
    assert not buffer[:]["truncated"].any()


@pytest.mark.parametrize("obs", ["str", {"dtype": "str", "codec": "zstd"}])
def test_variable_observations_of_many_envs(path, obs):
    def text(n):
        return f"{n} " * (n % 13 * 40)

    buffer, model = episodes(path, 7, {**PICTURES, "obs": obs}, envs=2), made.Episodes(7)
    rng, latest = np.random.default_rng(0), [1, 501]
    for count in (1, 2, 5, 1, 12, 3, 9, 1):
        steps = []
        for env in rng.integers(0, 2, count).tolist():
            n = latest[env] + 2 * (rng.random() < 0.2)
            latest[env] = n + 1
            steps.append((env, n, n + 1, rng.random() < 0.2, False))
            model.add(*steps[-1])
        envs, seen, following, ended, _ = map(list, zip(*steps, strict=True))
        buffer.extend(
            {**REST, "obs": [*map(text, seen)], "next_obs": [*map(text, following)], "terminated": ended}, envs
        )
        found, wanted = buffer[:], [model.steps[number] for number in model.live]
        assert found["next_obs"] == [text(each["following"]) for each in wanted]
        assert found["truncated"].tolist() == [each["truncated"] for each in wanted]
    assert plain(buffer.snapshot(path.parent / "copy")[:]) == plain(found)
    md.verify(path.parent / "copy")


def test_a_copy_of_a_buffer_keeps_its_files(path, monkeypatch):
    monkeypatch.setattr(step_blocks, "_BLOCK_STEPS", 2)
    files = [images.jpeg(8 + seed, seed=seed, quality=50) for seed in range(8)]
    source, copy = episodes(path.parent / "source", 9, PICTURES, envs=2), episodes(path, 20, envs=2)
    for t in range(3):
        source.extend({"obs": [files[t], files[t + 4]], "next_obs": [files[t + 1], files[t + 5]], **REST})
    with monkeypatch.context() as patch:
        patch.delattr(pixels, "encode")
        assert copy.extend(source) == range(6) and copy.extend(copy) == range(6, 12)
    assert copy.schema == source.schema and files_in(copy) == files_in(source) * 2
    assert plain(copy[:6]["next_obs"]) == plain(source[:]["next_obs"])
    assert copy[:]["truncated"].tolist() == ([False] * 4 + [True] * 2) * 2
    expanded = episodes(path.parent / "expanded", 9, {**PICTURES, "obs": "uint8[null, null, 3]"}, envs=2)
    expanded.extend(source)
    assert plain(expanded[:]) == plain(copy[:6])


def test_a_copy_with_a_value_that_does_not_fit_adds_nothing(path, monkeypatch):
    monkeypatch.setattr(step_blocks, "_BLOCK_STEPS", 2)
    source = episodes(path.parent / "source", 9, made.STEPS, codec="zstd")
    source.extend(step(range(125, 131)))
    with pytest.raises(md.SchemaError, match="action"):
        episodes(path, 9, {**made.STEPS, "action": "int8"}).extend(source)
    assert not episodes(path).row_ids.stop


@pytest.mark.parametrize("following", ["files", "originals", "decoded", "others"])
def test_offline_episodes_of_lossy_images(path, following):
    given, codec = noise(5), {"obs": "jpeg"}
    decoded = md.save(path.parent / "all", {"obs": given}, codec=codec, backend="numpy").read()["obs"]
    next_obs = {"decoded": decoded[1:], "others": given[:-1]}.get(following, given[1:])
    data = {"obs": given[:-1], "next_obs": next_obs, "reward": np.ones(4), "episode": np.zeros(4, int)}
    store = md.save(path.parent / "store", data, codec="jpeg" if following == "files" else codec, backend="numpy")
    buffer = episodes(path, 9, codec=codec)
    if following == "others":
        with pytest.raises(md.SchemaError, match="is not the next step's"):
            buffer.extend(store.episodes())
        return
    buffer.extend(store.episodes())
    assert buffer[:]["truncated"].tolist() == [False] * 3 + [True]
    assert following == "decoded" or plain(buffer[:]["next_obs"]) == plain(decoded[1:])


def test_a_snapshot_has_the_dictionary_and_none_of_the_free_space(path):
    buffer = replay(path, 200, made.PACKED)
    buffer.extend(rows(range(700, 900), "packed"))
    buffer.clear()
    buffer.extend(rows(range(390, 410), "packed"))
    copy = buffer.snapshot(path.parent / "copy")
    entries, values, dictionary = (np.load(copy.path / f"frame@{x}.npy") for x in ("entries", "values", "dictionary"))
    assert len(values) == 16 + entries[:, 1].sum() and np.count_nonzero(entries[:, 1]) == 20 and len(dictionary)
    md.verify(copy.path)
    copy.extend(rows(range(190), "packed"))
    assert numbers_in(copy[:]) == [*range(400, 410), *range(190)]


def test_a_damaged_tail_is_named(path):
    with episodes(path, 9, framed_steps("png")) as buffer:
        buffer.add(framed(step(1)))
    np.load(path / "@replay/tails/obs/frame@values.npy", mmap_mode="r+")[16:] ^= 1
    with pytest.raises(md.FormatError, match=r"tails.*frame.* is damaged"):
        episodes(path).sample(1)
