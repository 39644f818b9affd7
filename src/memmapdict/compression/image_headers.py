"""What a JPEG or a PNG file says of itself, and whether that fits a field. No decoder is needed, or trusted yet."""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

from memmapdict.errors import SchemaError
from memmapdict.schema import Field
from memmapdict.schema.image_layout import ImageLayout, image_layout

Bytes = bytes | memoryview

#: That of 16,384 by 16,384.
MOST_PIXELS = 1 << 28
#: libjpeg's limit.
LONGEST_JPEG_SIDE = 65_500
AS_ARRAY = "Decode it, and pass the array."

_PNG = b"\x89PNG\r\n\x1a\n"
#: Pillow's name for each of PNG's colour types, and for each count of JPEG's components.
_PNG_MODES = {0: "L", 2: "RGB", 3: "P", 4: "LA", 6: "RGBA"}
_JPEG_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_BARE_MARKERS = frozenset({0x01, *range(0xD0, 0xD9)})
_SCAN_MARKER, _EXIF_MARKER, _ORIENTATION_TAG = 0xDA, 0xE1, 0x0112
_OTHER_FORMATS = {
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM....\0\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftypavi[fs]",
    "HEIF": rb"....ftyp(hei|mif1)",
    "JPEG 2000": rb"....jP  |\xff\x4f\xff\x51",
    "JPEG XL": rb"....JXL |\xff\x0a",
}


class BadImage(SchemaError):
    """An image cannot be stored or decoded. `problem` starts with "it", and `row` says which of several it is."""

    row = 0


class Header(NamedTuple):
    codec: str
    #: As the picture is seen: after the turn that `orientation` asks for.
    height: int
    width: int
    #: L, LA, P, RGB, RGBA or CMYK, as in Pillow.
    mode: str
    bits: int
    #: EXIF's, from 1 to 8.
    orientation: int

    @property
    def dtype(self) -> str:
        return {1: "bool", 16: "uint16"}.get(self.bits, "uint8") if self.mode == "L" else "uint8"

    @property
    def channels(self) -> int:
        """A palette's indices are one, and CMYK is read as RGB."""
        return 3 if self.mode == "CMYK" else len(self.mode)


def read_header(data: Bytes) -> Header:
    """Raises `BadImage` for anything but one still JPEG or PNG picture of a size that can be believed."""
    try:
        if codec_of(data) == "jpeg":
            header, most = _jpeg_header(data), len(data) * 2048  # the smallest block takes a bit
        else:
            header, most = _png_header(data), len(data) * 8 * 1032  # deflate does no better
    except (IndexError, struct.error):
        raise BadImage("it is cut off") from None
    check_sides(header.codec, header.height, header.width)
    if not 0 < header.height * header.width <= most:
        raise BadImage(f"it claims {header.height:,} by {header.width:,} pixels, which {len(data):,} bytes cannot hold")
    if header.bits > 8 and header.dtype != "uint16":
        raise BadImage(f"it is {header.bits}-bit {header.mode}, which cannot be decoded exactly", advice=AS_ARRAY)
    return header._replace(height=header.width, width=header.height) if header.orientation > 4 else header


def check_sides(codec: str, height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise BadImage(f"it has {height:,} by {width:,} pixels, and the limit is {MOST_PIXELS:,} in all")
    if codec == "jpeg" and height * width and max(height, width) > LONGEST_JPEG_SIDE:
        problem = f"it has {height:,} by {width:,} pixels, and a side of a JPEG has at most {LONGEST_JPEG_SIDE:,}"
        raise BadImage(problem, advice="Use png.")


def layout_of(field: Field) -> ImageLayout:
    layout = image_layout("png", field.dtype, field.shape)
    if layout is None:
        raise SchemaError(f"a row of {field} is no image")
    return layout


def shape_in(header: Header, dtype: str, layout: ImageLayout) -> tuple[int, ...]:
    """The shape of the picture as a row with this dtype and layout. Raises `BadImage` if values would be lost."""
    channels = layout.channels
    if channels < 3 and (header.channels > 2 or (header.mode, channels) == ("P", 2)):
        raise BadImage("it is in colour, and the field is grey", advice="Give the field 3 channels, or pass an array.")
    if header.dtype != dtype and (header.dtype == "uint16" or dtype == "bool"):
        raise BadImage(f"it is {header.bits}-bit {header.mode}, and the field holds {dtype}", advice=AS_ARRAY)
    return layout.shape(header.height, header.width)


def codec_of(data: Bytes) -> str:
    """By the signature, for which 16 bytes are enough."""
    if data[:2] == b"\xff\xd8":
        return "jpeg"
    if data[:8] == _PNG:
        return "png"
    start = bytes(data[:16])
    for name, signature in _OTHER_FORMATS.items():
        if re.match(signature, start, re.DOTALL):
            raise BadImage(f"it is in the {name} format, and only JPEG and PNG are kept as they are", advice=AS_ARRAY)
    raise BadImage(f"it is no JPEG or PNG file: it starts with {start!r}" if start else "it is empty")


def _jpeg_header(data: Bytes) -> Header:
    at, frame, orientation = 2, None, 0
    while (marker := data[at + 1]) != _SCAN_MARKER or data[at] != 0xFF:
        if data[at] != 0xFF or marker in (0x00, 0xFF) or marker in _BARE_MARKERS:  # decoders pass over these too
            at += 1
            continue
        stop = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker in _FRAME_MARKERS:
            frame = frame or struct.unpack_from(">BHHB", data, at + 4)
        elif marker == _EXIF_MARKER and not orientation and data[at + 4 : at + 10] == b"Exif\0\0":
            orientation = _orientation(data[at + 10 : stop])
        at = stop
    if frame is None or frame[3] not in _JPEG_MODES or frame[0] != 8:
        if frame and frame[0] in (12, 16):
            raise BadImage(f"it is a JPEG of {frame[0]} bits, and only those of 8 can be decoded", advice=AS_ARRAY)
        raise BadImage("its JPEG header is not valid")
    return Header("jpeg", frame[1], frame[2], _JPEG_MODES[frame[3]], 8, orientation or 1)


def _png_header(data: Bytes) -> Header:
    """Every chunk is visited: EXIF may come last, and so a cut is found too."""
    kind, width, height, bits, colours = struct.unpack_from(">4sIIBB", data, 12)
    if kind != b"IHDR" or colours not in _PNG_MODES or bits not in (1, 2, 4, 8, 16):
        raise BadImage("its PNG header is not valid")
    at, orientation = len(_PNG), 1
    while kind != b"IEND":
        size, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"acTL" and struct.unpack_from(">I", data, at + 8)[0] > 1:
            raise BadImage("it is an animated PNG", advice="Decode the frame that you want, and pass the array.")
        if kind == b"eXIf":
            orientation = _orientation(bytes(data[at + 8 : at + 8 + size]).removeprefix(b"Exif\0\0"))
        at += size + 12
    return Header("png", height, width, _PNG_MODES[colours], bits, orientation)


def _orientation(exif: Bytes) -> int:
    """EXIF that is broken turns nothing, as in a viewer."""
    order = "<" if exif[:2] == b"II" else ">"
    try:
        [start] = struct.unpack_from(f"{order}I", exif, 4)
        [count] = struct.unpack_from(f"{order}H", exif, start)
        for at in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", exif, at)
            if tag == _ORIENTATION_TAG:
                [value] = struct.unpack_from(order + ("I" if kind == 4 else "H"), exif, at + 8)
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1
