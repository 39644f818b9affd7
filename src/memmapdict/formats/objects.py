"""The Python objects in a checkpoint, as entries: dicts and lists become groups, and plain values stay as they are."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from memmapdict.errors import FormatError
from memmapdict.formats import npy, pickles
from memmapdict.formats.derived_entries import add_stacked, of_items, repeated
from memmapdict.formats.entries import LOAD_IT, Contents, Entry, Plain, Refused, as_shape, held, is_number, torch_dtype
from memmapdict.formats.pickles import DICT, PERSISTENT, Call, Name
from memmapdict.kernels.types import Shape
from memmapdict.schema import Field, Key
from memmapdict.schema.limits import MAX_DEPTH

_MAPPINGS = {DICT, "collections.OrderedDict", "collections.defaultdict", "collections.Counter"}
_NAMESPACES = {"argparse.Namespace", "types.SimpleNamespace"}
_SEQUENCES = {"torch.Size", "builtins.set", "builtins.frozenset", "collections.deque"}
_SCALARS = (bool, int, float, str, type(None))
#: How many values may be visited beyond one for each byte of the file. A pickle can name one list many times over.
_SPARE_VISITS = 2_000_000
#: An object is data, and no setting, if it has a tensor's storage or a NumPy array, many values, or a run of bytes.
_ARRAYS = {PERSISTENT, "numpy.ndarray", "numpy._core.multiarray._reconstruct", "numpy._core.numeric._frombuffer"}
_MOST_SETTING_VALUES, _MOST_SETTING_BYTES = 100_000, 32


class _NotPlain(Exception):
    pass


class Walker:
    """`tensor` gives the entry for a call that makes a tensor, and None for any other."""

    def __init__(self, contents: Contents, tensor: Callable[[Key, Call], Entry | None]) -> None:
        self._contents, self._tensor = contents, tensor
        self._visits = min(contents.files[0].size, 1 << 28) + _SPARE_VISITS
        #: By id: the plain form of a node, how many values that has, and the node, which keeps its id taken.
        self._known: dict[int, tuple[Any, int, Any]] = {}
        #: How many lazy stacks the node that is being added lies in.
        self._stacks = 0

    def add(self, key: Key, node: Any, batch: Shape | None = None) -> None:
        """`batch` is the batch size of the outermost TensorDict around the node."""
        contents = self._contents
        contents.enter(key)
        self._visit()
        if isinstance(node, Call) and node.name == "tensordict._reductions._make_td":
            self._add_tensordict(key, node.args[1], batch)
        elif isinstance(node, Call) and node.name.startswith("tensordict.") and node.name.endswith(".NonTensorStack"):
            self._add_tensordict(key, node.state, batch)
        elif isinstance(node, Call) and isinstance(node.state, Call) and node.state.get("non_tensordict") is not None:
            self._add_tensorclass(key, node, batch)
        elif (pairs := _pairs(node)) is not None:
            if not pairs:
                contents.add_group(key)
            if odd := [pair for pair in pairs if type(pair[0]) not in _SCALARS]:
                why = "has keys that are neither strings nor numbers"
                contents.entries[key or ("data",)] = Refused(why, minor=self._is_setting(odd))
            for name, value in pairs:
                if type(name) in _SCALARS:
                    self.add((*key, str(name)), value, batch)
        elif isinstance(node, Call) and (entry := self._tensor(key, node) or _array(node)):
            contents.add(key, entry)
        else:
            try:
                contents.add(key, Plain(self._plain(node, len(key))))
            except _NotPlain:
                self._add_other(key, node, batch)

    def _add_tensordict(self, key: Key, state: Call, batch: Shape | None) -> None:
        contents = self._contents
        if batch is None:
            batch = as_shape(state.get("_batch_size").args[0])
            contents.batch_size = contents.batch_size if key else batch
        members, dim = state.get("tensordicts"), state.get("stack_dim")
        if state.get("_tensordict") is not None:
            self.add(key, state.get("_tensordict"), batch)
        elif type(members) is not list or type(dim) is not int or dim < 0:
            contents.add(key, Refused("is a kind of TensorDict that is not known here (save its to_tensordict())"))
        elif len(batch) == 1 and not dim and None not in (texts := [_lone_text(member) for member in members]):
            self._visit(len(texts))
            contents.add(key, Plain(texts))
        else:
            inner = batch[:dim] + batch[dim + 1 :]
            add_stacked(contents, key, [self._member(key, member, inner) for member in members], dim, inner)

    def _member(self, key: Key, node: Any, batch: Shape) -> Contents:
        """What one member of the lazy stack at `key` holds."""
        outer = self._contents
        outer.enter((*key, *[""] * self._stacks))
        self._contents = member = Contents(outer.path, batch_size=batch)
        self._stacks += 1
        try:
            self.add(("",), node, batch)
        finally:
            self._contents, self._stacks = outer, self._stacks - 1
        return member

    def _add_tensorclass(self, key: Key, node: Call, batch: Shape | None) -> None:
        inner, others = node.state.get("tensordict"), node.state.get("non_tensordict")
        if node.name.endswith(".NonTensorData"):
            data = others.get("data")
            if type(data) in _SCALARS and self._contents.batch_size is not None:
                self._contents.add(key, repeated(data, self._contents.batch_size))
            else:
                self.add(key, data, batch)
                if isinstance(entry := self._contents.entries.get(key), Plain):
                    self._contents.entries[key] = entry._replace(shared=True)
            return
        self.add(key, inner, batch)
        for name, value in others.pairs:
            if value is not None:
                self.add((*key, name), value, batch)

    def _add_other(self, key: Key, node: Any, batch: Shape | None) -> None:
        items = _items(node)
        if (data := _bytes(node)) is not None:
            self._contents.add(key, of_items((), Field("bytes"), lambda _: [data], len(data)))
        elif isinstance(node, Call) and node.args and type(node.args[0]) is str and node.args[0].endswith(".memmap"):
            self._contents.add(key, Refused("is only the path of a file that tensordict mapped (open its directory)"))
        elif items is None:
            name = node.name if isinstance(node, Call) else node.text
            why = f"is a pickled {name!r:.80}, which is never loaded"
            self._contents.add(key, Refused(why, LOAD_IT, minor=self._is_setting(node)))
        elif None not in (texts := [_bytes(item) for item in items]):
            self._contents.add(key, of_items((len(texts),), Field("bytes"), lambda _: texts, sum(map(len, texts))))  # type: ignore[arg-type]
        else:
            for at, item in enumerate(items):
                self.add((*key, str(at)), item, batch)

    def _is_setting(self, node: Any) -> bool:
        """Whether a node is small, and has no arrays anywhere in it."""
        for count, part in enumerate(pickles.parts_of(node)):
            self._visit()
            array = (part.name if isinstance(part, Call) else isinstance(part, Name) and part.text) in _ARRAYS
            if array or count > _MOST_SETTING_VALUES or len(_bytes(part) or b"") > _MOST_SETTING_BYTES:
                return False
        return True

    def _plain(self, node: Any, depth: int) -> Any:
        """The node as numbers, strings, lists and dicts."""
        self._visit()
        if type(node) in _SCALARS:
            return node
        if id(node) in self._known:
            self._visit(self._known[id(node)][1])
        else:
            before, value = self._visits, self._made_plain(node, depth)
            self._known[id(node)] = (value, before - self._visits, node)
        return self._known[id(node)][0]

    def _made_plain(self, node: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise FormatError(f"{self._contents.path} contains itself, or has more than {MAX_DEPTH} levels")
        if isinstance(node, Name):
            if node.text.startswith("torch.") and torch_dtype(node.text):
                return node.text
        elif (items := _items(node)) is not None:
            return [self._plain(item, depth + 1) for item in items]
        elif (pairs := _pairs(node)) is not None:
            found = {str(name): self._plain(value, depth + 1) for name, value in pairs if type(name) in _SCALARS}
            if len(found) == len(pairs):
                return found
        elif isinstance(node, Call):
            path = node.name.startswith("pathlib.") and node.name.endswith("Path")
            if (path or node.name == "torch.device") and all(type(part) in (str, int) for part in node.args):
                return ("/" if path else ":").join(map(str, node.args)).replace("//", "/", 1)
            if node.name == "torch.torch_version.TorchVersion" and [type(part) for part in node.args] == [str]:
                return node.args[0]
            if node.name == "numpy._core.multiarray.scalar" and (dtype := _dtype(node.args[0])) is not None:
                data = _bytes(node.args[1], old=True) or b""
                if dtype.kind == "U":
                    return data.decode("utf-32-be" if dtype.str[0] == ">" else "utf-32-le")
                if dtype.kind in "biuf" and is_number(dtype):
                    return np.frombuffer(data, dtype).item()
        raise _NotPlain

    def _visit(self, count: int = 1) -> None:
        self._visits -= count
        if self._visits < 0:
            raise FormatError(f"{self._contents.path} repeats its own parts into more values than can be stored")


def _lone_text(node: Any) -> str | None:
    """The str in a NonTensorData that has no batch dims."""
    if not (isinstance(node, Call) and node.name.endswith(".NonTensorData")):
        return None
    data = node.state.get("non_tensordict").get("data")
    return data if type(data) is str and not node.state.get("tensordict").args[1].get("_batch_size").args[0] else None


def _pairs(node: Any) -> list[Any] | None:
    """The items of what stands for a dict."""
    if not isinstance(node, Call):
        return None
    if node.name in _NAMESPACES:
        return [] if node.state is None else node.state.pairs
    if node.name not in _MAPPINGS:
        return None
    given = node.args[0] if node.args and node.name != "collections.defaultdict" else []
    return [*(given.pairs if isinstance(given, Call) else given), *node.pairs]


def _items(node: Any) -> Any:
    """The items of what stands for a list."""
    if isinstance(node, Call) and node.name in _SEQUENCES:
        return [*(node.args[0] if node.args else ()), *node.items]
    return node if type(node) in (list, tuple) else None


def _bytes(node: Any, old: bool = False) -> bytes | None:
    """`old` takes a str for bytes, as Python 2 wrote them."""
    if isinstance(node, Call) and node.name == "_codecs.encode" and node.args[1] == "latin1":
        return node.args[0].encode("latin1")
    if isinstance(node, Call) and node.name in ("builtins.bytes", "builtins.bytearray"):
        return _bytes(node.args[0], old=True) if node.args else b""
    if old and isinstance(node, str):
        return node.encode("latin1")
    return node if isinstance(node, bytes) else None


def _dtype(node: Call) -> np.dtype[Any] | None:
    """The dtype of a pickled NumPy array, if it is of numbers or text."""
    code, order = node.args[0], node.state[1]
    if node.name != "numpy.dtype" or type(code) is not str or code[:1] not in "biufcUS" or not code[1:].isdigit():
        return None
    return np.dtype({"<": "<", ">": ">", "|": "|", "=": "="}[order] + code)


def _array(node: Call) -> Entry | None:
    """The entry for a pickled NumPy array or a complex number, whose values lie in the pickle itself."""
    if node.name == "builtins.complex":
        return held(np.array(complex(*map(float, node.args))))
    if node.name == "numpy._core.multiarray._reconstruct" and node.args[0] == Name("numpy.ndarray"):
        _, shape, described, fortran, data = node.state
    elif node.name == "numpy._core.numeric._frombuffer" and node.args[3] in ("C", "F"):
        data, described, shape, fortran = *node.args[:3], node.args[3] == "F"
    else:
        return None
    dtype, shape = _dtype(described), as_shape(shape)
    if dtype is None or not dtype.itemsize:
        return Refused("is a NumPy array of objects, records or dates")
    flat = np.frombuffer(_bytes(data, old=True) or b"", dtype)
    if flat.size != math.prod(shape):
        raise ValueError("a NumPy array does not have the size of its shape")
    array = flat.reshape(shape, order="F" if fortran else "C")
    if dtype.kind not in "US":
        return held(array.astype(dtype.newbyteorder("="), order="C")) if is_number(dtype) else npy.refusal(dtype)
    if dtype.kind == "U" and flat.view(f"{dtype.str[0]}u4").max(initial=0) > 0x10FFFF:
        raise ValueError("a text is not Unicode")
    return of_items(shape, npy.text_field(dtype), lambda _: array.ravel().tolist(), array.nbytes)
