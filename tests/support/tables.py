"""What the tests of tables share."""

import io

import numpy as np
from PIL import Image


def rows_of(store):
    """Each leaf as Python's values, by its path. NaN is "nan", so that it equals itself."""
    return {"/".join(key): _plain(store[key].tolist()) for key in store.schema.fields}


def fields_of(store):
    return {"/".join(key): str(field) for key, field in store.schema.fields.items()}


def _plain(value):
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return list(map(_plain, value)) if isinstance(value, list) else "nan" if value != value else value


def image_file(kind, height=8, seed=0, channels=(3,)):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, 9, *channels), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def pixels_of(data):
    return np.asarray(Image.open(io.BytesIO(data))).tolist()
