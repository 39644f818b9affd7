"""A codec: how each row of a leaf is compressed."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Codec:
    """An option that is None has its default."""

    name: str
    level: int | None = None
    quality: int | None = None
    #: Whether zstd is given the bytes of equal rank together.
    shuffle: bool | None = None

    @property
    def for_images(self) -> bool:
        return self.name in ("jpeg", "png")


#: Rows as they are, in the files of a compressed leaf. That is how a ring keeps those that have no `max_shape`.
RAW = Codec("raw")
