"""The image codecs, against Pillow."""

import math
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile
from support.images import file_of, jpeg, picture, png, seen

import memmapdict as md
from memmapdict.compression import images, pixels
from memmapdict.compression.image_headers import BadImage
from memmapdict.compression.rows import BYTES, CHECKSUM, SIZES, BadRow, Decoding, checksum
from memmapdict.schema import Field
from memmapdict.schema.codec import Codec

ANY = (None, None)


def field_of(shape=(*ANY, 3), codec="jpeg", dtype="uint8", **options):
    return Field(dtype, shape, codec=Codec(codec, **options))


def decoded(field, data, entries):
    """The rows, each of which is decoded between bytes that must stay as they are."""
    shapes = [tuple(size or sizes.pop(0) for size in field.shape) for sizes in entries[:, SIZES:].tolist()]
    counts = np.array([math.prod(shape) * field.numpy.itemsize for shape in shapes], np.int64)
    stops = (counts + 8).cumsum()
    out = np.full(stops[-1] + 8, 0xA5, np.uint8)
    decoding = Decoding(field, data, entries, out, stops - counts)
    images.decode([decoding])
    images.check(decoding._replace(out=None))
    assert all((out[stop : stop + 8] == 0xA5).all() for stop in (0, *stops))
    return [
        out[stop - count : stop].view(field.numpy).reshape(shape)
        for stop, count, shape in zip(stops, counts, shapes, strict=True)
    ]


def through(field, file):
    data, entries = images.pack(field, [file])
    assert data.tobytes() == file
    return decoded(field, data, entries)[0]


def unchecked(file, *sizes):
    return np.frombuffer(file, np.uint8), np.array([[0, len(file), checksum(file), *sizes]])


def with_png_header(file, width, height, bits, colours):
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, bits, colours, 0, 0, 0)
    return file[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + file[33:]


def with_jpeg_frame(file, height, width, bits=8):
    at = file.index(b"\xff\xc0") + 4
    return file[:at] + struct.pack(">BHH", bits, height, width) + file[at + 5 :]


def ycck():
    file = bytearray(jpeg(mode="CMYK"))
    file[file.index(b"Adobe") + 11] = 2
    return bytes(file)


def see_through(mode):
    image = picture(mode=mode)
    image.putalpha(picture(mode="L", seed=1))
    return file_of(image, "PNG")


DEEP = np.random.default_rng(0).integers(0, 1 << 16, (20, 28), np.uint16)
COLOUR = {
    "plain": jpeg(),
    "one pixel": jpeg(1, 1),
    "4:4:4": jpeg(subsampling=0),
    "4:2:2": jpeg(17, 31, subsampling=1),
    "progressive": jpeg(progressive=True),
    "grey": jpeg(mode="L"),
    "CMYK": jpeg(mode="CMYK"),
    "YCCK": ycck(),
    "CMYK, subsampled and turned": jpeg(mode="CMYK", subsampling=2, orientation=6),
    "stray bytes in the header": jpeg()[:20] + b"\0\1\xff" + jpeg()[20:],
    "stray bytes before the end": jpeg()[:-2] + b"0123456789abcdef\xff\xd9",
    "bytes after the end": jpeg() + b"more",
    "two pictures": file_of(picture(), "MPO", save_all=True, append_images=[picture(seed=1)]),
    "png": png(),
    "grey png": png(mode="L"),
    "palette": png(mode="P"),
    "one bit": png(mode="1"),
    "opaque alpha": png(mode="RGBA"),
}


@pytest.fixture(autouse=True)
def threads():
    md.set_threads(3)
    yield
    md.set_threads(None)


@pytest.mark.parametrize("codec", ["jpeg", "png"])
@pytest.mark.parametrize("name", COLOUR)
def test_files_give_the_colours_of_pillow(codec, name):
    file = COLOUR[name]
    assert np.array_equal(through(field_of(codec=codec), file), seen(file))
    assert np.array_equal(through(field_of((3, *ANY), codec), file), seen(file).transpose(2, 0, 1))


@pytest.mark.parametrize("make", [jpeg, png])
@pytest.mark.parametrize("orientation", range(1, 10))
def test_exif_turns_the_picture_and_its_sizes(make, orientation):
    file = make(orientation=orientation)
    assert images.describe(file)[2] == seen(file).shape
    assert np.array_equal(through(field_of(), file), seen(file))


@pytest.mark.parametrize("order", "<>")
def test_exif_in_either_byte_order_or_broken(order):
    exif = (
        b"Exif\0\0"
        + (b"II" if order == "<" else b"MM")
        + struct.pack(f"{order}HIHHHIHHI", 42, 8, 1, 274, 3, 1, 6, 0, 0)
    )
    assert images.describe(jpeg(exif=exif))[2] == (28, 20, 3)
    assert images.describe(jpeg(exif=exif[:20]))[2] == (20, 28, 3)


@pytest.mark.parametrize(
    ("file", "dtype", "shape", "mode"),
    [
        (jpeg(mode="L"), "uint8", ANY, "L"),
        (jpeg(mode="L"), "uint8", (20, 28, 1), "L"),
        (jpeg(mode="L"), "uint8", (1, 20, None), "L"),
        (jpeg(mode="L"), "uint16", ANY, "L"),
        (jpeg(), "uint8", (*ANY, 4), "RGBA"),
        (png(mode="P"), "uint8", ANY, None),
        (png(mode="P", transparency=0), "uint8", ANY, None),
        (png(mode="P", transparency=bytes(range(200))), "uint8", (*ANY, 4), "RGBA"),
        (png(mode="1"), "uint8", ANY, "L"),
        (png(mode="1"), "bool", ANY, "L"),
        (png(mode="L"), "uint8", (*ANY, 2), "LA"),
        (see_through("L"), "uint8", (*ANY, 2), "LA"),
        (see_through("RGB"), "uint8", (*ANY, 4), "RGBA"),
        (file_of(Image.fromarray(DEEP), "PNG"), "uint16", ANY, None),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else str(value),
)
def test_other_kinds_of_field(file, dtype, shape, mode):
    found = through(field_of(shape, "png", dtype), file)
    assert found.tobytes() == seen(file, mode).astype(dtype).tobytes()


REFUSED = {
    "in colour, and the field is grey": (jpeg(), field_of(ANY)),
    "transparent pixels.*4 channels": (see_through("RGB"), field_of()),
    "transparent pixels.*2 channels": (see_through("L"), field_of(ANY)),
    "transparent pixels, and": (png(mode="P", transparency=bytes(256)), field_of()),
    "16-bit L, and the field holds uint8": (file_of(Image.fromarray(DEEP), "PNG"), field_of(ANY)),
    "8-bit L, and the field holds bool": (png(mode="L"), field_of(ANY, "png", "bool")),
    "16-bit RGB.*pass the array": (with_png_header(png(), 28, 20, 16, 2), field_of()),
    "JPEG of 12 bits": (with_jpeg_frame(jpeg(), 20, 28, 12), field_of()),
    "WebP.*pass the array": (file_of(picture(), "WEBP"), field_of()),
    "GIF.*pass the array": (file_of(picture(), "GIF"), field_of()),
    "animated": (png(save_all=True, append_images=[picture(seed=1)]), field_of()),
    "starts with b'<html>": (b"<html>Not found", field_of()),
    "it is empty": (b"", field_of()),
    "premature end of data": (jpeg()[:-60] + b"\xff\xd9", field_of()),
    "damaged": (png()[:-17] + bytes([png()[-17] ^ 1]) + png()[-16:], field_of()),
    "limit is 268,435,456": (with_png_header(png(), 1 << 30, 1 << 30, 8, 2), field_of()),
    "bytes cannot hold": (with_jpeg_frame(jpeg(), 16000, 16000), field_of()),
    r"shape \[28, 20, 3\], and the field is uint8\[20, 28, 3\]": (jpeg(orientation=8), field_of((20, 28, 3))),
    "past the field's max_shape": (jpeg(), Field("uint8", (*ANY, 3), (20, 27, 3), codec=Codec("jpeg"))),
    "at most 65,500. Use png": (np.zeros((1, 65_501), np.uint8), field_of(ANY)),
    "it is float64": (np.zeros((2, 2)), field_of(ANY)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_does_not_fit_is_refused(message):
    item, field = REFUSED[message]
    good = np.zeros([size or 1 for size in field.shape], field.numpy)
    with pytest.raises(BadImage, match=message) as caught:
        images.pack(field, [good, item, item])
    assert caught.value.row == 1


@pytest.mark.parametrize("name", ["plain", "progressive", "CMYK", "png"])
def test_a_cut_anywhere_is_refused_whatever_pillow_was_told(name, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    file = COLOUR[name]
    for size in range(8, len(file) - 4, 7):
        with pytest.raises(BadImage, match="cut off"):
            images.pack(field_of(), [file[:size]])


@pytest.mark.parametrize("name", ["plain", "progressive", "palette", "CMYK, subsampled and turned"])
def test_a_changed_file_that_is_taken_can_be_read(name):
    random, taken = np.random.default_rng(0), 0
    for _ in range(150):
        file = bytearray(COLOUR[name] + bytes(100))
        file[random.integers(len(file))] = random.integers(256)
        try:
            packed = images.pack(field_of(), [bytes(file)])
        except BadImage:
            continue
        taken += len(decoded(field_of(), *packed))
    assert 0 < taken < 150


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("uint8", (*ANY, channels)) for channels in (1, 2, 3, 4)]
    + [("uint8", (3, *ANY)), ("uint8", (1, 9, 7)), ("uint8", (None, 5)), ("bool", ANY), ("uint16", ANY)],
)
def test_png_is_exact(dtype, shape):
    field, random = field_of(shape, "png", dtype), np.random.default_rng(0)
    sizes = np.array([[70, 130], [0, 4], [1, 1], [3, 200]])[:, : len(field.varying_dims)]
    shapes = [[size or own.pop(0) for size in shape] for own in sizes.tolist()]
    rows = [random.integers(0, 2 if dtype == "bool" else np.iinfo(dtype).max + 1, one).astype(dtype) for one in shapes]
    data, entries = images.encode(field, b"".join(row.tobytes() for row in rows), sizes)
    assert np.array_equal(entries[:, SIZES:], sizes)
    assert [row.tobytes() for row in decoded(field, data, entries)] == [row.tobytes() for row in rows]


@pytest.mark.parametrize(("mode", "quality", "subsampling"), [("RGB", None, 2), ("RGB", 95, 0), ("L", 50, 0)])
def test_jpeg_loses_as_much_as_with_pillow(mode, quality, subsampling):
    rows = np.stack([picture(96, 96, mode, seed) for seed in range(4)])
    field = field_of(rows.shape[1:], quality=quality)
    found = decoded(field, *images.encode(field, rows, np.empty((4, 0), np.int64)))
    files = [jpeg(96, 96, mode, seed, quality=quality or 90, subsampling=subsampling) for seed in range(4)]
    ours, theirs = (np.abs(rows.astype(int) - back).mean() for back in (found, [seen(file, mode) for file in files]))
    assert ours == pytest.approx(theirs, rel=0.15)


def test_a_repeated_row_is_decoded_once_and_no_bytes_are_zeros(monkeypatch):
    field, files = field_of((64, 64, 3)), [jpeg(64, 64, seed=seed) for seed in (0, 1, 0, 0)]
    data, entries = images.pack(field, files)
    entries = np.concatenate([entries, np.zeros((1, SIZES), np.int64)])
    outs, calls, decode = np.ones((2, 5, 64, 64, 3), np.uint8), [], pixels.decode
    monkeypatch.setattr(pixels, "decode", lambda *given: calls.append(decode(*given)))
    images.decode([Decoding(field, data, entries, out) for out in outs])
    assert len(calls) == 2
    assert (outs[:, :4] == [seen(file) for file in files]).all()
    assert not outs[:, 4].any()
    data[-10] ^= 1
    with pytest.raises(BadRow, match="checksum"):
        images.decode([Decoding(field, data, entries, outs[0])])


@pytest.mark.parametrize("row", [1, 2])
@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        (CHECKSUM, 1, "checksum"),
        (BYTES, 1 << 40, "claims"),
        (SIZES, -1, "header has the shape"),
        (SIZES, -99, "claims"),
    ],
)
def test_a_wrong_entry_is_a_bad_row(row, column, change, message):
    data, entries = images.pack(field_of(), [jpeg(64, 64), png(64, 64), jpeg(64, 64)])
    entries[row, column] += change
    decoding = Decoding(field_of(), data, entries, np.empty((3, 64, 64, 3), np.uint8))
    for call in (images.check, lambda one: images.decode([one])):
        with pytest.raises(BadRow, match=message) as caught:
            call(decoding)
        assert caught.value.row == row


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "no bytes"),
        (jpeg()[:-40], "cut off"),
        (with_jpeg_frame(jpeg(), 60_000, 60_000), "limit"),
        (b"GIF89a", "GIF"),
    ],
    ids=["empty", "cut", "huge", "GIF"],
)
def test_a_bad_file_with_a_right_checksum_is_a_bad_row(file, message):
    with pytest.raises(BadRow, match=message):
        decoded(field_of(), *unchecked(file, 20, 28))


def test_a_row_that_has_no_room_is_not_written():
    out = np.zeros(20 * 28 * 3, np.uint8)
    with pytest.raises(BadRow, match="no room"):
        images.decode([Decoding(field_of(), *unchecked(jpeg(), 20, 28), out[:-1])])
    assert not out.any()


def test_describe():
    assert images.describe(jpeg(mode="CMYK")) == ("jpeg", "uint8", (20, 28, 3))
    assert images.describe(png(mode="P")) == ("png", "uint8", (20, 28))
    assert images.describe(png(mode="1")) == ("png", "bool", (20, 28))
    assert images.describe(see_through("L")) == ("png", "uint8", (20, 28, 2))


@pytest.fixture
def without(monkeypatch):
    def remove(module):
        monkeypatch.setitem(sys.modules, module, None)
        pixels._library.cache_clear()

    yield remove
    pixels._library.cache_clear()


def test_a_missing_library_names_its_extra(without):
    without("simplejpeg")
    with pytest.raises(ImportError, match=r"needs simplejpeg: pip install 'memmapdict\[jpeg\]'"):
        images.require(field_of())
    assert np.array_equal(through(field_of(codec="png"), jpeg()), seen(jpeg()))
    without("PIL.PngImagePlugin")
    with pytest.raises(ImportError, match=r"needs Pillow: pip install 'memmapdict\[png\]'"):
        images.require(field_of(codec="png"))


def test_threads_serve_a_forked_child_and_an_exiting_python():
    code = """if True:
        import atexit, os, sys, threading
        import memmapdict as md
        from memmapdict.compression import images
        from memmapdict.compression.parallel import for_each
        assert not {"PIL", "simplejpeg"} & set(sys.modules)
        md.set_threads(2)
        meet = threading.Barrier(2, timeout=30).wait
        for_each(lambda number: meet(), 2)
        if not os.fork():
            os._exit(sum(for_each(lambda number: meet(), 2)))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        atexit.register(lambda: print(for_each(str, 3)))
    """
    command = [sys.executable, "-W", "ignore", "-c", code]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stdout == "1\n['0', '1', '2']\n"
