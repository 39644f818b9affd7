"""`convert`: copying any file that can be read into a store."""

from __future__ import annotations

import contextlib
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from memmapdict.api.export import EXPORTS
from memmapdict.api.open import concat
from memmapdict.api.output import Output
from memmapdict.api.sources import Keys, arranged_for_copy, located, reading, refuse_url
from memmapdict.batch.backends import BackendName, check_backend
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.new_store import handle, warn_of_lost_attrs
from memmapdict.disk.discovery import is_native
from memmapdict.disk.store import Store
from memmapdict.engine.plan import Plan
from memmapdict.errors import FormatError
from memmapdict.formats import demonstrations, places, registry, shards
from memmapdict.formats.arrangement import (
    Arrangement,
    Axis,
    Part,
    warn_of_hidden_rows,
)
from memmapdict.formats.demonstrations import Episodes
from memmapdict.formats.entries import Contents, leading
from memmapdict.formats.episodes import Episode, add_episodes, end_to_end, hollow, number_from
from memmapdict.formats.new_codecs import with_own_codecs
from memmapdict.schema import CodecLike
from memmapdict.schema.keys import KeyLike
from memmapdict.schema.step_keys import EPISODE
from memmapdict.system.paths import PathLike, absolute

_CHOOSE = "Choose the keys to take, from {others}."


def convert(
    source: PathLike | MemmapDict | Sequence[PathLike],
    path: PathLike,
    *,
    keys: Iterable[KeyLike] | str | None = None,
    axis: int | Mapping[Any, int] | None = None,
    overwrite: bool = False,
    backend: BackendName = "torch",
    episodes: bool | KeyLike | list[KeyLike] | None = None,
    codec: CodecLike = None,
    storage_options: Mapping[str, Any] | None = None,
) -> MemmapDict:
    """Copy a file, a directory or a store into a new store, all or nothing and in bounded memory.

    Args:
        source: A path in any format that can be read, such as `.npz`, `.pt`, HDF5, Zarr, MATLAB, Parquet, Arrow
            or WebDataset; a store or a view; or shards to join end to end, as a list of paths, braces such as
            "shard-{000..009}.tar", or a prefix, a folder or a glob in natural order. Any path may be the URL
            of a store, or of `.npy` or safetensors files.
        path: The new store's directory. To put it in a bucket, give it to `copy` afterwards.
        keys: The leaves and groups to take, as keys or as paths such as "a/b". By default, all. The masks of their
            nulls, under `is_null`, come with them.
        axis: The axis that holds the rows: one for all the keys, or a dict by key, with 0 for those left out.
        overwrite: Replace a store at `path`, with its modes and your own files kept. Nothing else is replaced.
        backend: What batches are made of: `"torch"` for TensorDicts, or `"numpy"` for dicts of arrays.
        episodes: Where the episodes are, to lay them end to end and number them in the int64 leaf `episode`: the
            start of their groups' paths, as `"data/demo_"`; the key of stop offsets, as `"meta/episode_ends"`; a key
            or a list of keys of flags that are true at last steps; or `True` for one file an episode. `keys` and
            `axis` then name what is inside an episode. Minari and LeRobot folders need none.
        codec: How to compress rows: `"zstd"`, `"jpeg"`, `"png"` or `"none"`, for the leaves that it suits, or a dict of
            them by key or group. A store keeps its codecs where this says nothing. JPEG and PNG files in the source
            are stored as they are by either image codec, and a leaf of their bytes becomes one of images.
        storage_options: How to reach a URL, as in `open`.

    Returns:
        A writable handle on the new store.

    Raises:
        FormatError: The source is damaged, or has entries that cannot be stored, which are named.
        FileNotFoundError: Nothing is at `source`, and no shards match it.
        KeyError: The source lacks one of `keys`, or what `episodes` names.
        SchemaError: An array has no such `axis`, or the arrays disagree on the number of rows, or the marks of
            `episodes` are neither flags nor stops that rise, or a leaf does not fit its `codec`.
        ImportError: A codec's extra is not installed.
        FileExistsError: Something is at `path` that may not be replaced.
        PermissionError: The store to be replaced is sealed.
        OSError: The disk is too full. The message says how much is needed.

    Example:
        >>> np.savez("scans.npz", frames=np.zeros((8, 8, 50)), gain=np.ones(3))
        >>> md.convert("scans.npz", "scans", keys=["frames"], axis=2)["frames"].shape
        torch.Size([50, 8, 8])
        >>> for number, steps in enumerate([2, 3]):
        ...     np.savez(f"episode_{number}.npz", obs=np.arange(steps + 1), action=np.ones(steps))
        >>> store = md.convert("episode_", "steps", episodes=True)
        >>> store["episode"].tolist(), store["next_obs"].tolist()
        ([0, 0, 1, 1, 1], [1, 2, 1, 2, 3])
        >>> md.convert("scans", "small", codec="zstd").schema["frames"].codec.name
        'zstd'
    """
    check_backend(backend)
    refuse_url(path, "Convert to a directory, and then put that in the bucket with md.copy.")
    target = absolute(path)
    if (named := registry.by_suffix(target)) and not os.path.exists(target):
        advice = "To write that format, use md.export." if named in EXPORTS.values() else "Leave the suffix out."
        raise ValueError(f"{target} is named as {named.title}, and a store is a directory. {advice}")
    chosen = keys if keys is None or isinstance(keys, str) else list(keys)
    episodes = demonstrations.checked(episodes)
    output = Output(target, overwrite, codec)
    source = located(source, storage_options)
    if paths := shards.episode_files(source) if episodes is True else shards.paths_of(source):
        check_apart(paths, target)
        places.fetch_headers(paths)
        if episodes is not None and isinstance(source, str | os.PathLike):
            paths = shards.without_strays(source, paths)
        if episodes is not None and len(paths) == 1:
            source = paths[0]
        elif (series := registry.series_of(paths)) and (episodes is not True or series.kind in registry.TABLES):
            source = series  # type: ignore[assignment]
        elif episodes is not None and _lie_apart(paths[0], episodes):
            return handle(_convert_episodes(paths, output, chosen, axis, episodes), backend)
        elif episodes is not None or axis is not None or not all(map(is_native, paths)):
            if episodes is None:
                demonstrations.warn_of_episode_files(paths)
            return handle(convert_shards(paths, output, chosen, axis, False, episodes), backend)
        else:
            source = concat(paths, backend="numpy")  # which keeps to one length of each store, though it may be growing
    with _arranged(source, chosen, axis, episodes) as (contents, arranged):
        if contents.batch_size is None and not demonstrations.argument_for(arranged.schema.fields):
            warn_of_hidden_rows(contents.path, arranged.schema)
        store = output.make(arranged.schema, lambda: [(contents, arranged)], arranged.nbytes, contents.episodic)
        return handle(store, backend)


@contextlib.contextmanager
def _arranged(source: object, keys: Keys, axis: Axis, episodes: Episodes) -> Iterator[Part]:
    with reading(source, keys if episodes is None else None) as contents:
        if episodes is None:
            demonstrations.warn_of_episodes(contents, keys)
            advice = (keys is None and demonstrations.hint(contents)) or _CHOOSE
            yield contents, with_own_codecs(arranged_for_copy(contents, keys, axis, advice))
        else:
            steps = demonstrations.steps_of(contents, episodes, keys, axis)
            yield steps, with_own_codecs(arranged_for_copy(steps, None, None, _CHOOSE))


def _lie_apart(path: str, episodes: Episodes) -> bool:
    with warnings.catch_warnings(action="ignore"), reading(path, None) as contents:
        return demonstrations.lie_apart(contents, episodes)


def check_apart(paths: Iterable[PathLike], output: PathLike) -> None:
    """A prefix may match the output of an earlier run, whose rows would then be there twice."""
    if os.path.realpath(absolute(output)) in map(os.path.realpath, paths):
        raise ValueError(f"{output} is one of the sources. Choose another path, or leave it out of them.")


def convert_shards(
    paths: Sequence[str], output: Output, keys: Keys, axis: Axis, stack: bool, episodes: Episodes = None
) -> Store:
    """Copy sources into one store. One is open at a time: each is looked at, and then opened again to be copied."""
    schemas, nbytes, episodic = [], 0, False
    for path in paths:
        with _arranged(path, keys, axis, episodes) as (contents, arranged):
            episodic |= contents.episodic
            schemas.append(arranged.schema)
            nbytes += arranged.nbytes
    joined = shards.joined(paths, schemas, stack)
    warn_of_lost_attrs(MemmapDict(Plan(joined, "numpy")))

    def parts() -> Iterator[Part]:
        count = 0
        for path, schema in zip(paths, schemas, strict=True):
            with contextlib.ExitStack() as closing:
                with warnings.catch_warnings(action="ignore"):  # they were given above
                    contents, arranged = closing.enter_context(_arranged(path, keys, axis, episodes))
                if (arranged.schema.fields, arranged.schema.batch_size) != (schema.fields, schema.batch_size):
                    raise FormatError(f"{path} was changed while the shards were being copied")
                if contents.episodic and not stack:
                    count = number_from(count, arranged.leaves)
                yield contents, arranged

    schema = joined.schema._with(joined.rows.shape, joined.schema.attrs)
    return output.make(schema, parts, nbytes, episodic)


def _convert_episodes(paths: Sequence[str], output: Output, keys: Keys, axis: Axis, episodes: Episodes) -> Store:
    """Copy the episodes of several sources into one store, with one source open at a time, as for shards."""
    whole = Contents(os.path.dirname(os.path.commonprefix(paths)))  # noqa: RUF071 (commonpath would spoil a URL)
    search = demonstrations.Search(episodes, keys, axis, whole.path)
    #: Of each source, how many episodes have steps.
    counts = []

    def looked_at() -> Iterator[Episode]:
        for path in paths:
            with reading(path, None) as contents:
                found = list(map(hollow, search.episodes_in(contents)))
            counts.append(sum(bool(episode.length) for episode in found))
            yield from found

    steps = add_episodes(whole, looked_at(), only_chosen=keys is not None)
    search.add_attrs(whole)
    arranged = with_own_codecs(arranged_for_copy(whole, None, None, _CHOOSE))

    def parts() -> Iterator[Part]:
        numbers = itertools.count()
        for path, count in zip(paths, counts, strict=True):
            with contextlib.ExitStack() as closing:
                with warnings.catch_warnings(action="ignore"):  # they were given above
                    contents = closing.enter_context(reading(path, None))
                    found = [episode for episode in search.episodes_in(contents) if episode.length]
                if len(found) != count:
                    raise FormatError(f"{path} was changed while the episodes were being copied")
                if found:
                    leaves = end_to_end([steps.leaves(next(numbers), episode) for episode in found])
                    schema = arranged.schema._with(leading(leaves[EPISODE]), {})
                    yield contents, Arrangement(schema, leaves, {})

    return output.make(arranged.schema, parts, arranged.nbytes, True)
