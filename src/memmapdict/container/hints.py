"""What type checkers and editors know of a handle. At run time these are stand-ins, so that torch is not imported."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from types import EllipsisType

    import numpy as np
    import torch
    from tensordict import TensorDict

    class TensorDictOrDict(TensorDict, Any):  # type: ignore[misc]
        """A handle's type does not tell its backend, so a batch must also pass for a dict of arrays."""

        def get(self, *args: Any, **kwargs: Any) -> Any: ...
        def keys(self, *args: Any, **kwargs: Any) -> Any: ...
        def values(self, *args: Any, **kwargs: Any) -> Any: ...
        def items(self, *args: Any, **kwargs: Any) -> Any: ...

    #: With `Any`, a variable that was given a batch can be given what a transform makes of it.
    Batch: TypeAlias = TensorDictOrDict | Any
    #: torch takes anything with `__getitem__`, but its annotations ask for this class.
    Dataset: TypeAlias = torch.utils.data.Dataset[Any]
    _Entry: TypeAlias = int | np.integer[Any] | slice | EllipsisType | None
    #: The indices that give a view, and those that give a copy.
    BasicIndex: TypeAlias = _Entry | tuple[_Entry, ...]
    Positions: TypeAlias = list[Any] | np.ndarray[Any, Any] | torch.Tensor
else:
    Batch = BasicIndex = Positions = Any
    Dataset = object
