"""The image columns of a Hugging Face dataset as the files that they hold, for leaves with an image codec."""

from __future__ import annotations

import dataclasses
import importlib
import io
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from memmapdict.loading.datasets import _features_of, as_dataset, features_in, makes_tensors, transformed
from memmapdict.schema import Key
from memmapdict.schema.series import full_name, lineage
from memmapdict.tables.in_memory import read_path

if TYPE_CHECKING:
    from memmapdict.tables.table import Table

#: As Pillow names them. MPO is a camera's JPEG, with further pictures after the first.
_KEPT = ("JPEG", "MPO", "PNG")


def with_image_files(dataset: Any, wants_image: Callable[[Key], bool], names: Sequence[str] | None) -> Any:
    """`as_dataset`, with the bytes of a file in place of each image whose key is wanted. `names` name a bare value."""
    samples, features = as_dataset(dataset), _features_of(dataset)
    key = () if isinstance(features, dict) else tuple((names or ["data"])[:1])
    if (images := _images_in(features, key, wants_image)) is None:
        return samples
    return transformed(as_dataset(_recast(dataset, _undecoded(features, images))), _files, images)


def decodes_by_row(dataset: Any, table: Table, wants_image: Callable[[Key], bool]) -> bool:
    """Whether a Hugging Face dataset has files that only it can decode as its samples have them, or that lie outside.

    That is sound, video, lists of images, and images that a format such as torch's turns.
    """
    from memmapdict.tables.images import ImageColumn

    def is_by_row(key: Key, feature: Any, in_list: bool) -> bool:
        if in_list or "datasets.Image" not in lineage(feature.__class__):
            return bool(getattr(feature, "decode", False))
        if not wants_image(key) and (makes_tensors(dataset) or not feature.decode):
            return True
        return not ImageColumn(table.type_at(key), feature.mode, None).starts_with_own_file(table.arrays(key))

    features = dataset.features if full_name(type(dataset)) == "datasets.Dataset" else {}
    return any(is_by_row(key, *rest) for key, *rest in features_in(features, ()) if key[0] in table.types)


def _images_in(feature: Any, key: Key, wants_image: Callable[[Key], bool]) -> Any:
    """The features of the wanted images, nested as they are. None if there are none."""
    if isinstance(feature, dict):
        found = {name: _images_in(inner, (*key, name), wants_image) for name, inner in feature.items()}
        return {name: inner for name, inner in found.items() if inner is not None} or None
    return feature if "datasets.Image" in lineage(feature.__class__) and wants_image(key) else None


def _undecoded(feature: Any, images: Any) -> Any:
    if isinstance(images, dict):
        return {**feature, **{name: _undecoded(feature[name], inner) for name, inner in images.items()}}
    return dataclasses.replace(feature, decode=False)


def _recast(dataset: Any, features: Any) -> Any:
    """The same dataset, subset or column, with other features."""
    kind = full_name(type(dataset))
    if kind == "torch.Subset":
        return type(dataset)(_recast(dataset.dataset, features), dataset.indices)
    if kind == "datasets.Column":
        return _recast(dataset.source, {**dataset.source.features, dataset.column_name: features})[dataset.column_name]
    for name, feature in features.items():
        if feature != dataset.features[name]:
            dataset = dataset.cast_column(name, feature)
    return dataset


def _files(value: Any, images: Any) -> Any:
    if value is None:
        return None
    if isinstance(images, dict):
        return {name: _files(item, images[name]) if name in images else item for name, item in value.items()}
    if (data := value["bytes"]) is None:
        data = read_path(str(value["path"]))
    with importlib.import_module("PIL.Image").open(io.BytesIO(data)) as image:
        if image.format in _KEPT and images.mode in (None, image.mode):
            return bytes(data)
    # Another format, or the column asks for other channels than the file has.
    return dataclasses.replace(images, decode=True).decode_example({"bytes": data, "path": None})
