"""Warnings that the rows of a pass are not its samples. Shapes cannot prove that, so these are no errors."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import nn

from memmapdict.activations.capture import Pass, tensors_in
from memmapdict.errors import SchemaError, warn
from memmapdict.kernels.types import Shape
from memmapdict.schema import Key
from memmapdict.schema.keys import show

_SEQUENCE_MODULES = (
    nn.RNNBase,
    nn.MultiheadAttention,
    nn.Transformer,
    nn.TransformerEncoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoder,
    nn.TransformerDecoderLayer,
)


def is_sequence_first(module: nn.Module) -> bool:
    """Whether it is one of torch's that says so. Another module may well transpose for its children."""
    return isinstance(module, _SEQUENCE_MODULES) and not all(
        getattr(part, "batch_first", True) for part in module.modules()
    )


def shapes_in(value: Any) -> list[Shape]:
    """The shapes of its tensors that have dims. Of a nested one, only the first dim."""
    with contextlib.suppress(SchemaError):  # too much to walk, as a long list of numbers is
        tensors = [tensor for _, tensor in tensors_in((), value) if tensor.dim()]
        return [(tensor.size(0),) if tensor.is_nested else tuple(tensor.shape) for tensor in tensors]
    return []


def warn_if_not_batch_first(rows: Pass, sequence_first: set[Key]) -> bool:
    """Returns whether it warned. The batch is the first dim of the model's first input.

    A transform that changes the first dim is trusted, as is a first dim of `batch * position`.
    """
    sizes = rows.input_sizes
    for key, shapes in rows.ran.items():
        for shape in shapes:
            if shape[0] != rows.count:
                continue
            if key in sequence_first and len(shape) == 3 and shape[0] != shape[1]:
                why = "its module has batch_first=False"
            elif sizes and _is_not_batch(shape, sizes):
                why = f"the model's input has a batch of {sizes[0]:,}"
            else:
                continue
            warn(
                f"{show(key)} has shape {list(shape)}, and {why}, so its {rows.count:,} rows are not the samples. Put "
                "the batch first with transform=, as `value.transpose(0, 1)` does for a sequence-first tensor."
            )
            return True
    return False


def warn_unless_counted(rows: Pass) -> None:
    """A module that sees `[batch * position, width]` makes a row of each token, and a resume by rows skips data."""
    sizes = rows.input_sizes
    if sizes and rows.count not in sizes:
        warn(
            f"this pass made {rows.count:,} rows of an input whose first dim is {sizes[0]:,}, so len(recorder) may not "
            "be the place to resume in your data. Reshape the values with transform=, so that a row is a sample."
        )


def _is_not_batch(shape: Shape, sizes: list[int]) -> bool:
    batch = sizes[0]
    if shape[0] == batch or not batch:
        return False
    return (len(shape) > 2 and shape[1] == batch) or (shape[0] not in sizes and shape[0] % batch > 0)
