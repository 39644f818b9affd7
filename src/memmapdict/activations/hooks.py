"""The hooks on a model, which turn each call of it into a `Pass`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from memmapdict.activations import batch_dim
from memmapdict.activations.capture import Conversion, Pass, tensors_in
from memmapdict.activations.gradients import Gradients
from memmapdict.activations.override import override
from memmapdict.batch.torch_compat import require
from memmapdict.schema import Key

#: The hooks of all recordings that are under way. Some of what one does to a model would mislead another.
_ACTIVE: list[Hooks] = []


class _Stop(Exception):
    """Ends a pass. It is an `Exception`, since only then does torch run the hooks that have `always_call`."""

    def __init__(self, rows: Pass) -> None:
        super().__init__("md.record(stop=True) ends the pass with this exception, which the model must let through")
        self.rows = rows


class _Thread(threading.local):
    current: Pass | None = None
    muted = False
    #: The pass that `Hooks.run` waits for, which does not go to the store by itself.
    apart: Pass | None = None


class Hooks:
    """`chosen` has the outputs under `(name,)`, and the inputs under `("inputs", name)`."""

    def __init__(
        self,
        model: nn.Module,
        chosen: Mapping[Key, nn.Module],
        conversion: Conversion,
        stop: bool,
        gradients: Gradients | None,
    ) -> None:
        require(torch, ["nn.Module._compiled_call_impl", "nn.Module._call_impl"], "md.record")
        _refuse_compiled(model)
        self.model, self.gradients = model, gradients
        self._chosen, self._conversion, self._stop = chosen, conversion, stop
        self._sequence_first = {key for key, module in chosen.items() if batch_dim.is_sequence_first(module)}
        self._warned = False
        self._thread = _Thread()

    def check_alone(self) -> None:
        for other in _ACTIVE:
            if (self._stop or other._stop) and not set(self.model.modules()).isdisjoint(other.model.modules()):
                raise RuntimeError(
                    "this model is being recorded already, and stop=True would cut the passes of one recording short "
                    "for the other. Name all the modules in one md.record, or leave stop out."
                )

    @contextlib.contextmanager
    def installed(self, begin: Callable[[dict[str, Any]], Pass], finish: Callable[[Pass], None]) -> Iterator[None]:
        """`begin` is given a call's keywords and returns its pass, and `finish` gets each pass that is whole."""
        self._begin, self._finish = begin, finish
        model, thread, tracker = self.model, self._thread, ModuleTracker()

        def hook(module: nn.Module, before: bool, work: Callable[..., Any], again: Any = None, **options: bool) -> None:
            def run(called: nn.Module, *arguments: Any) -> Any:
                if called is not module or thread.muted:  # a copy of the model has these hooks too
                    return None
                if tracker.is_bw:  # checkpointing runs modules again in the backward pass
                    return again and again(*arguments)
                return work(*arguments)

            register: Any = module.register_forward_pre_hook if before else module.register_forward_hook
            stack.enter_context(register(run, **options))

        with contextlib.ExitStack() as stack:
            for key, module in self._chosen.items():
                if len(key) == 1:
                    again = self.gradients and functools.partial(self.gradients.follow_again, key)
                    hook(module, False, functools.partial(self._on_output, key), again)
                else:
                    work = functools.partial(self._on_input, key, _argument_names(module))
                    hook(module, True, work, with_kwargs=True)
            hook(model, True, self._on_call, prepend=True, with_kwargs=True)
            hook(model, False, self._on_return)
            hook(model, False, self._on_end, always_call=True)
            if self._stop:
                stack.enter_context(override(model, "_call_impl", self._call_until_stop))
            _ACTIVE.append(self)
            stack.callback(_ACTIVE.remove, self)
            yield

    @property
    def busy(self) -> bool:
        """Whether this thread is inside a pass, or muted."""
        return self._thread.muted or self._thread.current is not None

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Inside the block, this thread's calls of the model are no passes."""
        was, self._thread.muted = self._thread.muted, True
        try:
            yield
        finally:
            self._thread.muted = was

    def run(self, kwargs: Mapping[str, Any]) -> Pass:
        """Call the model, unseen by other recordings, and return that pass."""
        with contextlib.ExitStack() as stack:
            for other in _ACTIVE.copy():
                if other is not self:
                    stack.enter_context(other.muted())
            stack.callback(setattr, self._thread, "apart", None)
            rows = self._thread.apart = Pass()
            self.model(**kwargs)
        return rows

    def _call_until_stop(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except _Stop as stop:
            rows = stop.rows
        return self._hand_over(rows)

    def _on_call(self, args: Any, kwargs: dict[str, Any]) -> None:
        thread = self._thread
        rows = thread.current = thread.apart or self._begin(kwargs)
        rows.input_sizes = [shape[0] for shape in batch_dim.shapes_in((args, kwargs))]

    def _on_output(self, key: Key, args: Any, output: Any) -> Any:
        self._take(key, output)
        return self.gradients and self.gradients.follow(key, output)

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
            self._stop_if_whole(rows)  # the model has caught the first `_Stop`, and tries again
            raise RuntimeError(
                f"the module {key[-1]!r} ran twice in one pass, and a row has one value for it. Record a module that "
                "runs once, such as its parent."
            )
        self._conversion.add(rows, key, value)
        rows.ran[key] = batch_dim.shapes_in(value)
        self._stop_if_whole(rows)

    def _stop_if_whole(self, rows: Pass) -> None:
        if self._stop and len(rows.ran) == len(self._chosen):
            raise _Stop(rows)

    def _on_return(self, args: Any, output: Any) -> None:
        rows = self._thread.current
        if rows is None:
            raise RuntimeError(
                "the model called itself, so its passes cannot be told apart. Wrap it in another module."
            )
        if missing := [repr(key[-1]) for key in self._chosen if key not in rows.ran]:
            raise RuntimeError(
                f"{', '.join(missing[:8])} did not run in this pass, and every row needs every key. A module whose "
                "parent uses its weights directly, or calls its forward(), is not seen to run."
            )
        self._stop_if_whole(rows)
        if self.gradients:
            self.gradients.end_forward(output)
        self._hand_over(rows)

    def _hand_over(self, rows: Pass) -> None:
        self._warned = self._warned or batch_dim.warn_if_not_batch_first(rows, self._sequence_first)
        if rows is not self._thread.apart:
            self._finish(rows)

    def _on_end(self, args: Any, output: Any) -> None:
        """Also runs if the pass raised."""
        self._thread.current = None


def _refuse_compiled(model: nn.Module) -> None:
    """Compiled code does not notice hooks that were added after it was traced, so it would record nothing."""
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
