"""`grads=True`: a pass waits for its backward pass, and gains the gradient of each output.

Autograd does not say which backward pass is the last. So gradients are summed, as `.grad` is, until the thread that
made the pass begins another, or flushes, or the recording ends.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch

from memmapdict.activations.capture import Conversion, Pass, tensors_in
from memmapdict.activations.outputs import replaced
from memmapdict.batch.torch_compat import require
from memmapdict.errors import warn
from memmapdict.schema import Key, dtype_name
from memmapdict.schema.keys import show

GRADS = "grads"


class _Sum:
    """The gradient of one tensor so far."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.reached, zero = False, torch.zeros((), dtype=tensor.dtype, device=tensor.device)
        self.value = torch.zeros_like(tensor) if tensor.is_nested else zero.expand(tensor.shape)

    def add(self, gradient: torch.Tensor) -> None:
        gradient = gradient.detach()
        self.value, self.reached = self.value + gradient if self.reached else gradient.clone(), True


class _Graph:
    """Once a forward pass is over, only autograd's graph holds this, so its end says that no backward pass can come."""


class _Waiting:
    """One pass, from the start of its forward pass until it is stored or dropped."""

    def __init__(self, rows: Pass) -> None:
        self.rows = rows
        #: Each module's output, with a `_Sum` in place of each tensor of floats, and those sums in order.
        self.outputs: dict[Key, Any] = {}
        self.sums: dict[Key, list[_Sum]] = {}
        #: The modules that ran with autograd off. A reentrant checkpoint runs them again with it on.
        self.unhooked: set[Key] = set()
        #: The numbers that autograd gave to the operations of this pass.
        self.operations = range(first := torch._C._autograd._get_sequence_nr(), first)
        self.held: _Graph | None = _Graph()
        self.graph = weakref.ref(self.held)

    @property
    def reached(self) -> bool:
        return any(each.reached for sums in self.sums.values() for each in sums)


class _Thread(threading.local):
    current: _Waiting


class Gradients:
    def __init__(self, conversion: Conversion) -> None:
        require(torch, ["Tensor._base", "_C._autograd._get_sequence_nr", "_C._current_autograd_node"], "grads=True")
        self._conversion = conversion
        self._thread = _Thread()
        #: By thread, in the order of their forward passes.
        self._waiting: defaultdict[int, deque[_Waiting]] = defaultdict(deque)
        self._warned = self._closed = False
        #: Whether the last pass that left the queue was dropped.
        self._after_a_gap = False

    def count(self) -> int:
        """The rows that have had a backward pass, and still wait."""
        return sum(each.rows.count for each in self._all() if each.reached)

    def begin_forward(self, rows: Pass) -> None:
        if not torch.is_grad_enabled():
            raise RuntimeError(
                "grads=True needs a backward pass, and the model was called with autograd off. Call it outside "
                "no_grad, inference_mode and any reentrant checkpoint, or leave grads out."
            )
        self._thread.current = _Waiting(rows)

    def follow(self, key: Key, output: Any) -> Any:
        """Returns the output that the model is to go on with."""
        waiting, sums = self._thread.current, []

        def new_sum(item: Any) -> _Sum | None:
            if not _is_differentiable(item):
                return None
            sums.append(_Sum(item))
            return sums[-1]

        waiting.outputs[key], waiting.sums[key] = replaced(output, new_sum, any_items=True), sums
        if not sums:
            raise RuntimeError(f"the module {key[0]!r} gives no floats, so it has no gradient. Leave it or grads out.")
        if not torch.is_grad_enabled():
            waiting.unhooked.add(key)
            return output
        return self._hooked(waiting, key, output)

    def follow_again(self, key: Key, args: Any, output: Any) -> Any:
        """A checkpoint runs a module again. It must build the same graph; or, if it is reentrant, the only one."""
        if not torch.is_grad_enabled():
            return output
        node = torch._C._current_autograd_node()
        number = -1 if node is None else node._sequence_nr()
        found = [each for each in self._all() if key in each.unhooked and number in each.operations]
        if len(found) == 1:
            return self._hooked(found[0], key, output)
        return replaced(output, lambda item: _hookable(item) if _is_differentiable(item) else item)

    def end_forward(self, output: Any) -> None:
        waiting = self._thread.current
        waiting.operations = range(waiting.operations.start, torch._C._autograd._get_sequence_nr())
        if waiting.unhooked:
            for _, tensor in tensors_in((), output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(functools.partial(_hold, waiting.held))

    def wait(self) -> None:
        """The forward pass was whole."""
        waiting = self._thread.current
        del self._thread.current
        waiting.held = None
        self._waiting[threading.get_ident()].append(waiting)

    def settle(self, put: Callable[[Pass], None]) -> None:
        """Hand on this thread's passes that have had their backward pass, in order."""
        queue = self._waiting[threading.get_ident()]
        while queue and (queue[0].graph() is None or any(each.reached for each in queue)):
            self._after_a_gap = True
            put(self._completed(queue.popleft()))
            self._after_a_gap = False

    def close(self, put: Callable[[Pass], None], failed: bool) -> None:
        """Hand on all passes. None after one that is dropped, so that a run which goes on has no gap."""
        self._closed = True
        left = self._all()
        self._waiting.clear()
        for waiting in left:
            if failed and (self._after_a_gap or not waiting.reached):
                return
            put(self._completed(waiting))

    def _all(self) -> list[_Waiting]:
        return [each for queue in list(self._waiting.values()) for each in list(queue)]

    def _hooked(self, waiting: _Waiting, key: Key, output: Any) -> Any:
        sums = iter(waiting.sums[key])

        def hook(item: Any) -> Any:
            if _is_differentiable(item):
                item = _hookable(item)
                where = weakref.ref(next(sums))  # a graph that the user keeps must not keep the rows
                item.register_hook(functools.partial(self._arrive, key, where, waiting.graph()))
            return item

        return replaced(output, hook)

    def _arrive(self, key: Key, where: weakref.ref[_Sum], graph: object, gradient: torch.Tensor | None) -> None:
        if self._closed or gradient is None:
            return
        total = where()
        if total is None:
            raise RuntimeError(
                f"a gradient reached {key[0]!r} in a pass that is already stored or dropped. Run all the backward "
                "passes of a call of the model before the next call, attach() or flush()."
            )
        total.add(gradient)

    def _completed(self, waiting: _Waiting) -> Pass:
        rows, outputs, sums = waiting.rows, waiting.outputs, waiting.sums
        waiting.outputs, waiting.sums = {}, {}
        if missing := [repr(key[0]) for key in sums if not any(each.reached for each in sums[key])]:
            raise RuntimeError(
                f"no gradient reached {', '.join(missing[:8])} in an earlier pass, so its rows are dropped. "
                "With grads=True, each call of the model needs a backward pass inside the `with` block, from a loss "
                "that depends on every recorded module."
            )
        if rows.mask:
            rows.mask.pair({(GRADS, *key): key for key in rows.fields})
        for key, output in outputs.items():
            self._warn_if_lost(key, sums[key])
            self._conversion.add(rows, (GRADS, *key), replaced(output, lambda each: each and each.value))
        return rows

    def _warn_if_lost(self, key: Key, sums: list[_Sum]) -> None:
        """Gradients are often far smaller than the values, for which the dtype was chosen."""
        dtype = self._conversion.dtype
        if self._warned or dtype is None or torch.finfo(dtype).tiny < 1e-30:
            return
        values = [each.value for each in sums if each.reached and each.value.numel() and not each.value.is_nested]
        peak = max((value.abs().max().item() for value in values), default=0)
        if 0 < peak < torch.finfo(dtype).tiny * torch.finfo(dtype).eps * 4:
            self._warned = True
            warn(
                f"{show((GRADS, *key))} has no value larger than {peak:.3g}, and {dtype_name(dtype)} rounds most of "
                "those to 0. Choose dtype=torch.bfloat16, or scale the loss."
            )


def _hold(graph: object, gradient: torch.Tensor) -> None:
    """A hook that only keeps its first argument alive."""


def _is_differentiable(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and (item.is_floating_point() or item.is_complex())


def _hookable(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor whose hooks get its gradient, whatever is done to it in place afterwards.

    A view loses its hooks by such a change, a leaf would keep them for other passes, and the output of frozen
    parameters is in no graph at all. Those are copied.
    """
    if not tensor.requires_grad:
        return tensor.detach().requires_grad_().clone()
    return tensor.clone() if tensor.is_leaf or tensor._base is not None else tensor
