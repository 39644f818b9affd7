"""`record`: each forward pass of a model becomes one append."""

from __future__ import annotations

import contextlib
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from memmapdict.activations import batch_dim
from memmapdict.activations.capture import Conversion, Pass
from memmapdict.activations.codecs import Codecs
from memmapdict.activations.generation import Generation, warn_if_a_step
from memmapdict.activations.gradients import GRADS, Gradients
from memmapdict.activations.hooks import Hooks
from memmapdict.activations.mask import Mask, patterns_of
from memmapdict.activations.module_names import choose
from memmapdict.activations.pass_writer import PassWriter
from memmapdict.errors import SchemaError, warn
from memmapdict.schema import CodecLike, Key, dtype_name
from memmapdict.schema.keys import KeyLike
from memmapdict.system.paths import PathLike, absolute

Transform = Callable[[Any, Any], Any]


def record(
    model: nn.Module,
    path: PathLike,
    modules: str | Iterable[str] = (),
    *,
    inputs: str | Iterable[str] = (),
    dtype: Any = None,
    transform: Transform | None = None,
    masked: str | Iterable[KeyLike] | None = None,
    overwrite: bool = False,
    buffer_bytes: int = 1 << 28,
    codec: CodecLike = None,
    stop: bool = False,
    grads: bool = False,
) -> contextlib.AbstractContextManager[Recorder]:
    """Inside the `with` block, append what some modules compute in each call of `model` to a store.

    Args:
        model: The model, not compiled. Each call of it appends its batch, all or nothing. Each call of a Hugging Face
            model's `generate` appends a row for each finished sequence.
        path: The store. One that exists is continued.
        modules: The modules whose outputs to store, each under its name. In a name, `*` stands for one level.
        inputs: The modules whose arguments to store, under `("inputs", name)`.
        dtype: The type to store floats in.
        transform: `transform(key, value)` returns what to store in place of a value, and must not change it.
        masked: The leaves that the mask of `Recorder.attach` is for, where their shapes do not tell.
        overwrite: Replace the store instead of continuing it.
        buffer_bytes: How much may wait for the disk before a pass blocks.
        codec: Compress rows: `"zstd"` for the leaves that it suits, or a dict of codecs by key or pattern. A store
            that is continued keeps its own.
        stop: End each pass once every chosen module has run. The call of the model then returns `None`.
        grads: Store the gradient of each output too, under `("grads", name)`. Each call of the model then needs a
            backward pass inside the block.

    Returns:
        A context manager that gives a `Recorder`. It can be entered once.

    Raises:
        ValueError: No module is chosen, a name matches none, the model is compiled, or `stop` comes with `grads`.
        RuntimeError: On entry, another recorder has the store. In a pass, a module ran twice or not at all.
            With `grads`, no gradient reached a module.
        SchemaError: In a pass, the values do not fit the store. That pass is dropped. Or `codec` is wrong, or is not
            that of the store that is continued.
        ImportError: A codec's extra is not installed.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())
        >>> with md.record(model, "acts", modules=["0"]):
        ...     output = model(torch.ones(3, 4))
        >>> md.open("acts")["0"].shape
        torch.Size([3, 8])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function of a key and a value, not {type(transform).__name__}")
    if operator.index(buffer_bytes) < 0:
        raise ValueError(f"buffer_bytes cannot be negative, and is {buffer_bytes}")
    floats = None if dtype is None else getattr(torch, dtype_name(dtype), None)
    if dtype is not None and not (floats and floats.is_floating_point and floats.is_signed):
        raise ValueError(f"dtype must be a signed floating-point type, not {dtype}. For any other, use transform=.")
    chosen = _chosen(model, modules, inputs)
    if grads:
        _check_grads(chosen, stop)
    conversion = Conversion(transform, floats)
    hooks = Hooks(model, chosen, conversion, stop, Gradients(conversion) if grads else None)
    where, patterns, codecs = absolute(path), patterns_of(masked), Codecs(codec)

    def start() -> Recorder:
        return Recorder(PassWriter(where, overwrite, buffer_bytes, codecs), patterns, hooks.gradients)

    return _MustEnter(_recording(start, hooks), where)


def _chosen(model: nn.Module, modules: str | Iterable[str], inputs: str | Iterable[str]) -> dict[Key, nn.Module]:
    chosen: dict[Key, nn.Module] = {(name,): module for name, module in choose(model, modules).items()}
    chosen |= {("inputs", name): module for name, module in choose(model, inputs).items()}
    if not chosen:
        raise ValueError('choose what to record: modules=["blocks.*"] for outputs, or inputs=[...]')
    return chosen


def _check_grads(chosen: Mapping[Key, nn.Module], stop: bool) -> None:
    if stop:
        raise ValueError("grads=True needs a loss, and stop=True ends each pass before there is one. Leave stop out.")
    if all(len(key) > 1 for key in chosen):
        raise ValueError("grads=True records the gradients of outputs, and there are none. Choose some with modules=.")
    if (GRADS,) in chosen:
        raise ValueError(
            f"the gradients go under {GRADS!r}, which is a module's name. Wrap the model in another module."
        )


class _MustEnter(contextlib.AbstractContextManager["Recorder"]):
    """Without `with`, a model would run to its end with nothing recorded and nothing said."""

    def __init__(self, block: contextlib.AbstractContextManager[Recorder], path: str) -> None:
        self._block, self._path, self._entered = block, path, False

    def __enter__(self) -> Recorder:
        if self._entered:
            raise RuntimeError("a recording runs once. Call md.record again to continue its store.")
        self._entered = True
        return self._block.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._block.__exit__(*error)

    def __del__(self) -> None:
        if not self._entered:
            message = f"nothing was recorded in {self._path}. Run the model inside `with md.record(...):`."
            warn(message)


@contextlib.contextmanager
def _recording(start: Callable[[], Recorder], hooks: Hooks) -> Iterator[Recorder]:
    hooks.check_alone()
    _keep_heap_warm()
    recorder = start()
    try:
        with (
            hooks.installed(recorder._begin_call, recorder._finish_call),
            Generation(hooks, recorder._begin, recorder._put).installed(),
        ):
            yield recorder
    except BaseException as error:
        try:
            recorder._close(failed=True)
        except Exception as other:
            if other is not error:
                error.add_note(f"The recording failed too: {other}")
        raise
    recorder._close(failed=False)
    if recorder._thread.attached is not None:
        raise RuntimeError("attach() was called with no pass after it. It comes before the pass that it belongs to.")


class _Thread(threading.local):
    attached: Pass | None = None


class Recorder:
    """What `with md.record(...)` gives. Its `len` counts the rows so far, those of earlier runs too.

    Example:
        >>> model = torch.nn.Linear(4, 8)
        >>> with md.record(model, "acts", modules=[""]) as recorder:
        ...     output = model(torch.ones(3, 4))
        ...     len(recorder)
        3
    """

    def __init__(self, writer: PassWriter, masked: list[Key] | None, gradients: Gradients | None) -> None:
        self._writer, self._masked, self._gradients = writer, masked, gradients
        #: Whether the caller has taken the rows of earlier runs for a place in the data, and may need a warning.
        self._resumed = False
        self._warned_of_steps = False
        self._thread = _Thread()
        self._lock = threading.Lock()
        self._closed = False

    def __len__(self) -> int:
        """The rows recorded so far, by earlier runs too: where to resume in the data."""
        self._resumed |= self._writer.untouched and len(self._writer) > 0
        return len(self._writer) + (self._gradients.count() if self._gradients else 0)

    def __bool__(self) -> bool:
        return True

    def attach(self, extras: Mapping[Any, Any] | None = None, *, mask: Any = None) -> None:
        """Give the next pass more leaves, such as token ids and labels, or a mask.

        Args:
            extras: A nested dict of tensors, arrays, or lists of numbers or text, with a value for each row.
            mask: `[batch, position]`. The leaves that start with those dims keep only the positions that are true.

        Raises:
            SchemaError: An extra has no value for each row, or the mask is not one.
            RuntimeError: This was called twice with no pass between.
            ValueError: The recording has ended.

        Example:
            >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8))
            >>> with md.record(model, "acts", modules=["0"]) as recorder:
            ...     recorder.attach({"label": [7, 9]})
            ...     output = model(torch.ones(2, 4))
            >>> md.open("acts")["label"].tolist()
            [7, 9]
        """
        if self._closed:
            raise ValueError("the recording has ended")
        if self._thread.attached is not None:
            raise RuntimeError("attach() was called twice with no pass between. Give all the extras in one call.")
        self._settle()
        writer = self._writer
        rows = Pass(None if mask is None else Mask(mask, self._masked, writer.masked, writer.fields))
        rows.add_extras({} if extras is None else extras)
        self._thread.attached = rows

    def flush(self) -> None:
        """Wait until every pass so far is in the store, and safe from power loss.

        Raises:
            OSError: A write has failed, as on a full disk. The recording has then stopped.

        Example:
            >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8))
            >>> with md.record(model, "acts", modules=["0"]) as recorder:
            ...     output = model(torch.ones(2, 4))
            ...     recorder.flush()
            ...     len(md.open("acts"))
            2
        """
        self._settle()
        with self._lock:
            if not self._closed:
                self._writer.flush()

    def _close(self, failed: bool) -> None:
        try:
            if self._gradients:
                self._gradients.close(self._put, failed)
        finally:
            with self._lock:
                self._closed = True
                self._writer.close()

    def _begin(self) -> Pass:
        rows, self._thread.attached = self._thread.attached or Pass(), None
        self._settle()
        self._writer.check()
        return rows

    def _begin_call(self, kwargs: Mapping[str, Any]) -> Pass:
        rows = self._begin()
        if "use_cache" in kwargs and not self._warned_of_steps:
            self._warned_of_steps = warn_if_a_step()
        if self._gradients:
            self._gradients.begin_forward(rows)
        return rows

    def _finish_call(self, rows: Pass) -> None:
        if self._masked and not rows.mask:
            raise SchemaError(
                "`masked` names leaves, and this pass has no mask. Call attach(mask=...) before each pass."
            )
        if self._resumed:
            self._resumed = False
            batch_dim.warn_unless_counted(rows)
        if self._gradients:
            self._gradients.wait()
        else:
            self._put(rows)

    def _settle(self) -> None:
        if self._gradients:
            self._gradients.settle(self._put)

    def _put(self, rows: Pass) -> None:
        if rows.mask and not rows.unpadded:
            rows.mask.check_used()
        with self._lock:
            self._writer.put(rows)


def _keep_heap_warm() -> None:
    """Free one large block, untouched: glibc then keeps up to twice that much freed memory for reuse.

    Otherwise, with the hooks' allocations among the model's, it tends to return the top of its heap after every layer,
    and faulting those pages in again costs a CPU model several times what the recording does.
    """
    np.empty(31 << 20, np.uint8)
