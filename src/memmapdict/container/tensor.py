"""The tensor that `store[key]` gives: real, and on the file, but guarded against torch's habits with such memory.

A plain tensor would be moved off its file by `multiprocessing`, drag its whole storage into any pickle, and crash the
process when written to through a read-only mapping.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch

from memmapdict import kernels
from memmapdict.batch.backends import Origin
from memmapdict.batch.casts import cast, tensor_to_numpy, to_numpy
from memmapdict.batch.values import may_lie_in
from memmapdict.container.handout import hand_out, in_torch_save
from memmapdict.engine.index import positions
from memmapdict.engine.source import Table
from memmapdict.errors import FormatError
from memmapdict.kernels import pool
from memmapdict.kernels.types import Array
from memmapdict.schema import Key, dtype_name
from memmapdict.schema.dtypes import numpy_dtype
from memmapdict.schema.keys import show
from memmapdict.system.memory_map import MemoryMap, address_of

_plainly = torch._C.DisableTorchFunctionSubclass
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_WRITERS = {"__setitem__", *(f"__i{operator}__" for operator in _OPERATORS.split())}
#: Names that end like a write's, but change only the tensor's description.
_RESHAPERS = {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_", "rename_"}
_HARMLESS = {"requires_grad_", "detach_", *_RESHAPERS}
_DETACHERS = {"resize_", "resize_as_", "set_", "data"}
_ARRAYS = (np.ndarray, torch.Tensor, list)
#: Copying this many bytes takes about as long as finding out which file they are in.
_MOST_CLONED = 1 << 22
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def to_tensor(array: Array) -> torch.Tensor:
    """A plain tensor on the same memory."""
    if array.dtype.isbuiltin != 2:  # 2 marks the types of ml_dtypes
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


class MappedTensor(torch.Tensor):
    """Views of it are of this class too. Everything computed from it is a plain tensor."""

    _origin: Origin
    #: Whether it is the whole of `_origin.array`, so that it can be gathered from.
    _whole = False

    @staticmethod
    def on(origin: Origin) -> MappedTensor:
        with torch.inference_mode(False):  # or it could not be written outside that mode
            tensor = to_tensor(origin.array).as_subclass(_WithDims if origin.array.ndim else MappedTensor)
        tensor._origin, tensor._whole = origin, True
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(kind, torch.Tensor) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]
        with _plainly():
            mapped = list(_among([args, list(kwargs.values())]))
            targets = list(_among([kwargs.get("out"), _first_if_written(name, args, kwargs)]))
            if name == "__set__" and getattr(func.__self__, "__name__", "") == "data":
                name, targets = "data", list(_among(args[0]))
                if targets and isinstance(args[0], torch.nn.Parameter):
                    return _set_data(*args)
            if name in _RESHAPERS:
                mapped[0]._whole = False
            if not targets:
                return _adopt(_read_only(func, args, kwargs, mapped), mapped)
            if name in _DETACHERS:
                raise _off_its_file(name, targets[0])
            for target in targets:
                target._before_write()
            kept = 1 if _first_if_written(name, args, kwargs) is not None else 0
            args = (*args[:kept], *_unaliased(args[kept:], targets, spare_targets=name != "__setitem__"))
            kwargs = {word: value if word == "out" else _unaliased(value, targets) for word, value in kwargs.items()}
            with torch.set_grad_enabled(torch.is_grad_enabled() and targets[0].requires_grad):
                result = (_assign if name == "__setitem__" else func)(*args, **kwargs)
            targets[0]._before_write()
            return result

    def numpy(self, *, force: bool = False) -> Any:
        with _plainly():
            array = torch.Tensor.numpy(self, force=force)
        if not self._origin.writable:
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
        origin = self._origin
        mapping = MemoryMap.of_array(origin.array)
        with _plainly():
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
        return _remap, (origin.table, origin.key, origin.heap, origin.writable, *place, *role)

    def _like_this(self, tensor: torch.Tensor) -> torch.Tensor:
        return _in_role(tensor, self.requires_grad, isinstance(self, torch.nn.Parameter))

    def _plain(self) -> torch.Tensor:
        """A plain tensor whose storage has just these elements, so that saving or sharing it cannot touch this one."""
        with _plainly():
            plain = to_tensor(tensor_to_numpy(self.detach().as_subclass(torch.Tensor).contiguous()))
            return plain.requires_grad_(self.requires_grad)

    def _before_write(self) -> None:
        origin = self._origin
        origin.table.before_write()
        if not origin.writable:
            raise PermissionError(
                f"{origin.table.path}: this tensor of {show(origin.key)} was taken while the store could not be "
                "written. Take it from the store again."
            )


class _WithDims(MappedTensor):
    """A class of its own, because torch takes any tensor with a Python `__getitem__` for a sequence."""

    def __getitem__(self, index: Any) -> Any:
        if self._whole and isinstance(index, _ARRAYS):
            rows = _row_numbers(index)
            shared = self._origin.shared
            with _plainly():
                fast = rows is not None and not self.requires_grad and self.data_ptr() == address_of(self._origin.array)
            if fast and rows is not None and shared.ndim and shared.size and shared[0, ...].flags.c_contiguous:
                return to_tensor(_gather(shared, rows))
        return super().__getitem__(index)


def _set_data(parameter: MappedTensor, value: torch.Tensor) -> None:
    """`parameter.data = value`, which is how a module changes its dtype or device. It is then no longer on the file."""
    torch.Tensor.data.__set__(parameter, value)  # type: ignore[attr-defined]
    parameter._whole = False
    if isinstance(value, MappedTensor):
        parameter._origin = value._origin
    else:
        del parameter._origin, parameter._whole
        parameter.__class__ = torch.nn.Parameter  # type: ignore[assignment]


def _off_its_file(name: str, tensor: MappedTensor) -> RuntimeError:
    return RuntimeError(f"{name} would take {show(tensor._origin.key)} off its file. Use clone() first.")


def _among(value: Any) -> Iterator[MappedTensor]:
    if isinstance(value, MappedTensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            if isinstance(item, MappedTensor | list | tuple):
                yield from _among(item)


def _first_if_written(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in _WRITERS or kwargs.get("inplace") or (name[-1:] == "_" and name[-2:] != "__" and name not in _HARMLESS):
        return args[0] if args else next(iter(kwargs.values()))
    return None


def _read_only(func: Any, args: Any, kwargs: Any, mapped: list[MappedTensor]) -> Any:
    """Call a function whose name does not say that it writes, and find out whether it did."""
    guarded = [(tensor, tensor._version) for tensor in mapped if not (tensor._origin.writable or tensor.is_inference())]
    result = func(*args, **kwargs)
    for tensor, version in guarded:
        if tensor._version != version and getattr(func, "__name__", "") not in _HARMLESS:
            tensor._before_write()
    return result


def _adopt(result: Any, mapped: list[MappedTensor]) -> Any:
    """Make every view of a mapped tensor in `result` a mapped tensor."""
    if type(result) is torch.Tensor and result.layout == torch.strided and not result.is_nested:
        for tensor in mapped:
            if result.untyped_storage() is tensor.untyped_storage():
                view = result.as_subclass(_WithDims if result.dim() else MappedTensor)
                view._origin = tensor._origin
                return view
    elif type(result) in (tuple, list):
        return type(result)(_adopt(item, mapped) for item in result)
    return result


def _unaliased(value: Any, targets: list[MappedTensor], spare_targets: bool = True) -> Any:
    """Copy what overlaps a target. torch cannot see the overlap of two tensors taken from a store separately."""
    if type(value) in (tuple, list):
        return type(value)(_unaliased(item, targets, spare_targets) for item in value)
    if not isinstance(value, torch.Tensor) or (spare_targets and any(value is target for target in targets)):
        return value
    if not isinstance(value, MappedTensor):
        # Memory that torch did not allocate may be another mapping of the same file, as from `np.load`.
        if value.layout != torch.strided or value.is_nested or value.untyped_storage().resizable():
            return value
        stores = [target._origin.table.path for target in targets]
        return value.clone() if value.nbytes <= _MOST_CLONED or may_lie_in(value, stores) else value
    theirs = _file_span(value)
    for target in targets:
        ours = _file_span(target)
        if ours and theirs and ours[0] == theirs[0] and ours[1] < theirs[2] and theirs[1] < ours[2]:
            return value.clone()
    return value


def _file_span(tensor: MappedTensor) -> tuple[object, int, int] | None:
    mapping = MemoryMap.of_array(tensor._origin.array)
    if mapping is None or not tensor.numel():
        return None
    start = tensor.data_ptr() - mapping.address + mapping.offset
    items = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return mapping.file_id, start, start + items * tensor.element_size()


def _assign(target: MappedTensor, index: Any, value: Any) -> None:
    """`target[index] = value`, with the store's rule on casts, and for the dtypes that torch cannot assign to."""
    if not (isinstance(value, torch.Tensor) and value.dtype == target.dtype):
        key = target._origin.key
        array = cast(to_numpy(value, key), numpy_dtype(dtype_name(target.dtype)), key)
        value = to_tensor(array if array.base is None and array.flags.writeable else array.copy())
    rows = _row_numbers(index) if isinstance(index, _ARRAYS) and target.dim() else None
    if rows is not None and not (target.requires_grad or target.is_conj() or target.is_neg()):
        # NumPy checks every index before it writes, and the last of repeated ones wins. torch promises neither.
        tensor_to_numpy(target.as_subclass(torch.Tensor))[positions(rows, len(target))] = tensor_to_numpy(value)
        torch.autograd.graph.increment_version(target)
        return
    if any(isinstance(item, _ARRAYS) for item in (index if isinstance(index, tuple) else (index,))):
        torch.zeros((), dtype=torch.bool).expand(target.shape)[index]  # raises before anything is written
    if target.is_complex() or target.requires_grad:
        torch.Tensor.__setitem__(target, index, value.cpu())
    else:
        bits = _SIGNED[target.element_size()]
        torch.Tensor.__setitem__(target.view(bits), index, value.detach().cpu().resolve_neg().view(bits))


def _row_numbers(index: Any) -> Array | None:
    if isinstance(index, list):
        return np.array(index) if index and all(type(item) is int for item in index) else None
    if isinstance(index, torch.Tensor):
        return index.numpy() if index.dtype in (torch.int64, torch.int32) and index.is_cpu and index.dim() else None
    return index if index.dtype.kind == "i" and index.ndim else None


def _gather(leaf: Array, rows: Array) -> Array:
    rows = positions(rows, len(leaf))
    out = pool.empty(rows.shape + leaf.shape[1:], leaf.dtype)
    flat = leaf.reshape(len(leaf), -1).view(np.uint8)
    plan = kernels.Plan([flat.shape[1]], [len(flat)], 0)
    plan.attach(0, [flat], [])
    plan.gather(rows.ravel(), [out])
    return out


def _remap(
    table: Table,
    key: Key,
    heap: bool,
    writable: bool,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: str,
    requires_grad: bool,
    parameter: bool,
) -> torch.Tensor:
    leaf = table.heap(key) if heap else table.array(key)
    view = np.ndarray(shape, numpy_dtype(dtype), np.asarray(MemoryMap.of_array(leaf)), offset, strides)
    return _in_role(MappedTensor.on(hand_out(table, key, heap, view, writable)), requires_grad, parameter)


def _in_role(tensor: torch.Tensor, requires_grad: bool, parameter: bool) -> torch.Tensor:
    return torch.nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)
