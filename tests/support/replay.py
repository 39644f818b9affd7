"""Rows and steps whose every part follows from one number, and a plain model of episodes."""

import os

import numpy as np

import memmapdict as md

DENSE = {"n": "int64", "obs": {"wide": "int32[300]", "odd": "bool"}}
VARIED = {
    **DENSE,
    "boxes": {"dtype": "float32", "shape": [None, 2], "max_shape": [3, 2]},
    "text": {"dtype": "str", "max_shape": [24]},
}
#: With leaves that lie in heaps: compressed ones, and variable ones with no `max_shape`.
PACKED = {
    **DENSE,
    "boxes": "float32[null, 2]",
    "text": {"dtype": "str", "codec": "zstd"},
    "frame": {"dtype": "uint8", "shape": [24, 24], "codec": "zstd"},
}
#: By the `varied` of `row` and `rows`.
SCHEMAS = {False: DENSE, True: VARIED, "packed": PACKED}
STEPS = {
    "obs": {"wide": "int64[64]", "n": "int64"},
    "action": "int64",
    "reward": "float64",
    "terminated": "bool",
    "truncated": "bool",
}
_BACKGROUND, _NOISE = np.random.default_rng(0).integers(0, 256, (2, 576), np.uint8)


def framed_steps(codec):
    """The schema of steps that have been through `framed`."""
    return {**STEPS, "obs": {**STEPS["obs"], "frame": {"dtype": "uint8", "shape": [24, 24], "codec": codec}}}


def frames(n):
    """They share a background, so a dictionary pays. How much of it is hidden drifts with `n`. Frame 0 is zeros."""
    n = np.asarray(n, np.int64)[..., None]
    hidden = np.arange(576) < 8 + abs(n % 800 - 400)
    noise = (_NOISE.astype(np.int64) * (2 * n + 1) + n * np.arange(576)) % 251
    return (np.where(hidden, noise, _BACKGROUND) * (n != 0)).astype(np.uint8).reshape(*n.shape[:-1], 24, 24)


def framed(steps):
    """Steps with a frame in each observation."""
    return steps | {name: {**steps[name], "frame": frames(steps[name]["n"])} for name in ("obs", "next_obs")}


def replay(path, *arguments, **options):
    return md.ReplayBuffer(path, *arguments, backend="numpy", **options)


def episodes(path, *arguments, **options):
    return md.EpisodeBuffer(path, *arguments, backend="numpy", **options)


def read_only(monkeypatch, path, attach=replay):
    """A handle that takes the directory for one that it may not write, as root never would."""
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *arguments: False)
        return attach(path)


def row(n, varied=False):
    dense = {"n": n, "obs": {"wide": np.full(300, n + 1, np.int32), "odd": n % 2 == 1}}
    dense |= {"frame": frames(n)} if varied == "packed" else {}
    return {**dense, "boxes": np.full((n % 4, 2), n % 999 + 1, np.float32), "text": f"é{n}"} if varied else dense


def rows(numbers, varied=False):
    n = np.array(numbers, np.int64)
    dense = {"n": n, "obs": {"wide": np.repeat(n[:, None] + 1, 300, 1).astype(np.int32), "odd": n % 2 == 1}}
    if not varied:
        return dense
    dense |= {"frame": frames(n)} if varied == "packed" else {}
    return {**dense, **{key: [row(number, True)[key] for number in numbers] for key in ("boxes", "text")}}


def numbers_in(batch):
    """The numbers of a batch's rows, each of which must be whole."""
    numbers = batch["n"].tolist()
    wanted = rows(numbers, "text" in batch)
    assert np.array_equal(batch["obs"]["wide"], wanted["obs"]["wide"]), "a row is torn"
    assert np.array_equal(batch["obs"]["odd"], wanted["obs"]["odd"]), "a row is torn"
    assert "frame" not in batch or np.array_equal(batch["frame"], frames(numbers)), "a row is torn"
    if "text" in batch:
        assert batch["text"] == wanted["text"]
        assert [boxes.tolist() for boxes in batch["boxes"]] == [boxes.tolist() for boxes in wanted["boxes"]]
    return numbers


def observation(n):
    n = np.asarray(n, np.int64)
    return {"wide": np.repeat(n[..., None], 64, -1), "n": n}


def step(n, following=None, terminated=False, truncated=False):
    """One step, or with arrays a batch of them, from observation `n` to the next number."""
    n = np.asarray(n, np.int64)
    return {
        "obs": observation(n),
        "action": -n,
        "reward": n % 7 + 1.0,
        "next_obs": observation(n + 1 if following is None else following),
        "terminated": np.broadcast_to(terminated, n.shape),
        "truncated": np.broadcast_to(truncated, n.shape),
    }


def counted(n):
    """Steps of episodes that start at 1, 11, 21... and terminate after 5 steps, in the observations 6, 16, 26..."""
    return step(n, terminated=np.asarray(n) % 10 == 5)


def counting(start):
    while True:
        yield from range(start + 1, start + 6)
        start += 10


def check_observations(obs):
    assert (obs["wide"] == obs["n"][..., None]).all(), "an observation is torn"
    assert "frame" not in obs or np.array_equal(obs["frame"], frames(obs["n"])), "an observation is torn"


def check_counted(batch, frames=1):
    """Transitions of `counted` steps, sampled with gamma 0.5, must be whole and lie within one episode."""
    for name in ("obs", "next_obs"):
        check_observations(batch[name])
    n = -batch["action"]
    seen, following = batch["obs"]["n"].reshape(*n.shape, frames), batch["next_obs"]["n"].reshape(*n.shape, frames)
    taken = following[..., -1] - n
    assert ((taken >= 1) & (n % 10 + taken <= 6)).all()
    for stack, last in ((seen, n), (following, n + taken)):
        wanted = last[..., None] + np.arange(1 - frames, 1)
        assert np.array_equal(stack, wanted * (wanted > n[..., None] // 10 * 10))
    assert np.array_equal(batch["terminated"], (n + taken) % 10 == 6)
    assert np.array_equal(batch["reward"], sum(((n + k) % 7 + 1) * 0.5**k * (k < taken) for k in range(5)))
    if "discount" in batch:
        assert np.array_equal(batch["discount"], 0.5**taken * ~batch["terminated"])
    assert n.ndim == 1 or (np.diff(n) == 1).all()


class Episodes:
    """Every step that was ever added, as a plain list. A step's `episode` is the list of its episode's ids."""

    def __init__(self, capacity):
        self.capacity, self.steps, self.cleared, self.latest, self.ours = capacity, [], 0, {}, set()

    @property
    def live(self):
        return range(max(len(self.steps) - self.capacity, self.cleared), len(self.steps))

    def add(self, env, n, following, terminated, truncated):
        last, episode = self.latest.get(env), []
        if last and not last["terminated"] and not last["truncated"]:
            if env in self.ours and last["following"] == n:
                episode = last["episode"]
            else:
                last["truncated"] = True
        episode.append(len(self.steps))
        self.latest[env] = {
            "n": n,
            "action": -n,
            "reward": n % 7 + 1,
            "following": following,
            "terminated": terminated,
            "truncated": truncated,
            "episode": episode,
        }
        self.steps.append(self.latest[env])
        self.ours.add(env)

    def window(self, start, length, frames):
        """The ids of the window from this step on, or None if it cannot be drawn."""
        episode = self.steps[start]["episode"]
        at = episode.index(start)
        whole = episode[max(at - frames + 1, 0)] in self.live and at + length <= len(episode)
        return episode[at : at + length] if whole else None

    def transition(self, start, n_step, gamma, frames):
        episode = self.steps[start]["episode"]
        at, steps = episode.index(start), [self.steps[number] for number in episode]
        seen = [0] * (frames - 1) + [each["n"] for each in steps] + [steps[-1]["following"]]
        span = steps[at : at + n_step]
        return {
            "obs": seen[at : at + frames],
            "next_obs": seen[at + len(span) : at + len(span) + frames],
            "action": span[0]["action"],
            "reward": sum(each["reward"] * gamma**k for k, each in enumerate(span)),
            "terminated": span[-1]["terminated"],
            "truncated": span[-1]["truncated"],
            "discount": 0 if span[-1]["terminated"] else gamma ** len(span),
        }


def transition_at(batch, index):
    """One transition of a batch, in the model's form."""
    found = {key: batch[key][index].item() for key in ("action", "reward", "terminated", "truncated")}
    for name in ("obs", "next_obs"):
        check_observations({key: leaf[index] for key, leaf in batch[name].items()})
        found[name] = batch[name]["n"][index].ravel().tolist()
    return {**found, "discount": batch["discount"][index].item()} if "discount" in batch else found


def check_tree(buffer):
    """Exactly the live rows have priorities, and the root is their sum."""
    ring = buffer._ring
    tree = ring.priorities
    assert np.flatnonzero(tree.leaves).tolist() == sorted(number % buffer.capacity for number in buffer.row_ids)
    assert np.isclose(tree.nodes.reshape(2, -1)[0, -8], tree.leaves.sum(), rtol=1e-14)
