"""The reading methods of `MemmapDict`: its keys, the views of it, and copies."""

from __future__ import annotations

import operator
from collections.abc import Iterator, KeysView
from typing import Any, Self, TypeVar

from memmapdict.batch.backends import get_backend
from memmapdict.batch.blocks import BLOCK_BYTES, BLOCK_ROWS, pieces
from memmapdict.batch.padding import padding_of
from memmapdict.container.episodes import episodes_of, windows_of
from memmapdict.container.handle import Handle
from memmapdict.container.hints import Batch
from memmapdict.container.leaf import Leaf, leaf_of
from memmapdict.container.leaf_bytes import encoded_of
from memmapdict.container.members import stack_siblings
from memmapdict.engine.flatten import flatten
from memmapdict.engine.plan import Plan
from memmapdict.engine.source import Table
from memmapdict.kernels.interface import Tree
from memmapdict.schema import Key
from memmapdict.schema.keys import KeyLike, as_key, show
from memmapdict.system import memory_map

V = TypeVar("V", bound="View")
#: The kinds of index that may stand for more rows than they have elements.
_RUNS = {slice, tuple, type(...)}


class View(Handle):
    __slots__ = ()

    def get(self, key: KeyLike, default: Any = None) -> Any:
        """`store[key]`, or a default.

        Args:
            key: A string, or a tuple of strings.
            default: What to return if the key is not there.

        Returns:
            A leaf, a view of a group, or `default`.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> store.get("x").tolist(), store.get("z")
            ([0, 1, 2], None)
        """
        return self[key] if as_key(key) in self else default

    def encoded(self, key: KeyLike) -> Any:
        """The JPEG or PNG files that a leaf of images is stored as, for a GPU decoder or an export. None is decoded.

        Args:
            key: A leaf whose codec is `jpeg` or `png`.

        Returns:
            A read-only `Leaf` of `bytes` in this handle's batch shape; for a single row, its bytes. A row that was
            never written has none.

        Raises:
            KeyError: The key is not there.
            TypeError: The leaf has another codec or none, or the rows are episodes, windows or parts of images.

        Example:
            >>> store = md.save("masks", {"mask": np.zeros((3, 8, 8), "uint8")}, codec="png")
            >>> [file[1:4] for file in store.encoded("mask")[[2, 0]]]
            [b'PNG', b'PNG']
        """
        return encoded_of(self._plan, as_key(key), self._selection)

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> KeysView[KeyLike]:
        """The names of the leaves and groups.

        Args:
            include_nested: Whether to go on into the groups.
            leaves_only: Whether to leave out the groups themselves.

        Returns:
            Strings for the top level, and tuples of strings for what is below it.

        Example:
            >>> store = md.save("steps", {"obs": np.zeros((3, 2)), "next": {"reward": [0.0, 0.5, 1.0]}})
            >>> list(store.keys()), list(store.keys(include_nested=True, leaves_only=True))
            (['obs', 'next'], ['obs', ('next', 'reward')])
        """
        names = _names(self._plan.tree, (), include_nested, leaves_only)
        return dict.fromkeys(name if len(name) > 1 else name[0] for name in names).keys()

    def values(self, include_nested: bool = False, leaves_only: bool = False) -> Iterator[Any]:
        """The leaves and groups, as `store[key]` gives them.

        Args:
            include_nested: Whether to go on into the groups.
            leaves_only: Whether to leave out the groups themselves.

        Returns:
            An iterator, in the order of `keys`.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> [leaf.tolist() for leaf in store.values()]
            [[0, 1, 2], [3, 4, 5]]
        """
        return (self[key] for key in self.keys(include_nested, leaves_only))

    def items(self, include_nested: bool = False, leaves_only: bool = False) -> Iterator[tuple[KeyLike, Any]]:
        """Each key with its leaf or group.

        Args:
            include_nested: Whether to go on into the groups.
            leaves_only: Whether to leave out the groups themselves.

        Returns:
            An iterator of `(key, store[key])`, in the order of `keys`.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> {key: leaf.tolist() for key, leaf in store.items()}
            {'x': [0, 1, 2], 'y': [3, 4, 5]}
        """
        return ((key, self[key]) for key in self.keys(include_nested, leaves_only))

    def select(self, *keys: KeyLike, strict: bool = True) -> Self:
        """A view of just these leaves and groups.

        Args:
            *keys: Strings, or tuples of strings.
            strict: If false, a key that is not there is ignored.

        Returns:
            A view of the same rows, whose reads touch only those leaves.

        Raises:
            KeyError: A key is not there, and `strict` is true.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> list(store.select("y")[[2, 0]].keys())
            ['y']
        """
        return type(self)(self._selected(keys, strict, True), self._rows)

    def exclude(self, *keys: KeyLike) -> Self:
        """A view without these leaves and groups.

        Args:
            *keys: Strings, or tuples of strings. One that is not there is ignored.

        Returns:
            A view of the same rows.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> list(store.exclude("y").keys())
            ['x']
        """
        return type(self)(self._selected(keys, False, False), self._rows)

    def subset(self, indices: Any) -> Self:
        """A view of the rows that `store[indices]` would copy. Nothing is read.

        Args:
            indices: An index array, a mask, or any other index of the batch dims.

        Returns:
            A view that writes through. Its leaves are `Leaf`s if an array or a mask picked the rows.

        Raises:
            IndexError: An index is out of range, or is not an index.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> store.subset([2, 0])["x"] = [7, 8]
            >>> store["x"].tolist()
            [8, 1, 7]
        """
        return type(self)(self._plan, self._selection.view(indices))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """A view with some batch dims as one.

        Args:
            start_dim: The first of the dims.
            end_dim: The last. One past the batch dims takes in leading row dims that all leaves share, even a first
                dim that varies. A negative one counts from the end of the batch dims.

        Returns:
            A view that writes through.

        Raises:
            IndexError: The dims are out of range or out of order.
            SchemaError: The leaves do not share the row dims.

        Example:
            >>> store = md.save("acts", {"hidden": np.zeros((5, 8, 2))})
            >>> store.flatten(0, 1).batch_size
            (40,)
        """
        plan, rows = self._plan, self._selection
        dims = len(rows.shape)
        start, end = (dim + max(dims, 1) if dim < 0 else dim for dim in map(operator.index, (start_dim, end_dim)))
        if not 0 <= start <= end or start >= max(dims, 1):
            raise IndexError(f"cannot flatten dims {start_dim} to {end_dim} of batch size {list(rows.shape)}")
        if end >= dims and end_dim >= 0:
            if start and any(field.varying_dims for field in plan.fields.values()):
                raise IndexError("flattening into a dim that varies must start at dim 0")
            fields = dict(zip(plan.keys, plan.fields.values(), strict=True))
            source, rows = flatten(plan.source, fields, rows, end + 1 - dims)
            plan = Plan(source, plan.backend_name, plan.prefix)
        return type(self)(plan, rows.flatten(start, min(end + 1, len(rows.shape))))

    def stack_keys(self, prefix: KeyLike, dim: int = 0) -> Self:
        """A view with sibling groups, or sibling leaves, as one more batch dim.

        Args:
            prefix: What their names start with, such as `"layer_"` or `("model", "layer_")`.
            dim: Where the new dim goes. Along it, the siblings are in natural order: `layer_2` before `layer_10`.

        Returns:
            A view that writes through. Groups keep their keys, and leaves come under the key `data`.

        Raises:
            KeyError: No key starts with `prefix`.
            SchemaError: The siblings differ in keys, dtypes or row shapes.

        Example:
            >>> store = md.save("acts", {"layer_0": [0, 1, 2], "layer_1": [3, 4, 5]})
            >>> store.stack_keys("layer_", dim=1)["data"].tolist()
            [[0, 3], [1, 4], [2, 5]]
        """
        joined = stack_siblings(self._plan, self._rows, as_key(prefix), dim)
        return type(self)(Plan(joined, self._plan.backend_name))

    def episodes(self, by: KeyLike | None = None, ends: Any = None) -> Self:
        """A view of these steps with a row for each episode: the inverse of `flatten(0, 1)`.

        With no argument they are the runs of the key `episode`; or else the members of a concat, the rows that were
        flattened, or those of an `EpisodeBuffer`. The edge of a member, or of the last batch dim, always ends one.

        Args:
            by: A key. Each run of equal values is an episode.
            ends: A key or a list of keys, of flags that are true at an episode's last step; a bool array of such flags;
                or the int offset after each episode. Steps after the last end are one more episode.

        Returns:
            A view that writes through, whose leaves have a first dim that varies. It does not grow with the store.

        Raises:
            ValueError: Nothing says where episodes end, or the offsets do not rise or are past the last step.
            KeyError: A key is not there.
            SchemaError: A key of `ends` does not hold flags.

        Example:
            >>> steps = md.save("steps", {"reward": [0, 1, 0, 0, 2], "done": [False, True, False, False, True]})
            >>> steps.episodes(ends="done")[1]["reward"].tolist()
            [0, 0, 2]
        """
        plan = self._plan
        return type(self)(Plan(episodes_of(plan, self._selection, by, ends), plan.backend_name))

    def windows(self, offsets: Any, *, stride: int = 1, edge: str | float | None = None) -> Self:
        """A view with a row for each anchor step, that has the steps at some offsets from it.

        A window stays inside its episode. If the rows are not episodes, it runs along the last batch dim.

        Args:
            offsets: An int `n` for `range(n)`, a list or range of ints, or a dict of those by key or group. Keys that
                the dict leaves out come at the anchor, with no time dim.
            stride: The steps from one anchor to the next, counted from the first anchor of each episode.
            edge: With None, only the anchors whose offsets all fit. Otherwise every anchor, and past the ends of an
                episode `"repeat"` gives its first or last step, and a number gives that number, or an empty text or
                variable row. Those steps are true in `("is_pad", *key)` for each key or group that `offsets` names,
                or in `is_pad` if it is not a dict.

        Returns:
            A read-only view with one batch dim, in order of episode and anchor.

        Raises:
            ValueError: There are steps, and no window fits in them.
            KeyError: `offsets` names a key that is not there.
            SchemaError: A leaf cannot hold the number `edge`, or the key `is_pad` is taken.

        Example:
            >>> steps = md.save("steps", {"x": [1, 2, 3, 4, 5], "episode": [0, 0, 0, 1, 1]})
            >>> batch = steps.episodes().windows({"x": [-1, 0]}, edge="repeat")[[2, 3]]
            >>> batch["x"].tolist(), batch["is_pad", "x"].tolist()
            ([[2, 3], [4, 4]], [[False, False], [True, False]])
        """
        plan = self._plan
        return type(self)(Plan(windows_of(plan, self._selection, offsets, stride, edge), plan.backend_name))

    def blocks(self, rows: int | None = None, *, evict: bool = False) -> Iterator[Self]:
        """Consecutive views along the first dim, for a pass over everything.

        Args:
            rows: The rows in each. By default, as many as make about 32 MiB.
            evict: Drop each from the page cache when the next is asked for, so that the pass pushes nothing else out.

        Returns:
            An iterator of views. A handle with no batch dim is one block.

        Raises:
            ValueError: `rows` is less than 1.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> [block["x"].tolist() for block in store.blocks(2)]
            [[0, 1], [2]]
        """
        if not self.batch_size:
            return iter([self])
        if rows is None:
            rows = max(BLOCK_BYTES * len(self) // max(self.nbytes, 1), 1)
        if operator.index(rows) < 1:
            raise ValueError(f"rows must be at least 1, not {rows}")
        whole, step = self[:], rows
        views = (whole[start : start + step] for start in range(0, len(whole), step))
        return _evicting(views) if evict else views

    def read(self, index: Any = ..., out: Any = None, pad: Any = None, *, padding_side: str = "right") -> Batch:
        """A copy of the rows at any index.

        Args:
            index: Anything that NumPy allows on the batch dims. By default, all rows.
            out: A batch of the same keys, shapes and dtypes, to fill and return. Variable leaves need `pad` for it.
            pad: A number, or a dict with one for each key, to pad variable leaves with, except text. Their true sizes
                go under `("sizes", *key)`.
            padding_side: `"right"` pads after the values of each row, and `"left"` before them, in every dim that
                varies.

        Returns:
            A TensorDict, or nested dicts of arrays with the NumPy backend.

        Raises:
            IndexError: The index is out of range, or is not an index.
            KeyError: `out`, or a dict given as `pad`, lacks a key.
            SchemaError: A value in `out` or `pad` does not fit its leaf.
            ValueError: `padding_side` is neither of the two, or is `"left"` with no `pad`.

        Example:
            >>> batch = md.save("texts", {"tokens": [[5, 6], [7], [8, 9, 10]]}).read([0, 1], pad=-1)
            >>> batch["tokens"].tolist(), batch["sizes", "tokens"].tolist()
            ([[5, 6], [7, -1]], [[2], [1]])
        """
        rows = self._selection
        if padding_side != "right":
            pad = padding_of(pad, padding_side)
        return self._plan.read(rows.select(index) if type(index) in _RUNS else rows.pick(index), out, pad)

    def to(self, device: Any) -> Batch:
        """A copy of everything, on a device.

        Args:
            device: A `torch.device`, or its name.

        Returns:
            A batch, as from `read`.

        Raises:
            ValueError: The backend is NumPy, and the device is not the CPU.

        Example:
            >>> md.save("steps", {"x": [0, 1, 2]}).to("cpu").device
            device(type='cpu')
        """
        return self._plan.backend.to_device(self.read(), device)

    def to_dict(self) -> dict[str, Any]:
        """The leaves in nested dicts. Nothing is copied.

        Returns:
            A dict for each group, with each leaf as `store[key]` gives it.

        Example:
            >>> store = md.save("steps", {"obs": np.zeros((3, 2)), "next": {"reward": [0.0, 0.5, 1.0]}})
            >>> store.to_dict()["next"]["reward"].tolist()
            [0.0, 0.5, 1.0]
        """
        plan, rows = self._plan, self._selection
        return get_backend("numpy").assemble(plan.tree, [leaf_of(leaf, rows) for leaf in plan.leaves], ())

    def as_tensordict(self) -> Any:
        """A TensorDict whose tensors are on the files. Nothing is copied.

        Returns:
            A locked TensorDict, whatever the backend.

        Raises:
            TypeError: A leaf is not one tensor, as when it is text, variable-length or compressed, or in a subset.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> store.as_tensordict()["x"][0] = 7
            >>> store["x"].tolist()
            [7, 1, 2]
        """
        plan = self._plan.with_backend("torch")
        leaves = [leaf_of(leaf, self._selection) for leaf in plan.leaves]
        for name, key, leaf in zip(plan.fields, plan.keys, leaves, strict=True):
            if isinstance(leaf, Leaf) or plan.fields[name].text or plan.source.is_coded(key):
                raise TypeError(f"{show(name)} is not one tensor on a file. Exclude it, or take a copy with read().")
        return plan.backend.assemble(plan.tree, leaves, self.batch_size).lock_()

    def _selected(self, keys: tuple[KeyLike, ...], strict: bool, keep: bool) -> Plan:
        plan = self._plan
        try:
            return plan.children[keys, strict, keep]
        except (KeyError, TypeError):  # the latter for what is no key, which `as_key` says better
            pass
        names = tuple(as_key(key) for key in keys if strict or as_key(key) in self)
        return plan.keep((keys, strict, keep), plan.select(names, keep))


def tables_of(view: View) -> list[Table]:
    """The stores and files under a handle, each once."""
    return list(dict.fromkeys(view._last_plan.source.tables()))


def _evicting(views: Iterator[V]) -> Iterator[V]:
    for view in views:
        yield view
        for piece in pieces(view.batch_size, BLOCK_ROWS):
            for extent in view._plan.extents(view._selection.pick(piece)):
                memory_map.evict(extent)


def _names(tree: Tree, path: Key, nested: bool, leaves_only: bool) -> Iterator[Key]:
    for name, at in tree.items():
        if isinstance(at, int) or not leaves_only:
            yield (*path, name)
        if nested and not isinstance(at, int):
            yield from _names(at, (*path, name), nested, leaves_only)
