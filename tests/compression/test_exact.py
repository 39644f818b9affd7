"""The codecs zstd and raw, on both kinds of kernels."""

import pickle
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zstandard
from support.coders import coded, game_frames, no_sizes
from support.kernels import frozen, in_child, ints

from memmapdict import kernels
from memmapdict.compression import raw, zstd, zstd_library
from memmapdict.compression.row_by_row import RowCoder
from memmapdict.compression.rows import BYTES, CHECKSUM, SIZES, START, BadRow, Decoding, checksum
from memmapdict.compression.zstd_frames import FrameCoder
from memmapdict.kernels import _native, threads
from memmapdict.schema.dtypes import EXTENDED, PLAIN

FRAME, BLOB = coded("uint8", (32, 32)), coded("uint8", (None,))
FRAMES = game_frames(300)
CODERS = {"zstd": zstd, "raw": raw}
both_codecs = pytest.mark.parametrize("name", CODERS)


def use(monkeypatch, kind):
    frames = _native.RowCoder(zstd_library.address_of) if kind == "native" else FrameCoder()
    monkeypatch.setattr(zstd, "_kernel", lambda: frames)
    monkeypatch.setattr(raw, "_kernel", _native.RowCoder() if kind == "native" else RowCoder())
    monkeypatch.setattr(threads._policy, "chosen", 4)


@pytest.fixture(params=["native", "python"])
def kind(request, monkeypatch):
    use(monkeypatch, request.param)
    return request.param


@pytest.fixture(scope="module")
def dictionaries():
    return [zstd.Trainer(FRAME, 300).offer(game_frames(300, seed), no_sizes(300)) for seed in range(2)]


def decoded(field, data, entries, size, dictionary=None):
    decoding = Decoding(field, data, entries, np.full(size, 7, np.uint8), None, dictionary)
    CODERS[field.codec.name].decode([decoding])
    CODERS[field.codec.name].check(decoding._replace(out=None))
    return decoding.out.tobytes()


def round_trips(field, values, sizes, dictionary=None):
    data, entries = CODERS[field.codec.name].encode(field, values, sizes, dictionary)
    assert (data.dtype, data.shape) == (np.uint8, (entries[:, BYTES].sum(),))
    assert np.array_equal(entries[:, START], entries[:, BYTES].cumsum() - entries[:, BYTES])
    assert np.array_equal(entries[:, SIZES:], sizes)
    plain = values if isinstance(values, bytes) else values.tobytes()
    return decoded(field, data, entries, len(plain), dictionary) == plain


def rows_of(data, entries):
    return [data[start : start + length].tobytes() for start, length in entries[:, :CHECKSUM]]


def joined(rows, *sizes):
    """These bytes as rows, with checksums that match them."""
    entries = np.array([[0, len(row), checksum(row), *sizes] for row in rows], np.int64)
    return np.frombuffer(b"".join(rows), np.uint8).copy(), entries


def failure(*arguments):
    with pytest.raises(BadRow) as caught:
        decoded(*arguments)
    return caught.value.row, caught.value.problem


@pytest.mark.parametrize("options", [{"name": "raw"}, {"shuffle": False}, {"shuffle": True}], ids=str)
def test_every_dtype_comes_back(kind, options):
    rng = np.random.default_rng(0)
    sizes = ints([3, 1], [0, 9], [17, 8], [1, 1], [4, 0], [40, 33])
    for dtype in (*PLAIN, *EXTENDED):
        fixed, varying = coded(dtype, (131,), **options), coded(dtype, (None, 2, None), **options)
        values = rng.integers(0, 4, 2 * sizes.prod(axis=1).sum() * fixed._itemsize, np.uint8).view(fixed.numpy)
        assert round_trips(fixed, frozen(values[: 5 * 131].reshape(5, 131)), no_sizes(5))
        assert round_trips(varying, values, np.asfortranarray(sizes))
        assert round_trips(coded(dtype, (), **options), values[:1].reshape(()), no_sizes(1))
    assert round_trips(coded("str", (), **options), "déjà vu".encode(), ints([6], [0], [3]))


@both_codecs
def test_rows_of_no_bytes(kind, name):
    assert round_trips(coded("float32", (3,), name), b"", no_sizes(0))
    assert round_trips(coded("float32", (0,), name), b"", no_sizes(4))
    assert not CODERS[name].encode(coded("bytes", (), name), b"", ints([0], [0]))[1].any()
    assert decoded(coded("float32", (3,), name), *joined([b"", b""]), 24) == bytes(24)
    assert "not of the size" in failure(coded("uint8", (None,), name), *joined([b""], 5), 5)[1]


@pytest.mark.parametrize("level", [-5, 1, 19])
def test_levels(kind, level):
    values = np.random.default_rng(0).zipf(1.5, 20000).astype(np.uint8)
    assert round_trips(coded("uint8", (None,), level=level), values, ints([20000]))
    ours, _ = zstd.encode(coded("uint8", (None,), level=level), values, ints([20000]))
    assert len(ours) == len(zstandard.compress(values, level))


@both_codecs
def test_large_rows_that_do_not_compress_take_little_more_memory_than_they_have(kind, name):
    values = np.random.default_rng(0).bytes(3 << 20)
    tracemalloc.start()
    CODERS[name].encode(coded("float64", (1 << 15,), name), values, no_sizes(12))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.6 * len(values)
    assert round_trips(coded("float64", (1 << 15,), name), values, no_sizes(12))


def test_the_checksum_is_xxhashs(kind):
    lengths = [*range(130), 1000, 4099]
    values = np.random.default_rng(0).bytes(sum(lengths))
    data, entries = raw.encode(coded("bytes", (), "raw"), values, ints(*lengths)[:, None])
    assert data.tobytes() == values
    assert entries[:, CHECKSUM].tolist() == [checksum(row) for row in rows_of(data, entries)]


def test_a_row_is_a_frame_with_its_size_and_dictionary(kind, dictionaries):
    for dictionary, number in (None, 0), (dictionaries[0], dictionaries[0].number):
        header = zstandard.get_frame_parameters(zstd.encode(FRAME, FRAMES[0], no_sizes(1), dictionary)[0].tobytes())
        assert (header.content_size, header.dict_id, header.has_checksum) == (1024, number, False)


def test_floats_are_shuffled_and_smaller_for_it(kind):
    values = np.random.default_rng(0).standard_normal(768).astype(np.float32)
    data, _ = zstd.encode(coded("float32", (768,)), values, no_sizes(1))
    assert zstandard.decompress(data.tobytes()) == values.view(np.uint8).reshape(-1, 4).T.tobytes()
    assert len(data) < 0.95 * len(zstd.encode(coded("float32", (768,), shuffle=False), values, no_sizes(1))[0])


def test_both_kinds_write_the_same(monkeypatch, dictionaries):
    cases = [
        (FRAME, None),
        (FRAME, dictionaries[0]),
        (coded("float32", (256,)), None),
        (coded("float64", (128,)), None),
    ]
    written = []
    for kind in "native", "python":
        use(monkeypatch, kind)
        written.append([rows_of(*zstd.encode(field, FRAMES, no_sizes(300), known)) for field, known in cases])
    assert written[0] == written[1]


@both_codecs
def test_rows_go_to_their_places_in_several_outputs(kind, name):
    field, rng = coded("uint8", (32, 32), name), np.random.default_rng(0)
    picks, slots = rng.integers(0, 100, (3, 200)), rng.permutation(250)[:200]
    outs = np.zeros((3, 250, 32, 32), np.uint8)
    encoded = [CODERS[name].encode(field, FRAMES[rows], no_sizes(200)) for rows in picks]
    CODERS[name].decode([Decoding(field, *both, out, slots * 1024) for both, out in zip(encoded, outs, strict=True)])
    assert np.array_equal(outs[:, slots], FRAMES[picks])
    assert not np.delete(outs, slots, axis=1).any()


def test_equal_frames_of_other_dtypes_are_not_taken_for_each_other(kind):
    plain = np.arange(16, dtype=np.uint8)
    frame = joined([zstandard.compress(plain)])
    pair = [Decoding(coded(f"float{8 * size}", (16 // size,)), *frame, np.empty(16, np.uint8)) for size in (2, 4)]
    zstd.decode(pair)
    assert [each.out.tobytes() for each in pair] == [plain.reshape(size, -1).T.tobytes() for size in (2, 4)]


COUNTING = """
import ctypes, numpy as np
from memmapdict.compression import zstd_library
from memmapdict.compression.zstd_frames import FrameCoder
from memmapdict.kernels import _native

calls, NAME = [], "ZSTD_decompress_usingDDict"
Function = ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * 6)
counted = lambda real: lambda *arguments: calls.append(1) or real(*arguments)
hook = Function(counted(Function(zstd_library.address_of(NAME))))
find = lambda name: ctypes.cast(hook, ctypes.c_void_p).value if name == NAME else zstd_library.address_of(name)
twin = FrameCoder()
twin.expander = lambda real=twin.expander: counted(real())
for kernel in _native.RowCoder(find), twin:
    stacks = [np.repeat(np.arange(first, first + 128) // 2, 1000) for first in (0, 32)]
    rows = [kernel.encode(stack, np.empty((128, 0), np.int64), 8000, 1, 3, None) for stack in stacks]
    outs = np.empty_like(stacks)
    kernel.decode([(*both, out, None, None, 8000, 1) for both, out in zip(rows, outs)])
    print(len(calls), np.array_equal(outs, stacks))
    calls.clear()
"""


def test_a_row_that_comes_again_is_decoded_once():
    done = subprocess.run([sys.executable, "-c", COUNTING], capture_output=True, text=True, check=True)
    assert done.stdout == "80 True\n" * 2


def test_each_row_may_have_its_own_dictionary_or_none(kind, dictionaries):
    frames = np.stack([FRAMES[0], game_frames(1, 1)[0], FRAMES[0]])
    made_with = [*dictionaries, None]
    rows = [
        zstd.encode(FRAME, frame, no_sizes(1), its)[0].tobytes() for frame, its in zip(frames, made_with, strict=True)
    ]
    assert max(len(rows[0]), len(rows[1])) < len(rows[2]) / 5
    for given in made_with, [*dictionaries, dictionaries[0]], pickle.loads(pickle.dumps(made_with)):
        assert decoded(FRAME, *joined(rows), 3072, given) == frames.tobytes()
    for given, row in (None, 0), (dictionaries[0], 1), (dictionaries[1], 0):
        assert failure(FRAME, *joined(rows), 3072, given) == (row, "it needs a dictionary that the leaf does not have")
    assert failure(FRAME, *joined([rows[0]] * 2), 2048, [dictionaries[0], None])[0] == 1


def test_a_damaged_dictionary_is_refused(dictionaries):
    data = dictionaries[0].data
    assert zstd.Dictionary(data).number == dictionaries[0].number
    for damaged in b"", data[:5], data[:-1], bytes(len(data)), data[:500] + bytes([data[500] ^ 1]) + data[501:]:
        with pytest.raises(ValueError, match="checksum"):
            zstd.Dictionary(damaged)
    with pytest.raises(ValueError, match="not one of zstd's"):
        zstd.Dictionary.sealed(b"something else")


def test_a_forged_dictionary_counts_as_none(kind, dictionaries):
    forged = zstd.Dictionary.sealed(dictionaries[0].data[:8] + b"\xff" * 300)
    assert round_trips(FRAME, FRAMES[:2], no_sizes(2), forged)
    rows = zstd.encode(FRAME, FRAMES[0], no_sizes(1), dictionaries[0])
    assert "needs a dictionary" in failure(FRAME, *rows, 1024, forged)[1]


@both_codecs
def test_the_first_flipped_row_is_named_even_if_it_came_before_unflipped(kind, name):
    field = coded("uint8", (32, 32), name)
    data, entries = CODERS[name].encode(field, FRAMES[np.arange(300) % 100], no_sizes(300))
    sound = Decoding(field, data.copy(), entries, np.empty_like(FRAMES))
    data[entries[[170, 171, 290], START] + 20] ^= 1
    damaged = Decoding(field, data, entries, np.empty_like(FRAMES))
    for call in lambda: CODERS[name].decode([sound, damaged]), lambda: CODERS[name].check(damaged):
        with pytest.raises(BadRow, match="checksum") as caught:
            call()
        assert caught.value.decoding is damaged
        assert caught.value.row == 170


@both_codecs
@pytest.mark.parametrize("column", [BYTES, CHECKSUM, SIZES, SIZES + 1])
def test_garbage_in_an_entry(kind, name, column):
    field = coded("float32", (None, None), name)
    data, entries = CODERS[name].encode(field, FRAMES[:3], ints(*[[16, 16]] * 3))
    for value in -(2**63), -16, -1, 0, 1, 17, 2**31, 2**58 + 16, 2**62, 2**63 - 1:
        damaged = entries.copy()
        damaged[1, column] = value
        assert failure(field, data, damaged, 3072)[0] == 1
        with pytest.raises(BadRow):
            CODERS[name].check(Decoding(field, data, damaged, None))


@pytest.mark.parametrize("place", [-1, 1025, 2**63 - 1, -(2**63)])
def test_a_place_outside_the_output(kind, place):
    with pytest.raises(BadRow, match="impossible"):
        zstd.decode([Decoding(FRAME, *zstd.encode(FRAME, FRAMES[:2], no_sizes(2)), FRAMES[:2].copy(), ints(0, place))])


def frame_that_claims(size, holds=100):
    """One block, of a byte that repeats."""
    return b"\x28\xb5\x2f\xfd\xe0" + size.to_bytes(8, "little") + (holds << 3 | 3).to_bytes(3, "little") + b"x"


def test_forged_rows(kind):
    good = frame_that_claims(100)
    assert decoded(BLOB, *joined([good], 100), 100) == b"x" * 100
    unsized = zstandard.ZstdCompressor(write_content_size=False).compress(bytes(100))
    skippable = b"\x50\x2a\x4d\x18" + bytes(4)
    cut = [good[:length] for length in range(1, len(good))]
    lying = [frame_that_claims(100, 99), frame_that_claims(100, 101), frame_that_claims(2**64 - 1)]
    for row in *cut, *lying, unsized, skippable, good + good, good + skippable, good + b"\0", bytes(100):
        assert failure(BLOB, *joined([good, row], 100), 200) == (1, "its bytes are not a valid zstd frame")
    assert "not of the size" in failure(BLOB, *joined([frame_that_claims(99, 99)], 100), 100)[1]


@pytest.mark.parametrize("size", [2**30, 2**62])
def test_check_refuses_a_size_that_so_few_bytes_cannot_have(kind, size):
    with pytest.raises(BadRow, match="not a valid zstd frame"):
        zstd.check(Decoding(BLOB, *joined([frame_that_claims(size)], size), None))
    assert round_trips(BLOB, bytes(1 << 22), ints([1 << 22]))


def test_frames_changed_at_random_stay_in_their_place(kind, dictionaries):
    rng, refused = np.random.default_rng(0), 0
    for field, dictionary in (FRAME, None), (FRAME, dictionaries[0]), (coded("float32", (256,)), None):
        frame, _ = zstd.encode(field, FRAMES[0], no_sizes(1), dictionary)
        for _ in range(200):
            changed, out = frame.copy(), np.full(3072, 7, np.uint8)
            changed[rng.integers(len(frame))] ^= 1 << rng.integers(8)
            try:
                zstd.decode([Decoding(field, *joined([changed.tobytes()]), out, ints(1024), dictionary)])
            except BadRow:
                refused += 1
            assert (out.reshape(3, -1)[::2] == 7).all()
    assert refused > 100


@both_codecs
@pytest.mark.parametrize("sizes", [[3], [5], [-1, 5], [2**63 - 1, 2**63 - 1, 6]], ids=str)
def test_sizes_must_add_up_to_the_values(kind, name, sizes):
    with pytest.raises(ValueError, match="do not add up"):
        CODERS[name].encode(coded("bytes", (), name), b"four", ints(*sizes)[:, None])


def test_threads_share_a_new_dictionary(kind, dictionaries):
    dictionary, barrier = zstd.Dictionary(dictionaries[0].data), threading.Barrier(4)

    def work(first):
        barrier.wait(30)
        return all(round_trips(FRAME, FRAMES[first:], no_sizes(300 - first), dictionary) for _ in range(3))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_forked_child_goes_on(kind, dictionaries):
    assert round_trips(FRAME, FRAMES, no_sizes(300), dictionaries[0])
    assert in_child(lambda: round_trips(FRAME, FRAMES, no_sizes(300), dictionaries[0]))


def test_the_c_kernel_serves_unless_cffi_is_missing(monkeypatch):
    assert isinstance(zstd._kernel.__wrapped__(), _native.RowCoder if kernels.native else FrameCoder)
    monkeypatch.setitem(sys.modules, "zstandard._cffi", None)
    assert isinstance(zstd._kernel.__wrapped__(), FrameCoder)


def test_only_zstd_needs_zstandard(monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    field = coded("bytes", (), "raw")
    raw.require(field)
    assert round_trips(field, b"four", ints([4]))
    for call in lambda: zstd.require(FRAME), zstd._kernel.__wrapped__:
        with pytest.raises(ImportError, match=r"pip install 'memmapdict\[zstd\]'"):
            call()
