"""The reading half of `EpisodeBuffer`: transitions and windows."""

from __future__ import annotations

import operator
from collections.abc import Generator
from typing import Any

from memmapdict.batch.arguments import check_float, check_int
from memmapdict.replay.base import Buffer
from memmapdict.replay.readers import Reader
from memmapdict.replay.transitions import Options, Transitions

_MOST_READERS = 32
_MOST_FRAMES = 1 << 16


class EpisodeSampling(Buffer):
    """Draws from a ring of steps. It keeps a reader for each set of options."""

    def __init__(self, *arguments: Any) -> None:
        self._readers: dict[tuple[Any, ...], Transitions] = {}
        self._latest: tuple[Transitions | None, tuple[Any, ...]] = (None, ())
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

        Returns:
            The keys that were added, `discount`, `row_id`, and `priority_weight` if the buffer is prioritized.

        Raises:
            ValueError: No step can be drawn.
            SchemaError: The frames of an observation that varies in size were to be stacked.

        Example:
            >>> eb = md.EpisodeBuffer("episodes", 100)
            >>> flags = {"terminated": False, "truncated": False}
            >>> ids = eb.extend({"obs": [1, 2, 3], "next_obs": [2, 3, 4], "reward": 1.0, **flags})
            >>> eb.sample(8, n_step=2, frame_stack=4)["obs"].shape
            torch.Size([8, 4])
        """
        return self._sample(self._reader(None, n_step, gamma, frame_stack), batch_size, out, pad, device)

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
    ) -> Any:
        """Draw runs of consecutive transitions, each inside one episode.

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

        Returns:
            What `sample` gives, with the batch dims `[batch_size, length]`.

        Raises:
            ValueError: No episode has that many steps to draw.

        Example:
            >>> eb = md.EpisodeBuffer("episodes", 100)
            >>> flags = {"terminated": False, "truncated": False}
            >>> ids = eb.extend({"obs": [1, 2, 3], "next_obs": [2, 3, 4], "reward": 1.0, **flags})
            >>> eb.sample_windows(1, length=3)["obs"]
            tensor([[1, 2, 3]])
        """
        return self._sample(
            self._reader(check_int("length", length), n_step, gamma, frame_stack), batch_size, out, pad, device
        )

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

        Returns:
            An endless iterator of batches.

        Example:
            >>> eb = md.EpisodeBuffer("episodes", 100)
            >>> flags = {"terminated": False, "truncated": False}
            >>> ids = eb.extend({"obs": [1, 2, 3], "next_obs": [2, 3, 4], "reward": 1.0, **flags})
            >>> next(eb.batches(8, length=2))["obs"].shape
            torch.Size([8, 2])
        """
        check_int("batch_size", batch_size)
        options = self._options(length, n_step, gamma, frame_stack)
        return self._batches(
            lambda: self._sample(self._reader(*options), batch_size, None, pad, None), prefetch, device
        )

    def _plain_reader(self) -> Reader:
        return self._reader(None, 1, 1.0, 1)

    def _let_go(self) -> None:
        self._readers, self._latest = {}, (None, ())

    def _reader(self, *given: Any) -> Transitions:
        reader, last = self._latest
        if reader and all(map(operator.is_, given, last)):
            return reader
        options = self._options(*given)
        reader = self._readers.get(options)
        if reader is None:
            if len(self._readers) >= _MOST_READERS:
                self._readers = {}
            reader = Transitions(self._need_fields(), self._sampler.weighted, self._backend, options)
            self._readers[options] = reader
        self._latest = reader, options
        return reader

    def _options(self, length: Any, n_step: Any, gamma: Any, frame_stack: Any) -> Options:
        if length is not None and (length := check_int("length", length)) > self._capacity:
            raise ValueError(
                f"no episode can have {length:,} steps in a buffer of capacity {self._capacity:,}. Ask for a shorter "
                "`length`."
            )
        frames = check_int("frame_stack", frame_stack, 1, _MOST_FRAMES)
        return Options(length, check_int("n_step", n_step, 1, _MOST_FRAMES), check_float("gamma", gamma, 1), frames)
