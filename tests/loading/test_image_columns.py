"""Hugging Face's image columns in a build."""

import io
import zipfile

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

import memmapdict as md

FRAMES = np.random.default_rng(0).integers(0, 256, (3, 16, 24, 3), np.uint8)


def file_of(pixels, kind="jpeg"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def dataset_of(images, **options):
    features = datasets.Features({"image": datasets.Image(**options), "label": datasets.Value("int8")})
    return datasets.Dataset.from_dict({"image": images, "label": range(len(images))}, features)


FORMS = {
    "rows": lambda dataset: dataset,
    "torch": lambda dataset: dataset.with_format("torch"),
    "iterable": lambda dataset: dataset.to_iterable_dataset(),
    "subset": lambda dataset: torch.utils.data.Subset(dataset, range(3)),
    "undecoded": lambda dataset: dataset.cast_column("image", datasets.Image(decode=False)),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_are_kept_wherever_the_column_has_them(form, tmp_path):
    files = [file_of(FRAMES[0]), file_of(FRAMES[1], "png"), file_of(FRAMES[2])]
    (tmp_path / "1.jpg").write_bytes(files[1])
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("2.jpg", files[2])
    dataset = dataset_of([files[0], str(tmp_path / "1.jpg"), f"zip://2.jpg::{tmp_path}/all.zip"])
    store = md.build(tmp_path / "store", FORMS[form](dataset), codec={"image": "jpeg"}, backend="numpy")
    assert store.encoded("image").tolist() == files and store.schema["label"].dtype == "int8"
    assert np.array_equal(store["image"], [np.asarray(row["image"]) for row in dataset])


def test_a_column_alone_and_a_schema(tmp_path):
    dataset = dataset_of(files := list(map(file_of, FRAMES)))
    schema = {"photo": {"dtype": "uint8", "shape": [None, None, 3], "codec": "jpeg"}}
    assert md.build(tmp_path / "store", dataset["image"], schema=schema).encoded("photo").tolist() == files


def test_other_formats_and_modes_give_the_pixels_that_the_dataset_does(tmp_path):
    dataset = dataset_of([file_of(FRAMES[0]), file_of(FRAMES[1], "bmp"), file_of(FRAMES[2, ..., 0])], mode="L")
    store = md.build(tmp_path / "store", dataset, codec="png", backend="numpy")
    assert np.array_equal(store["image"], [np.asarray(row["image"]) for row in dataset])
    assert store.encoded("image")[2] == file_of(FRAMES[2, ..., 0])
