"""The tensor that `store[key]` gives: real, and on the file, but guarded against torch's habits with such memory.

A plain tensor would be moved off its file by `multiprocessing`, drag its whole storage into any pickle, and crash the
process when written to through a read-only mapping.
"""

from __future__ import annotations

import functools
from itertools import zip_longest
from typing import Any, NoReturn

import numpy as np
import torch

from memmapdict.batch.aliasing import may_lie_in
from memmapdict.batch.casts import cast, check_storage, has_memory, tensor_to_numpy, to_numpy
from memmapdict.batch.torch_backend import to_tensor
from memmapdict.batch.torch_compat import increment_versions, is_watched, is_wrapped, plainly, version_of
from memmapdict.container.handout import Handout, in_torch_save, map_for_user, plan_of
from memmapdict.engine.index import index_array
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import LeafLocation, Table
from memmapdict.errors import FormatError, SchemaError
from memmapdict.schema import Key, dtype_name
from memmapdict.schema.dtypes import numpy_dtype
from memmapdict.schema.keys import show
from memmapdict.system.memory_map import MemoryMap

_Tensor, _getitem = torch.Tensor, torch.Tensor.__getitem__
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_WRITERS = {"__setitem__", "data", *(f"__i{operator}__" for operator in _OPERATORS.split())}
#: Names that end like a write's, but change only the tensor's description.
_RESHAPERS = {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_", "rename_"}
_HARMLESS = {"requires_grad_", "detach_", *_RESHAPERS}
_DETACHERS = {"resize_", "resize_as_", "set_", "data"}
_POSITIONS = (torch.int64, torch.int32)
_ARRAYS = (np.ndarray, torch.Tensor, list)
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def tensor_on(handout: Handout) -> MappedTensor:
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # or it could not be written outside that mode
            return tensor_on(handout)
    tensor: Any = to_tensor(handout.array)
    tensor._address = tensor.data_ptr()
    tensor.__class__ = _WithDims if handout.array.ndim else MappedTensor
    tensor._handout, tensor._whole = handout, True
    return tensor


class MappedTensor(torch.Tensor):
    """Views of it are of this class too. Everything computed from it is a plain tensor."""

    _handout: Handout
    #: Whether it is the whole of its handout's array, so that its rows are those of that location's plan.
    _whole = False
    #: Where that starts. `share_memory_` on its storage, or on a plain alias, moves it elsewhere.
    _address = 0

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for kind in types:
            if not issubclass(kind, _Tensor):
                return NotImplemented
        (name, writes), kwargs = _classify(func), kwargs or {}
        with plainly():
            if writes or kwargs:
                first = (args[0] if args else next(iter(kwargs.values()))) if writes or kwargs.get("inplace") else None
                if targets := _among((kwargs.get("out"), first)):
                    return _write(func, name, args, kwargs, targets, kept=int(first is not None))
            mapped = _among((*args, *kwargs.values()) if kwargs else args)
            if name in _RESHAPERS:
                mapped[0]._whole = False
            versions = []  # a function whose name does not say that it writes may do so all the same
            for tensor in mapped:
                if not (tensor._handout.writable or tensor.is_inference()):
                    versions.append((tensor, version_of(tensor)))
            result = func(*args, **kwargs)
            for tensor, version in versions:
                if version_of(tensor) != version and name not in _HARMLESS:
                    tensor._before_write()
            return _adopt(result, mapped)

    def numpy(self, *, force: bool = False) -> Any:
        with plainly():
            array = torch.Tensor.numpy(self, force=force)
        if not self._handout.writable:
            array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = tensor_to_numpy(self)
        return array.astype(dtype or array.dtype, copy=bool(copy))

    def set_(self, *args: Any, **kwargs: Any) -> NoReturn:
        """torch does not pass this method through `__torch_function__`."""
        raise _off_its_file("set_", self)

    def share_memory_(self) -> MappedTensor:
        """A file is shared already."""
        return self

    def is_shared(self) -> bool:
        return True

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self._like_this(self.detach().clone())

    def __format__(self, spec: str) -> str:
        return format(self._plain().detach() if self.dim() == 0 else self._plain(), spec)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return repr(self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        handout, location = self._handout, self._handout.location
        mapping = MemoryMap.of_array(handout.array)
        with plainly():
            start = self.data_ptr() - mapping.address if mapping and self.numel() else -1
            if mapping is None or not 0 <= start < mapping.size or self.is_conj() or self.is_neg() or in_torch_save():
                return self._like_this(self._plain()).__reduce_ex__(protocol)
            if not mapping.is_in_place():  # its key may have another leaf by now
                raise FormatError(
                    f"{mapping.path} was replaced or removed after this tensor was taken. Send a clone()."
                )
            strides = tuple(stride * self.element_size() for stride in self.stride())
            place = (start + mapping.offset, tuple(self.shape), strides, dtype_name(self.dtype))
        role = (self.requires_grad, isinstance(self, torch.nn.Parameter))
        return _remap, (location.table, location.key, location.in_values, handout.writable, *place, *role)

    def _like_this(self, tensor: torch.Tensor) -> torch.Tensor:
        return _in_role(tensor, self.requires_grad, isinstance(self, torch.nn.Parameter))

    def _plain(self) -> torch.Tensor:
        """A plain tensor whose storage has just these elements, so that saving or sharing it cannot touch this one."""
        with plainly():
            plain = to_tensor(tensor_to_numpy(self.detach().as_subclass(torch.Tensor).contiguous()))
            return plain.requires_grad_(self.requires_grad)

    def _before_write(self) -> None:
        location = self._handout.location
        location.table.before_write()
        if not self._handout.writable:
            raise PermissionError(
                f"{location.table.path}: this tensor of {show(location.key)} was taken while the store could not be "
                "written. Take it from the store again."
            )


class _WithDims(MappedTensor):
    """A class of its own, because torch takes any tensor with a Python `__getitem__` for a sequence."""

    def __getitem__(self, index: Any) -> Any:
        if type(index) in (int, slice):
            with plainly():
                return _as_view(_getitem(self, index), self._handout)
        if _picks_rows(index) and (plan := self._plan()):
            (rows,) = plan.gather(plan.source.rows.pick(index), None, True)
            return rows if type(rows) is _Tensor else to_tensor(rows)
        return _getitem(self, _as_in_a_store(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        if (type(index) is int or _picks_rows(index)) and self._handout.writable and (plan := self._plan()):
            rows = plan.source.rows.pick(index)
            shape = () if type(value) in (int, float, bool) else getattr(value, "shape", None)
            if shape in ((), plan.field.shape, rows.shape + plan.field.shape):  # torch broadcasts further than a store
                plan.write(rows, value)
                increment_versions((self,))
                return
        _Tensor.__setitem__(self, _as_in_a_store(index), value)

    def _plan(self) -> Any:
        """The plan for its rows, unless it is no longer the leaf that it was taken as, or torch must see each call."""
        with plainly():
            if not self._whole or self.requires_grad or self.data_ptr() != self._address or is_watched():
                return None
        return self._handout.location.plan or plan_of(self._handout.location)


@functools.lru_cache(4096)
def _classify(func: Any) -> tuple[str, bool]:
    """A torch function's name, and whether that says that it writes to its first argument."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if name == "__set__" and getattr(func.__self__, "__name__", "") == "data":
        name = "data"
    return name, name in _WRITERS or (name[-1:] == "_" and name[-2:] != "__" and name not in _HARMLESS)


def _write(func: Any, name: str, args: Any, kwargs: dict[str, Any], targets: list[MappedTensor], kept: int) -> Any:
    """Call a function that writes to `targets`. The first `kept` arguments are among them."""
    if name == "data" and isinstance(args[0], torch.nn.Parameter):
        return _set_data(*args)
    if name in _DETACHERS:
        raise _off_its_file(name, targets[0])
    for target in targets:
        target._before_write()
    args, kwargs = _trusted(args, targets[0]), {word: _trusted(value, targets[0]) for word, value in kwargs.items()}
    args = (*args[:kept], *_unaliased(args[kept:], targets, spare_targets=name != "__setitem__"))
    kwargs = {word: value if word == "out" else _unaliased(value, targets) for word, value in kwargs.items()}
    with torch.set_grad_enabled(torch.is_grad_enabled() and targets[0].requires_grad):
        result = (_assign if name == "__setitem__" else func)(*args, **kwargs)
    targets[0]._before_write()
    return result


def _set_data(parameter: MappedTensor, value: torch.Tensor) -> None:
    """`parameter.data = value`, which is how a module changes its dtype or device. It is then no longer on the file."""
    torch.Tensor.data.__set__(parameter, value)  # type: ignore[attr-defined]
    parameter._whole = False
    if isinstance(value, MappedTensor):
        parameter._handout = value._handout
    else:
        del parameter._handout, parameter._whole
        parameter.__class__ = torch.nn.Parameter  # type: ignore[assignment]


def _off_its_file(name: str, tensor: MappedTensor) -> RuntimeError:
    return RuntimeError(f"{name} would take {show(tensor._handout.location.key)} off its file. Use clone() first.")


def _among(values: Any) -> list[MappedTensor]:
    found = []
    for value in values:
        if isinstance(value, MappedTensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _among(value)
    return found


def _as_view(view: Any, handout: Handout) -> MappedTensor:
    view.__class__ = _WithDims if view.ndim else MappedTensor
    view._handout = handout
    return view


def _adopt(result: Any, mapped: list[MappedTensor]) -> Any:
    """Make every view of a mapped tensor in `result` a mapped tensor."""
    if type(result) is _Tensor and result.layout is torch.strided and not (result.is_nested or is_wrapped(result)):
        for tensor in mapped:
            if result.untyped_storage() is tensor.untyped_storage():
                return _as_view(result, tensor._handout)
    elif type(result) in (tuple, list):
        return type(result)(_adopt(item, mapped) for item in result)
    return result


def _trusted(value: Any, target: MappedTensor) -> Any:
    """An argument of a write, whose bytes torch would take as they are."""
    if type(value) in (tuple, list):
        return type(value)(_trusted(item, target) for item in value)
    if isinstance(value, torch.Tensor) and check_storage(value, target._handout.location.key) and value is not target:
        odd = value.dtype == target.dtype == torch.bool and value.numel() and value.view(torch.uint8).max() > 1
        return value.view(torch.uint8) != 0 if odd else value
    return value


def _unaliased(value: Any, targets: list[MappedTensor], spare_targets: bool = True) -> Any:
    """Copy what overlaps a target. torch cannot see the overlap of two tensors taken from a store separately."""
    if type(value) in (tuple, list):
        return type(value)(_unaliased(item, targets, spare_targets) for item in value)
    if not isinstance(value, torch.Tensor) or (spare_targets and any(value is target for target in targets)):
        return value
    if not isinstance(value, MappedTensor):
        # Memory that torch did not allocate may be another mapping of the same file, as from `np.load`.
        if not has_memory(value) or value.untyped_storage().resizable():
            return value
        aliased = may_lie_in(value, lambda: [span[0][1] for span in map(_file_span, targets) if span])
        return value.clone() if aliased else value
    theirs = _file_span(value)
    for target in targets:
        ours = _file_span(target)
        if ours and theirs and ours[0] == theirs[0] and ours[1] < theirs[2] and theirs[1] < ours[2]:
            return value.clone()
    return value


def _file_span(tensor: MappedTensor) -> tuple[tuple[int, int], int, int] | None:
    mapping = MemoryMap.of_array(tensor._handout.array)
    if mapping is None or not tensor.numel():
        return None
    start = tensor.data_ptr() - mapping.address + mapping.offset
    items = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return mapping.file_id, start, start + items * tensor.element_size()


def _assign(target: MappedTensor, index: Any, value: Any) -> None:
    """`target[index] = value`, with the store's rule on casts, and for the dtypes that torch cannot assign to."""
    key = target._handout.location.key
    if not (isinstance(value, torch.Tensor) and value.dtype == target.dtype and has_memory(value)):
        array = cast(to_numpy(value, key), numpy_dtype(dtype_name(target.dtype)), key)
        value = to_tensor(array if array.base is None and array.flags.writeable else array.copy())
    try:
        _put(target, index, value)
    except (RuntimeError, ValueError):
        shape = _stand_in(target)[index].shape
        if all(given in (1, size) for given, size in zip_longest(value.shape[::-1], shape[::-1], fillvalue=1)):
            raise
        problem = f"the value has shape {list(value.shape)}, which does not broadcast to {list(shape)}"
        raise SchemaError(problem, place=show(key)) from None


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros((), dtype=torch.bool).expand(tensor.shape)


def _put(target: MappedTensor, index: Any, value: torch.Tensor) -> None:
    if _picks_rows(index) and target.dim() and not (target.requires_grad or target.is_conj() or target.is_neg()):
        # NumPy checks every index before it writes, and the last of repeated ones wins. torch promises neither.
        rows = Selection.run((len(target),)).pick(index)
        tensor_to_numpy(target.as_subclass(torch.Tensor))[rows] = tensor_to_numpy(value)
        increment_versions((target,))
        return
    if any(isinstance(item, _ARRAYS) for item in (index if isinstance(index, tuple) else (index,))):
        _stand_in(target)[index]  # raises before anything is written
    if target.is_complex() or target.requires_grad:
        torch.Tensor.__setitem__(target, index, value.cpu())
    else:
        bits = _SIGNED[target.element_size()]
        torch.Tensor.__setitem__(target.view(bits), index, value.detach().cpu().resolve_neg().view(bits))


def _as_in_a_store(index: Any) -> Any:
    """An index for torch, which would take any uint8 for a mask, and read a tensor past the end of its storage."""
    if type(index) is tuple:
        return tuple(map(_as_in_a_store, index))
    if type(index) is list and not set(map(type, index)) <= {int, bool}:
        return list(map(_as_in_a_store, index))
    if isinstance(index, _Tensor):
        if index.dtype == torch.uint8:
            return _as_in_a_store(index_array(index))
        try:
            has_memory(index)
        except ValueError as error:
            raise IndexError(f"this tensor cannot be an index: {error}") from None
    if isinstance(index, np.ndarray | np.generic) and index.dtype == np.uint8:
        return index.astype(np.int64) if index.ndim else int(index)
    return index


def _picks_rows(index: Any) -> bool:
    """Whether an index is positions along the first dim, to torch as to a store."""
    if type(index) is _Tensor:
        return index.dtype in _POSITIONS and index.ndim > 0
    if type(index) is list:
        return set(map(type, index)) == {int}  # torch takes other lists for tuples
    return isinstance(index, np.ndarray) and index.dtype.kind == "i" and index.ndim > 0


def _remap(
    table: Table,
    key: Key,
    in_values: bool,
    writable: bool,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: str,
    requires_grad: bool,
    parameter: bool,
) -> torch.Tensor:
    leaf = table.values(key) if in_values else table.array(key)
    view = np.ndarray(shape, numpy_dtype(dtype), np.asarray(MemoryMap.of_array(leaf)), offset, strides)
    return _in_role(
        tensor_on(map_for_user(LeafLocation(table, key, in_values, view), writable)), requires_grad, parameter
    )


def _in_role(tensor: torch.Tensor, requires_grad: bool, parameter: bool) -> torch.Tensor:
    return torch.nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)
