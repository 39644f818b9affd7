"""`record`: hooks that turn each forward pass of a model into one append."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from memmapdict.activations import batch_dim
from memmapdict.activations.capture import Pass, tensors_in
from memmapdict.activations.codecs import Codecs
from memmapdict.activations.mask import Mask, patterns_of
from memmapdict.activations.module_names import choose
from memmapdict.activations.pass_writer import PassWriter
from memmapdict.batch.torch_compat import require
from memmapdict.errors import SchemaError, warn
from memmapdict.schema import CodecLike, Key, dtype_name
from memmapdict.schema.keys import KeyLike, show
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
) -> contextlib.AbstractContextManager[Recorder]:
    """Inside the `with` block, append what some modules compute in each call of `model` to a store.

    Args:
        model: The model, not compiled. Each call of it appends its batch, all or nothing.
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

    Returns:
        A context manager that gives a `Recorder`. It can be entered once.

    Raises:
        ValueError: No module is chosen, a name matches none, or the model is compiled.
        RuntimeError: On entry, another recorder has the store. In a pass, a module ran twice or not at all.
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
    _refuse_compiled(model)
    chosen: dict[Key, nn.Module] = {(name,): module for name, module in choose(model, modules).items()}
    chosen |= {("inputs", name): module for name, module in choose(model, inputs).items()}
    if not chosen:
        raise ValueError('choose what to record: modules=["blocks.*"] for outputs, or inputs=[...]')
    where, patterns, codecs = absolute(path), patterns_of(masked), Codecs(codec)

    def start() -> Recorder:
        return Recorder(PassWriter(where, overwrite, buffer_bytes, codecs), list(chosen), floats, transform, patterns)

    return _MustEnter(_recording(start, model, chosen), where)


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
def _recording(start: Callable[[], Recorder], model: nn.Module, chosen: Mapping[Key, nn.Module]) -> Iterator[Recorder]:
    _keep_heap_warm()
    recorder = start()
    try:
        with contextlib.ExitStack() as hooks:
            recorder._hook(hooks, model, chosen)
            yield recorder
    except BaseException as error:
        try:
            recorder._close()
        except Exception as other:
            if other is not error:
                error.add_note(f"The recording failed too: {other}")
        raise
    recorder._close()
    if recorder._thread.attached is not None:
        raise RuntimeError("attach() was called with no pass after it. It comes before the pass that it belongs to.")


class _Thread(threading.local):
    attached: Pass | None = None
    current: Pass | None = None


class Recorder:
    """What `with md.record(...)` gives. Its `len` counts the rows so far, those of earlier runs too.

    Example:
        >>> model = torch.nn.Linear(4, 8)
        >>> with md.record(model, "acts", modules=[""]) as recorder:
        ...     output = model(torch.ones(3, 4))
        ...     len(recorder)
        3
    """

    def __init__(
        self,
        writer: PassWriter,
        keys: list[Key],
        dtype: torch.dtype | None,
        transform: Transform | None,
        masked: list[Key] | None,
    ) -> None:
        self._writer, self._keys, self._dtype, self._transform = writer, keys, dtype, transform
        self._masked = masked
        #: Whether the caller has taken the rows of earlier runs for a place in the data, and may need a warning.
        self._resumed = False
        self._sequence_first: set[Key] = set()
        self._warned = False
        self._thread = _Thread()
        self._lock = threading.Lock()
        self._closed = False

    def __len__(self) -> int:
        """The rows recorded so far, by earlier runs too: where to resume in the data."""
        self._resumed |= self._writer.untouched and len(self._writer) > 0
        return len(self._writer)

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
        with self._lock:
            if not self._closed:
                self._writer.flush()

    def _close(self) -> None:
        with self._lock:
            self._closed = True
            self._writer.close()

    def _hook(self, hooks: contextlib.ExitStack, model: nn.Module, chosen: Mapping[Key, nn.Module]) -> None:
        tracker = ModuleTracker()
        self._sequence_first = {key for key, module in chosen.items() if batch_dim.is_sequence_first(module)}

        def hook(module: nn.Module, register: Callable[..., Any], work: Callable[..., None], **options: bool) -> None:
            def run(called: nn.Module, *arguments: Any) -> None:
                # A copy of the model has these hooks too, and checkpointing runs modules again in the backward pass.
                if called is module and not tracker.is_bw:
                    work(*arguments)

            hooks.enter_context(register(run, **options))

        for key, module in chosen.items():
            if len(key) == 1:
                hook(module, module.register_forward_hook, functools.partial(self._on_output, key))
            else:
                work = functools.partial(self._on_input, key, _argument_names(module))
                hook(module, module.register_forward_pre_hook, work, with_kwargs=True)
        hook(model, model.register_forward_pre_hook, self._begin, prepend=True)
        hook(model, model.register_forward_hook, self._commit, with_kwargs=True)
        hook(model, model.register_forward_hook, self._end, always_call=True)

    def _begin(self, args: Any) -> None:
        thread = self._thread
        thread.current, thread.attached = thread.attached or Pass(), None
        self._writer.check()

    def _on_output(self, key: Key, args: Any, output: Any) -> None:
        self._take(key, output)

    def _on_input(self, key: Key, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {names[at] if at < len(names) else str(at): item for at, item in enumerate(args)} | kwargs
        given = {name: item for name, item in given.items() if tensors_in((), item)}
        self._take(key, next(iter(given.values())) if len(given) == 1 else given)

    def _take(self, key: Key, value: Any) -> None:
        rows = self._thread.current
        if rows is None:
            raise RuntimeError(
                f"the module {key[-1]!r} ran outside a call of the model. Call model(...) itself, and not "
                "model.forward or one of its parts; or give that part to md.record as the model."
            )
        if key in rows.ran:
            raise RuntimeError(
                f"the module {key[-1]!r} ran twice in one pass, and a row has one value for it. Record a module that "
                "runs once, such as its parent."
            )
        rows.ran[key] = batch_dim.shapes_in(value)
        with torch.no_grad():
            if self._transform is not None:
                value = self._transform(key[0] if len(key) == 1 else key, value)
            found = tensors_in(key, value)
            if not found:
                raise SchemaError(f"{show(key)} is a {type(value).__name__} with no tensor in it, so nothing to record")
            for name, tensor in found:
                rows.add(name, tensor, self._dtype)

    def _commit(self, args: Any, kwargs: Any, output: Any) -> None:
        rows = self._thread.current
        if rows is None:
            raise RuntimeError(
                "the model called itself, so its passes cannot be told apart. Wrap it in another module."
            )
        if missing := [repr(key[-1]) for key in self._keys if key not in rows.ran]:
            raise RuntimeError(
                f"{', '.join(missing[:8])} did not run in this pass, and every row needs every key. A module whose "
                "parent uses its weights directly, or calls its forward(), is not seen to run."
            )
        if rows.mask:
            rows.mask.check_used()
        elif self._masked:
            raise SchemaError(
                "`masked` names leaves, and this pass has no mask. Call attach(mask=...) before each pass."
            )
        sizes = [shape[0] for shape in batch_dim.shapes_in((args, kwargs))]
        self._warned = self._warned or batch_dim.warn_if_not_batch_first(rows, sizes, self._sequence_first)
        if self._resumed:
            self._resumed = False
            batch_dim.warn_unless_counted(rows, sizes)
        with self._lock:
            self._writer.put(rows)

    def _end(self, args: Any, output: Any) -> None:
        """Also runs if the pass raised."""
        self._thread.current = None


def _keep_heap_warm() -> None:
    """Free one large block, untouched: glibc then keeps up to twice that much freed memory for reuse.

    Otherwise, with the hooks' allocations among the model's, it tends to return the top of its heap after every layer,
    and faulting those pages in again costs a CPU model several times what the recording does.
    """
    np.empty(31 << 20, np.uint8)


def _refuse_compiled(model: nn.Module) -> None:
    """Compiled code does not notice hooks that were added after it was traced, so it would record nothing."""
    require(torch, ["nn.Module._compiled_call_impl"], "md.record")
    for name, module in model.named_modules():
        if hasattr(module, "_orig_mod") or module._compiled_call_impl or isinstance(module, torch.jit.ScriptModule):
            raise ValueError(
                f"{repr(name) if name else 'the model'} is compiled, and compiled code skips hooks. "
                "Record the model as it was before torch.compile or TorchScript."
            )


def _argument_names(module: nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
