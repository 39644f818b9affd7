"""Build a store from a folder of images and a folder of masks, of differing sizes, and load it in two ways.

    pip install "memmapdict[jpeg,png]"
    python examples/image_folders.py segments --images photos/ --masks labels/

An image and its mask have the same name before the dot. Without folders, it draws some ellipses to work on.
JPEG and PNG files are stored as they are, so the store is as large as they are, and has their pixels.
"""

import argparse
import io
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

import memmapdict as md

#: With these shapes a grey photograph is read as RGB, and a mask with a palette as its class numbers.
SCHEMA = {"name": "str", "image": "uint8[null, null, 3]", "mask": "uint8[null, null]"}
CODEC = {"image": "jpeg", "mask": "png"}
CROP = 64
IGNORE = 255  # the mask's value where there is only padding


class ImageFolders:
    """A sample has the paths of two files. Their bytes go into the store, and are decoded when a batch is read."""

    def __init__(self, images, masks):
        self.images, self.masks = pictures(images), pictures(masks)
        if unpaired := self.images.keys() ^ self.masks.keys():
            raise FileNotFoundError(f"{min(unpaired)!r} is in only one of {images} and {masks}")
        self.names = sorted(self.images)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        name = self.names[index]
        (image, size), (mask, mask_size) = storable(self.images[name]), storable(self.masks[name])
        if size != mask_size:
            raise ValueError(f"{name!r}: the image is {size} and the mask is {mask_size}")
        return {"name": name, "image": image, "mask": mask}


def storable(path):
    """The path of a JPEG or a PNG, or the bytes of a PNG made from another kind of file; and its upright size."""
    with Image.open(path) as file:
        upright = ImageOps.exif_transpose(file)
        if file.format in ("JPEG", "MPO", "PNG"):
            return path, upright.size
    upright.save(png := io.BytesIO(), "PNG")
    return png.getvalue(), upright.size


def pictures(folder):
    found = {}
    for path in folder.iterdir():
        if path.suffix.lower() in Image.registered_extensions() and found.setdefault(path.stem, path) != path:
            raise ValueError(f"{path} and {found[path.stem]} have the same name")
    return found


def draw_ellipses(folder, count=200):
    rng = np.random.default_rng(0)
    images, masks = folder / "images", folder / "masks"
    images.mkdir()
    masks.mkdir()
    for number in range(count):
        size = rng.integers(48, 256, 2)
        corner = rng.integers(0, size // 2)
        box = [*corner.tolist(), *(corner + size // 2).tolist()]
        image, mask = Image.new("RGB", tuple(size.tolist()), "gray"), Image.new("L", tuple(size.tolist()))
        ImageDraw.Draw(image).ellipse(box, fill=tuple(rng.integers(0, 256, 3).tolist()))
        ImageDraw.Draw(mask).ellipse(box, fill=1)
        image.save(images / f"{number:03}.jpg")
        mask.save(masks / f"{number:03}.png")
    return images, masks


def random_crops(batch, rng):
    """`rng` depends on the seed, the epoch and the batch, so a resumed run gets the same crops."""
    images = torch.zeros(len(batch), 3, CROP, CROP)
    masks = torch.full((len(batch), CROP, CROP), IGNORE)
    for row, (image, mask) in enumerate(zip(batch["image"], batch["mask"], strict=True)):
        top, left = (rng.integers(max(size - CROP, 0) + 1) for size in mask.shape)
        window = slice(top, top + CROP), slice(left, left + CROP)
        height, width = mask[window].shape
        images[row, :, :height, :width] = image[window].permute(2, 0, 1) / 255
        masks[row, :height, :width] = mask[window]
    return images, masks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path, help="where the store goes")
    parser.add_argument("--images", type=Path)
    parser.add_argument("--masks", type=Path)
    options = parser.parse_args()
    if (options.images is None) != (options.masks is None):
        parser.error("give both --images and --masks, or neither")

    with tempfile.TemporaryDirectory() as scratch:
        folders = (options.images, options.masks) if options.images else draw_ellipses(Path(scratch))
        dataset = ImageFolders(*folders)
        in_files = sum(path.stat().st_size for path in [*dataset.images.values(), *dataset.masks.values()])
        try:
            store = md.build(options.store, dataset, workers=2, schema=SCHEMA, codec=CODEC)
        except FileExistsError:
            print(f"{options.store} exists, and is used as it is")
            store = md.open(options.store)
    print(store)
    on_disk = sum(file.stat().st_blocks * 512 for file in options.store.rglob("*"))
    print(f"the files: {in_files:,} bytes; the store on disk: {on_disk:,}; decoded: {store.nbytes:,}")

    batch = next(iter(md.Loader(store, 4, pad={"image": 0, "mask": IGNORE})))
    print(f"padded to {list(batch['image'].shape)} from {batch['sizes', 'image'].tolist()}")

    loader = md.Loader(store.select("image", "mask"), 32, shuffle=True, seed=0, transform=random_crops, workers=2)
    print(f"{sum(len(images) for images, _ in loader)} crops of {CROP} x {CROP} in {len(loader)} batches")


if __name__ == "__main__":
    main()
