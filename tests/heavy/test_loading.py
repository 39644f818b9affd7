"""What needs many new processes, or ones that import torch: rival builds, spawned workers, and the examples."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from support.loading import numbered, run, start

import memmapdict as md


def example(name, *arguments):
    command = [sys.executable, Path(__file__).parents[2] / "examples" / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=300).stdout


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_a_worker_that_is_not_forked_fills_shared_tensors(tmp_path, method):
    code = """
        import multiprocessing
        multiprocessing.set_start_method(sys.argv[2])
        store = md.open(sys.argv[1])[5:]
        buffers = [store.read(slice(10)).share_memory_() for _ in range(2)]
        print(flat(ids_of(md.Loader(store, 10, buffers=buffers, workers=1))))
    """
    assert run(code, numbered(tmp_path / "store", 97).path, method) == f"{list(range(5, 97))}\n"


def test_the_fashion_mnist_example_learns_stripes_in_its_file_format(tmp_path):
    labels = np.arange(2000, dtype=np.uint8) % 10
    images = np.zeros((2000, 28, 28), np.uint8)
    images[np.arange(2000), labels * 2] = 200
    for split in ("train", "t10k"):
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    assert "accuracy: 100.00%" in example("fashion_mnist.py", tmp_path / "out", "--source", tmp_path, "--epochs", "6")
    assert md.open(tmp_path / "out" / "test")["prediction"].tolist() == labels.tolist()


def test_the_image_folders_example(tmp_path):
    assert "200 crops" in example("image_folders.py", tmp_path / "store")
    batch = md.open(tmp_path / "store", backend="numpy").read()
    assert [image.shape for image in batch["image"]] == [(*mask.shape, 3) for mask in batch["mask"]]
    assert len({mask.shape for mask in batch["mask"]}) > 100


def test_the_image_folders_example_keeps_files_as_they_are(tmp_path):
    images, masks, rng = tmp_path / "images", tmp_path / "masks", np.random.default_rng(0)
    images.mkdir()
    masks.mkdir()
    pixels, classes = (
        rng.integers(256, size=(20, 30, 3), dtype=np.uint8),
        rng.integers(3, size=(20, 30), dtype=np.uint8),
    )
    mask, turned = Image.fromarray(classes), Image.Exif()
    mask.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
    turned[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels).save(images / "bitmap.bmp")
    Image.fromarray(pixels[..., 0]).save(images / "grey.jpg")
    Image.fromarray(np.rot90(pixels)).save(images / "turned.jpg", exif=turned)
    files = sorted(images.iterdir())
    for file in files:
        mask.save(masks / f"{file.stem}.png")
    output = example("image_folders.py", tmp_path / "store", "--images", images, "--masks", masks)
    assert f"the files: {sum(file.stat().st_size for file in [*files, *masks.iterdir()]):,} bytes" in output
    assert f"decoded: {3 * (pixels.size + classes.size) + len('bitmapgreyturned'):,}" in output
    store = md.open(tmp_path / "store", backend="numpy")
    assert store.encoded("image")[[1, 2]] == [file.read_bytes() for file in files[1:]]
    batch = store.read()
    assert np.array_equal(batch["image"][0], pixels)
    assert [image.shape for image in batch["image"]] == [pixels.shape] * 3
    assert all(np.array_equal(found, classes) for found in batch["mask"])


def test_builds_of_one_path_take_turns(tmp_path):
    code = """
        try:
            md.build(sys.argv[1], Samples(200, delay=0.003), 2, backend="numpy")
            print("built")
        except FileExistsError:
            check_built(md.open(sys.argv[1], backend="numpy"), 200)
            print("found")
    """
    processes = [start(code, tmp_path / "store") for _ in range(3)]
    assert sorted(process.communicate(timeout=60)[0] for process in processes) == ["built\n", "found\n", "found\n"]


def test_spawned_workers_and_the_numpy_backend_need_no_torch(tmp_path):
    code = """
        import multiprocessing
        multiprocessing.set_start_method("spawn")
        store = md.build(sys.argv[1], Samples(100), 2, backend="numpy")
        check_built(store, 100)
        print(len(list(md.Loader(store, 10, True, workers=1, transform=noisy))), "torch" in sys.modules)
    """
    assert run(code, tmp_path / "store") == "10 False\n"
