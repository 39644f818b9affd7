import numpy as np
import pytest
from PIL import Image
from support.cli import error, output, save

IMAGES = np.zeros((1, 3, 32, 64), np.uint8)
XYXY = np.array([[32, 4, 60, 12], [2, 16, 20, 30]])
XYWH, CXCYWH = np.array([[32, 4, 28, 8], [2, 16, 18, 14]]), np.array([[46, 8, 28, 8], [11, 23, 18, 14]])
SIDES = [64, 32] * 2
PETS = ["cat", "dog", "bird"]


def sheet(data, *options, attrs=None):
    """What is printed, the first picture, and the whole sheet."""
    save("data", {"image": IMAGES, **data}, overwrite=True, attrs=attrs)
    said = output("preview", "data", "sheet.png", "--overwrite", "--size", 64, *options)
    with Image.open("sheet.png") as image:
        return said, np.asarray(image)[40:72, 8:72], np.asarray(image)


def outlines():
    drawn = np.zeros((32, 64), bool)
    for left, top, right, bottom in XYXY:
        drawn[top:bottom, left:right] = True
        drawn[top + 1 : bottom - 1, left + 1 : right - 1] = False
    return drawn


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        ({"boxes": [XYXY]}, [], "boxes (guessed to be xyxy, in pixels)"),
        ({"objects": {"bbox": [XYWH]}}, [], "objects/bbox (guessed to be xywh, in pixels)"),
        ({"boxes": [CXCYWH / SIDES]}, [], "boxes (guessed to be cxcywh, in fractions)"),
        ({"other": [XYWH / SIDES]}, ["--boxes", "other", "--box-format", "xywh"], "other (xywh, in fractions)"),
        ({"boxes_cxcywh": [[*CXCYWH * 1.0, np.zeros(4), np.full(4, np.nan)]]}, [], "(cxcywh, in pixels)"),
        ({"objects": [[{"bbox": box} for box in XYXY.tolist()] + [None, {}]]}, [], "objects (guessed"),
        ({"objects": [{"bbox": XYXY.tolist(), "label": [1]}]}, [], "objects (guessed"),
    ],
)
def test_every_form_gives_the_same_outlines(data, options, expected):
    said, picture, _ = sheet(data, *options)
    assert expected in said
    assert np.array_equal(picture.any(axis=2), outlines())


def test_the_attrs_may_give_the_format():
    assert "boxes (xywh, in pixels)" in sheet({"boxes": [XYXY]}, attrs={"box_format": "XYWH"})[0]


def test_boxes_and_masks_have_the_colours_of_the_legend():
    mask = np.zeros((1, 32, 64), np.uint8)
    mask[:, :8] = 3
    objects = {"boxes": [XYXY], "id": [[7, 7]], "category": [[2, 0]]}
    said, picture, whole = sheet({"labels": [[1, 1, 1]], "objects": objects, "mask": mask})
    legend = {*map(tuple, whole[110:].reshape(-1, 3))}
    colours = {tuple(picture[4, 32]), tuple(picture[16, 2])}
    assert "objects/category" in said and len(colours) == 2 and colours <= legend
    assert len({colour for colour in legend if len(set(colour)) > 1}) == 3


@pytest.mark.parametrize("options", [[], ["-k", "image", "-k", "annotation", "-k", "scene"]])
def test_an_annotation_is_a_mask_and_a_number_with_class_names_is_a_label(options):
    mask, attrs = np.ones((1, 32, 64), np.uint8), {"/scene": {"classes": ["in", "out"]}, "classes": PETS}
    others = {"annotations": {"keypoints": mask}, "id": [1], "scene": [1]}
    said, _, found = sheet({**others, "annotation": mask}, *options, attrs=attrs)
    assert said.endswith("of image, annotation, scene\n")
    attrs["/annotation"] = {"classes": attrs.pop("classes")}
    assert np.array_equal(found, sheet({**others, "annotation": mask}, attrs=attrs)[2])


def test_the_legend_has_the_names_from_wherever_they_are():
    data = {"boxes": [XYXY], "category": [[1, 2]]}
    own, shared = sheet(data, attrs={"/category": {"classes": PETS}})[2], sheet(data, attrs={"classes": PETS})[2]
    records = [[{"box": box, "category": number} for box, number in zip(XYXY.tolist(), [1, 2], strict=True)]]
    typed = {"/boxes": {"arrow": {"list": {"struct": {"category": {"dtype": "int64", "classes": PETS}}}}}}
    assert np.array_equal(own, shared) and np.array_equal(own, sheet({"boxes": records}, attrs=typed)[2])
    assert not np.array_equal(own, sheet(data)[2])
    texts = sheet({"boxes": [XYXY], "names": [["cat", "a\x1b漢" * 999]]}, "--size", 200)[2]
    assert len({colour for colour in {*map(tuple, texts[-40:].reshape(-1, 3))} if len(set(colour)) > 1}) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--boxes", "x"], "a row of 'x' is int64[5], and boxes are"),
        (["--boxes", "annotations"], "is not a list of boxes"),
        (["--box-format", "xywh"], "no leaf looks like boxes"),
    ],
)
def test_what_is_no_boxes(options, message):
    assert "guessed" not in sheet({"x": [range(5)], "annotations": [["a", "b"]]})[0]
    assert message in error("preview", "data", "new.png", *options)


def test_show_and_info_name_classes_and_show_json():
    data = {"label": [2], "mask": [[0, 1]], "tags": [[1, -1]], "meta": [{"a": [None] * 99}], "none": [None]}
    save("data", data, attrs={"classes": PETS, "/tags": {"classes": ["x", "y\n"]}})
    shown = output("show", "data")
    assert "label: 2 (bird)\n  mask: int64[2] [0 1]\n  tags: int64[2] [ 1 -1] (y\\n, -1)\n" in shown
    assert "meta: {'a': [None, " in shown and shown.endswith("...\n  none: None\n")
    assert "cat" not in output("show", "data", "-k", "mask")
    info = output("info", "data")
    assert "classes of tags (2): x, y\\n\n" in info and "/tags" not in info and "json[1]" in info
    assert "json (lengths)" in output("stats", "data")
