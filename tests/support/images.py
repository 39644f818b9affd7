"""Pictures and their files, made with Pillow, and the pixels that Pillow finds in them."""

import io

import numpy as np
from PIL import Image, ImageOps


def picture(height=20, width=28, mode="RGB", seed=0):
    """Smooth, so that JPEG keeps it well, and unlike any turn of itself."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 12 + 2, width // 12 + 2, 3), np.uint8)
    image = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
    return (image.convert("I") if mode == "I;16" else image).convert(mode)  # Pillow 10 needs the step between


def file_of(image, kind="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def jpeg(height=20, width=28, mode="RGB", seed=0, **options):
    return file_of(picture(height, width, mode, seed), "JPEG", **options)


def png(height=20, width=28, mode="RGB", seed=0, **options):
    return file_of(picture(height, width, mode, seed), "PNG", **options)


def seen(data, mode="RGB"):
    """The pixels as a viewer shows them. With no mode, as the file has them."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    return np.asarray(image.convert(mode) if mode else image)
