"""Which leaves of a pass lose their padding. The first pass settles it, and every later one must agree."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from memmapdict.activations.module_names import is_under
from memmapdict.batch.casts import to_numpy
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import Shape
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import KeyLike, as_key, show

_NAME_THEM = "Name the leaves that the mask is for: md.record(..., masked=[...])."


def patterns_of(masked: KeyLike | Iterable[KeyLike] | None) -> list[Key] | None:
    return None if masked is None else [as_key(key) for key in ([masked] if isinstance(masked, str) else masked)]


class Mask:
    """One pass's `[batch, position]` mask.

    The leaves that take it are those that the user's `patterns` name; failing that, the `settled` ones of earlier
    passes; failing that, those whose shape leaves no doubt and that are not dense among the store's `known` fields.
    """

    def __init__(
        self, mask: Any, patterns: list[Key] | None, settled: frozenset[Key] | None, known: Mapping[Key, Field]
    ) -> None:
        array = to_numpy(mask, ("mask",))
        self.kept = array == 1
        if array.ndim != 2 or not (self.kept | (array == 0)).all():
            found = f"has shape {list(array.shape)}" if array.ndim != 2 else "has other values"
            raise SchemaError(
                f"a mask is [batch, position], with 1 or True to keep and 0 or False to drop. This {found}."
            )
        self._patterns, self._settled, self._known = patterns, settled, known
        self._positions: dict[torch.device, tuple[torch.Tensor, ...]] = {}
        #: The leaves that took the mask.
        self.taken: set[Key] = set()
        #: Whether a module's value took it, and the first of several dims that did not.
        self._fits_a_module, self._misfit = False, ""
        self._pairs: Mapping[Key, Key] = {}

    def pair(self, pairs: Mapping[Key, Key]) -> None:
        """Each of these leaves, if it has the positions, is masked if its partner was."""
        self._pairs = pairs

    def takes(self, key: Key, tensor: torch.Tensor, extra: bool) -> bool:
        """Whether this dense leaf is to be masked."""
        shape, wanted = tuple(tensor.shape), self._named(key)
        if self._pairs.get(key) in self.taken:
            wanted = shape[:2] == self.kept.shape
        elif wanted is None:
            field = self._known.get(key)
            wanted = shape[:2] == self.kept.shape and (field is None or 0 in field.varying_dims)
            if not extra:
                self._check_guess(key, shape, wanted, tensor.is_floating_point())
        elif wanted and shape[:2] != self.kept.shape:
            raise SchemaError(f"{show(key)} has shape {list(shape)}, and its mask has {list(self.kept.shape)}")
        if wanted:
            self.taken.add(key)
        return wanted

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        """The positions that are kept, of all rows end to end."""
        if tensor.device not in self._positions:
            self._positions[tensor.device] = tuple(torch.from_numpy(at).to(tensor.device) for at in self.kept.nonzero())
        return tensor[self._positions[tensor.device]]

    def split(self, kept: Any) -> list[Any]:
        """What `keep` gave, by row."""
        return np.split(kept, self.kept.sum(axis=1).cumsum())[:-1]

    def keep_nested(self, key: Key, rows: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """A nested tensor has lost its padding: at the end, as in `nn.TransformerEncoder`, or all that is masked."""
        mask = self.kept
        wanted = self._pairs.get(key) in self.taken or self._named(key) is not False
        if not wanted or len(rows) != len(mask) or not all(row.dim() for row in rows):
            return rows
        self.taken.add(key)
        self._fits_a_module = True
        if [len(row) for row in rows] == mask.sum(axis=1).tolist():
            return rows
        if any(len(row) > len(kept) or kept[len(row) :].any() for row, kept in zip(rows, mask, strict=True)):
            raise SchemaError(
                f"{show(key)} is a nested tensor whose rows do not have the positions that the mask keeps. "
                "A mask is True for real tokens, which is the opposite of a key_padding_mask."
            )
        return [row[torch.from_numpy(kept[: len(row)])] for row, kept in zip(rows, mask, strict=True)]

    def check_used(self) -> None:
        """At the end of the pass."""
        shape = list(self.kept.shape)
        for pattern in self._patterns or ():
            if not any(is_under(key, pattern) for key in self.taken):
                raise SchemaError(f"`masked` has {show(pattern)}, which names no leaf of this pass")
        if not self.taken:
            raise SchemaError(
                f"the mask has shape {shape}, and no leaf that varies in length starts with that. "
                "Give a mask in every pass of a recording, or in none."
            )
        if self._misfit and not self._fits_a_module:
            raise SchemaError(
                f"the mask has shape {shape}, which fits only extras: {self._misfit} and would keep its padding. "
                f"Give the mask of what the model sees. If that is as you mean it: {_NAME_THEM}"
            )

    def _named(self, key: Key) -> bool | None:
        if self._patterns is not None:
            return any(is_under(key, pattern) for pattern in self._patterns)
        return None if self._settled is None else key in self._settled

    def _check_guess(self, key: Key, shape: Shape, fits: bool, floats: bool) -> None:
        """A pooled vector's features, or an attention map's heads, may happen to be as many as the positions."""
        if fits and (shape[1] in shape[2:] or (len(shape) == 2 and floats)):
            raise SchemaError(
                f"{show(key)} has shape {list(shape)}, which does not tell whether its second dim is the mask's "
                f"positions. {_NAME_THEM}"
            )
        self._fits_a_module |= fits
        if not fits and len(shape) > 2:
            self._misfit = self._misfit or f"{show(key)} has shape {list(shape)}"
