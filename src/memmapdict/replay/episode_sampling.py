"""The reading half of `EpisodeBuffer`: transitions, windows, and moves along an episode."""

from __future__ import annotations

import operator
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from memmapdict.batch.arguments import check_float, check_int
from memmapdict.batch.backends import get_backend
from memmapdict.lazy import lazy
from memmapdict.replay.arguments import integers
from memmapdict.replay.base import Buffer, ring_of
from memmapdict.replay.readers import Reader
from memmapdict.replay.step_links import StepLinks
from memmapdict.replay.transitions import Options, Transitions
from memmapdict.replay.window_readers import AcrossEpisodes, AtOffsets

_MOST_READERS = 32
_MOST_FRAMES = 1 << 16


class EpisodeSampling(Buffer):
    """Draws from a ring of steps. It keeps a reader for each set of options."""

    def __init__(self, *arguments: Any) -> None:
        self._readers: dict[tuple[Any, ...], Reader] = {}
        self._latest: tuple[Reader | None, tuple[Any, ...]] = (None, ())
        super().__init__(*arguments)

    def sample(
        self,
        batch_size: int,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: int = 1,
        *,
        out: Any = None,
        device: Any = None,
        pad: Any = None,
        offsets: Any = None,
        edge: Any = None,
    ) -> Any:
        """Draw transitions with replacement.

        A transition spans the k <= `n_step` steps that its episode has left. `reward` is their discounted sum;
        `next_obs`, `terminated` and `truncated` are the last one's; `discount` is `gamma**k`, or 0 after termination.

        Args:
            batch_size: How many transitions.
            n_step: The most steps that a transition spans.
            gamma: The discount for each step.
            frame_stack: Above 1, observations get a dim of so many frames, oldest first, with zeros before the episode.
            out: A batch to fill, such as an earlier one.
            device: Where to move the batch. Not with `out`.
            pad: The value to pad variable leaves with, as in `MemmapDict.read`.
            offsets: Gives keys a time dim, with the transitions at these offsets from the drawn step: an int `n` for
                `range(n)`, a list or range, or a dict of those by key or group. Other keys come at the drawn step.
            edge: What lies beyond an episode's ends. With None, only steps whose offsets all fit are drawn. `"repeat"`
                gives its first or last step, and a number is filled in. Either also replaces a frame stack's zeros.

        Returns:
            The keys that were added, `discount`, the drawn step's `row_id`, and `priority_weight` if the buffer is
            prioritized. With `offsets` and an `edge`, also `("is_pad", *key)` for each key or group that `offsets`
            names, or one `is_pad` if it is no dict.

        Raises:
            ValueError: No step can be drawn.
            KeyError: `offsets` names a key that a transition does not have.
            SchemaError: The frames of an observation that varies in size were to be stacked.

        Example:
            >>> eb = md.EpisodeBuffer("episodes", 100)
            >>> flags = {"terminated": False, "truncated": False}
            >>> ids = eb.extend({"obs": [1, 2, 3], "next_obs": [2, 3, 4], "reward": 1.0, **flags})
            >>> eb.sample(8, n_step=2, frame_stack=4)["obs"].shape
            torch.Size([8, 4])
            >>> eb.sample(1, offsets={"obs": [-1, 0, 1]})["obs"]
            tensor([[1, 2, 3]])
        """
        reader = self._reader(None, n_step, gamma, frame_stack, edge, False, offsets)
        return self._sample(reader, batch_size, out, pad, device)

    def sample_windows(
        self,
        batch_size: int,
        length: int,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: int = 1,
        *,
        out: Any = None,
        device: Any = None,
        pad: Any = None,
        edge: Any = None,
        across: bool = False,
    ) -> Any:
        """Draw runs of consecutive transitions, each inside one episode or one env.

        A window has the priority and the weight of its first step.

        Args:
            batch_size: How many windows.
            length: How many transitions a window has.
            n_step: The most steps that a transition spans.
            gamma: The discount for each step.
            frame_stack: Above 1, observations get a dim of so many frames, oldest first, with zeros before the episode.
            out: A batch to fill, such as an earlier one.
            device: Where to move the batch. Not with `out`.
            pad: The value to pad variable leaves with, as in `MemmapDict.read`.
            edge: In place of a frame stack's zeros: `"repeat"` for the episode's first frame, or a number.
            across: Whether a window runs on into its env's next episodes. Returns and frame stacks never do.

        Returns:
            What `sample` gives, with the batch dims `[batch_size, length]`. With `across`, also `is_first`, which is
            true at the first step of an episode.

        Raises:
            ValueError: No episode, or with `across` no env, has that many steps to draw.
            SchemaError: With `across`, the steps have an `is_first` of their own.

        Example:
            >>> eb = md.EpisodeBuffer("episodes", 100)
            >>> flags = {"terminated": False, "truncated": False}
            >>> ids = eb.extend({"obs": [1, 2, 3], "next_obs": [2, 3, 4], "reward": 1.0, **flags})
            >>> eb.sample_windows(1, length=3)["obs"]
            tensor([[1, 2, 3]])
        """
        reader = self._reader(check_int("length", length), n_step, gamma, frame_stack, edge, across)
        return self._sample(reader, batch_size, out, pad, device)

    def batches(
        self,
        batch_size: int,
        *,
        length: int | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: int = 1,
        prefetch: int = 2,
        device: Any = None,
        pad: Any = None,
        offsets: Any = None,
        edge: Any = None,
        across: bool = False,
    ) -> Generator[Any, None, None]:
        """Call `sample`, or with a `length` `sample_windows`, for ever.

        Args:
            batch_size: How many transitions or windows a batch has.
            length: How many transitions a window has.
            n_step: The most steps that a transition spans.
            gamma: The discount for each step.
            frame_stack: Above 1, observations get a dim of so many frames, oldest first, with zeros before the episode.
            prefetch: How many batches a thread keeps ready. They do not see later rows or priorities.
            device: Where to move each batch.
            pad: The value to pad variable leaves with.
            offsets: As in `sample`. Not with `length`.
            edge: As in `sample`.
            across: As in `sample_windows`. It needs a `length`.

        Returns:
            An endless iterator of batches.

        Raises:
            ValueError: `offsets` was given with a `length`, or `across` without one.

        Example:
            >>> eb = md.EpisodeBuffer("episodes", 100)
            >>> flags = {"terminated": False, "truncated": False}
            >>> ids = eb.extend({"obs": [1, 2, 3], "next_obs": [2, 3, 4], "reward": 1.0, **flags})
            >>> next(eb.batches(8, length=2))["obs"].shape
            torch.Size([8, 2])
        """
        check_int("batch_size", batch_size)
        options = self._options(length, n_step, gamma, frame_stack, edge, across, offsets)
        if self._ring.look_for_fields():
            self._reader(*options)  # to raise now if `offsets` or `edge` does not fit them
        return self._batches(
            lambda: self._sample(self._reader(*options), batch_size, None, pad, None), prefetch, device
        )

    def steps_left(self, row_ids: Any) -> Any:
        """Count the later steps in each step's episode. In an open episode, those are the ones added so far.

        Args:
            row_ids: One id, or ids in any shape.

        Returns:
            An int64 tensor, or with the NumPy backend an array, in that shape. It is 0 for an episode's last step.

        Raises:
            IndexError: A step was evicted, or the buffer has never had a step with such an id.

        Example:
            >>> eb = md.EpisodeBuffer("episodes", 100)
            >>> flags = {"terminated": False, "truncated": False}
            >>> ids = eb.extend({"obs": [1, 2, 3], "next_obs": [2, 3, 4], "reward": 1.0, **flags})
            >>> eb.steps_left(ids)
            tensor([2, 1, 0])
        """
        return self._shift(row_ids, self._capacity, 1)

    def shift(self, row_ids: Any, k: Any) -> Any:
        """Find the step that is `k` steps after each of these, or the nearest live one in its episode.

        Args:
            row_ids: One id, or ids in any shape.
            k: How many steps on, or back if it is negative. An array is broadcast with the ids.

        Returns:
            The ids, as an int64 tensor or with the NumPy backend an array.

        Raises:
            IndexError: A step was evicted, or the buffer has never had a step with such an id.
            ValueError: The shapes do not broadcast.

        Example:
            >>> eb = md.EpisodeBuffer("episodes", 100)
            >>> flags = {"terminated": False, "truncated": False}
            >>> ids = eb.extend({"obs": [1, 2, 3], "next_obs": [2, 3, 4], "reward": 1.0, **flags})
            >>> eb.shift(1, [-1, 0, 1, 50])
            tensor([0, 1, 2, 2])
        """
        return self._shift(row_ids, k, 0)

    def _shift(self, row_ids: Any, k: Any, part: int) -> Any:
        """The ids (0) or the offsets (1) that are reached."""
        ids, steps = integers("row_ids", row_ids), integers("k", k)
        if steps.shape not in ((), ids.shape):
            try:
                ids, steps = np.broadcast_arrays(ids, steps)
            except ValueError:
                shapes = f"row_ids of shape {list(ids.shape)} and k of shape {list(steps.shape)}"
                raise ValueError(f"{shapes} do not broadcast") from None
        ring_of(self)
        return get_backend(self._backend).column(self._links.shift(ids, steps)[part], ids.shape)

    @lazy
    def _links(self) -> StepLinks:
        return StepLinks(self._ring)

    def _plain_reader(self) -> Reader:
        return self._reader(None, 1, 1.0, 1)

    def _let_go(self) -> None:
        self._readers, self._latest = {}, (None, ())
        self.__dict__.pop("_links", None)

    def _reader(
        self,
        length: Any,
        n_step: Any,
        gamma: Any,
        frame_stack: Any,
        edge: Any = None,
        across: Any = False,
        offsets: Any = None,
    ) -> Reader:
        given, (reader, last) = (length, n_step, gamma, frame_stack, edge, across, offsets), self._latest
        if reader and all(map(operator.is_, given, last)):
            return reader
        options = self._options(*given)
        name = (*options[:4], repr(edge), across, _frozen(offsets))
        reader = self._readers.get(name)
        if reader is None:
            if len(self._readers) >= _MOST_READERS:
                self._readers = {}
            self._need_fields()
            kind = AcrossEpisodes if across else Transitions if offsets is None else AtOffsets
            reader = self._readers[name] = kind(self._links, self._sampler.weighted, self._backend, options)
        if offsets is None:  # otherwise the same object may hold other offsets next time
            self._latest = reader, options
        return reader

    def _options(
        self, length: Any, n_step: Any, gamma: Any, frame_stack: Any, edge: Any, across: Any, offsets: Any
    ) -> Options:
        if not isinstance(across, bool | np.bool_):
            raise TypeError(f"across must be True or False, not {across!r:.40}")
        if length is None:
            if across:
                raise ValueError("across=True is for windows, so it needs a `length`")
        elif offsets is not None:
            raise ValueError("give `length` or `offsets`, not both: each adds a time dim")
        elif (length := check_int("length", length)) > self._capacity:
            raise ValueError(
                f"no {'env' if across else 'episode'} can have {length:,} steps in a buffer of capacity "
                f"{self._capacity:,}. Ask for a shorter `length`."
            )
        frames = check_int("frame_stack", frame_stack, 1, _MOST_FRAMES)
        n_step, gamma = check_int("n_step", n_step, 1, _MOST_FRAMES), check_float("gamma", gamma, 1)
        return Options(length, n_step, gamma, frames, edge, across, offsets)


def _frozen(offsets: Any) -> Any:
    """A value to look these offsets up by, whether they are valid or not."""
    if isinstance(offsets, Mapping):
        return tuple((key, _frozen(own)) for key, own in offsets.items())
    return repr(offsets.tolist() if hasattr(offsets, "tolist") else offsets)
