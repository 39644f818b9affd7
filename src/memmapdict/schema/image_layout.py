"""Which fields are images, and where their channels are."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

Size = TypeVar("Size", bound=int | None)

#: For messages: the fields that each codec takes.
IMAGE_FIELDS = {
    "jpeg": "uint8 [H, W], [H, W, C] or [C, H, W], with 1 or 3 channels",
    "png": "uint8 [H, W], [H, W, C] with 1 to 4 channels or [C, H, W] with 1 or 3, and bool or uint16 [H, W]",
}


class ImageLayout(NamedTuple):
    channels: int
    #: The dim of a row that counts them, if it has one.
    channel_dim: int | None

    def shape(self, height: Size, width: Size) -> tuple[Size | int, ...]:
        if self.channel_dim is None:
            return height, width
        return (height, width, self.channels) if self.channel_dim else (self.channels, height, width)


def image_layout(codec: str, dtype: str, shape: tuple[int | None, ...]) -> ImageLayout | None:
    """None for rows that this codec cannot hold. Channels come first only where the last size cannot count them."""
    if len(shape) == 2:
        return ImageLayout(1, None) if dtype == "uint8" or (codec == "png" and dtype in ("bool", "uint16")) else None
    if len(shape) != 3 or dtype != "uint8":
        return None
    first, _, last = shape
    if last is not None and 1 <= last <= 4:
        return ImageLayout(last, 2) if codec == "png" or last in (1, 3) else None
    return ImageLayout(first, 0) if first is not None and first in (1, 3) else None
