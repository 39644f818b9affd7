import os
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.cli import error, output, save

import memmapdict as md

COLOUR = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
COLOUR[:, 0, :2] = [[0] * 3, [255] * 3]
GREY = COLOUR[..., :1].repeat(3, axis=3)


def sheet(data, *options, **saving):
    save("data", data, overwrite=True, **saving)
    output("preview", "data", "sheet.png", "--overwrite", "--size", 16, "--columns", 1, *options)
    with Image.open("sheet.png") as image:
        return np.asarray(image)


def first(pixels):
    return pixels[8:24, 8:24]


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        (COLOUR, COLOUR),
        (COLOUR.transpose(0, 3, 1, 2), COLOUR),
        (COLOUR.transpose(0, 3, 1, 2) / np.float32(255), COLOUR),
        (COLOUR / 64 - 2, COLOUR),
        (COLOUR // 2, COLOUR // 2),
        (COLOUR.astype(np.uint16) * 200, COLOUR),
        (np.concatenate([COLOUR, np.full((2, 16, 16, 1), 255, np.uint8)], axis=3), COLOUR),
        (GREY[..., 0], GREY),
        (GREY[..., :1], GREY),
        (GREY[:, None, ..., 0], GREY),
        (COLOUR.repeat(8, axis=1).repeat(8, axis=2), COLOUR),
    ],
)
def test_layouts_and_ranges_give_the_same_pixels(images, expected):
    assert np.array_equal(first(sheet({"a": images}, "-r", "1")), expected[1])


def test_stacked_frames_are_side_by_side():
    frames = np.arange(4, dtype=np.uint8).repeat(64).reshape(1, 4, 8, 8) * 50
    assert first(sheet({"obs": frames}))[::8, ::8, 0].tolist() == [[0, 50], [100, 150]]


def test_the_layout_can_be_named_or_come_from_dims():
    tall = COLOUR[:1, :, :3]  # three wide, so it is the same either way round
    wide = np.ascontiguousarray(tall.transpose(0, 2, 1, 3))
    named = sheet({"a": wide}, "--image", "a", "--layout", "hwc")
    assert np.array_equal(first(named)[-3:], wide[0])
    schema = {"a": {"dtype": "uint8", "shape": [3, 16, 3], "dims": ["H", "W", "C"]}}
    described = md.create("described", schema, 1, backend="numpy")
    described["a"] = wide
    assert np.array_equal(sheet(described, "--image", "a"), named)


def test_variable_sizes_keep_their_proportions_and_nan_stands_out():
    images = [np.full((3, 8, 16), np.nan), np.ones((3, 0, 0)), np.ones((3, 40, 1))]
    pixels = first(sheet({"image": images}))
    assert (pixels[8:] == (255, 0, 255)).all() and (pixels[:8] == 245).all()


@pytest.mark.parametrize("form", [lambda mask: mask, lambda mask: mask[:, None] * 1.0, lambda mask: mask[:, ::2, ::2]])
def test_a_mask_tints_a_copy_with_a_colour_for_each_class(form):
    mask = np.zeros((1, 16, 16), np.int64)
    mask[:, 8:12], mask[:, 12:] = 1, 2
    pixels = sheet({"mask": form(mask), "photo": np.full((1, 16, 16), 100, np.uint8)})
    tinted = pixels[8:24, 26:42]
    assert (first(pixels) == 100).all() and (tinted[:8] == 100).all()
    assert len(np.unique(tinted.reshape(-1, 3), axis=0)) == 3


def test_captions_come_from_labels_text_and_class_names():
    images = {"image": COLOUR[:1]}
    named = sheet(images | {"label": [1]}, "--size", 64, attrs={"classes": ["cat", "dog"]})
    assert np.array_equal(named, sheet(images | {"other": ["1: dog"]}, "--size", 64, "--label", "other"))
    assert not np.array_equal(named, sheet(images | {"label": [1]}, "--size", 64))
    assert sheet(images | {"caption": ["a\nb\x1b漢" * 999]}, "--size", 64).shape == named.shape


def test_no_batch_dim_and_two():
    assert np.array_equal(first(sheet({"image": COLOUR[1], "step": 3})), COLOUR[1])
    assert np.array_equal(first(sheet({"image": COLOUR[None]}, "-r", "1", batch_size=[1, 2])), COLOUR[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "no leaf looks like images"),
        (["--image", "x"], "a row of 'x' is float32[2]"),
        (["--image", "next"], "is a group"),
        (["--image", "boxes", "--mask", "text"], "a mask is"),
        (["-r", "0:0"], "0 of 10 are chosen"),
        (["--image", "boxes", "--size", 2048, "-r", ":,:"], "smaller --size"),
    ],
)
def test_refusals_leave_no_file(store, options, message):
    assert message in error("preview", store, "sheet.png", *options)
    assert os.listdir() == [store]


def test_other_files_are_left_alone(store):
    Path("old.png").write_text("mine")
    assert "--overwrite" in error("preview", store, "old.png")
    assert "must end in .png" in error("preview", store, "data/x.npy", "--overwrite")
    assert "no such directory" in error("preview", store, "nowhere/new.png")
    assert Path("old.png").read_text() == "mine"


def test_without_pillow_it_says_what_to_install(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    monkeypatch.delitem(sys.modules, "memmapdict.cli.sheet", raising=False)
    assert 'pip install "memmapdict[images]"' in error("preview", store, "sheet.png")
