"""Making a buffer's directory, or checking the one that is there against the arguments."""

from __future__ import annotations

import errno
from collections.abc import Callable
from pathlib import Path
from typing import Any

from memmapdict import system
from memmapdict.batch.arguments import check_float, check_int
from memmapdict.disk import changes
from memmapdict.disk.creation import create_store
from memmapdict.disk.discovery import is_native
from memmapdict.disk.flush import sync_own_folders
from memmapdict.disk.store_stage import is_store
from memmapdict.errors import SchemaError
from memmapdict.replay import codecs, schemas
from memmapdict.replay.files import MOST_ENVS, Limit, Settings, create_files, fixed_arrays
from memmapdict.replay.final_observations import create_tails
from memmapdict.replay.ring import Ring
from memmapdict.schema import CodecLike, Schema

_DEFAULT_ALPHA = 0.6


def attach(
    path: str,
    episodes: bool,
    capacity: Any,
    schema: Schema | None,
    prioritized: Any,
    alpha: Any,
    envs: Any,
    default_envs: int = 1,
    limit: tuple[Any, Any, Any] = (None, None, None),
    codec: CodecLike = None,
) -> Ring:
    """`schema` is the ring's own. `limit` has the arguments of a `Limit`. Any that is None is taken as stored."""
    capacity = None if capacity is None else check_int("capacity", capacity)
    envs = None if envs is None else check_int("envs", envs, most=MOST_ENVS)
    alpha = None if alpha is None else check_float("alpha", alpha)
    limits = Limit.checked(*limit)
    wanted = None if schema is None else codecs.compressed(schema, codec, episodes)
    if prioritized not in (None, True, False):
        raise TypeError(f"prioritized must be True, False or None, not {prioritized!r:.40}")
    if capacity is None and not is_native(path):
        raise FileNotFoundError(errno.ENOENT, "there is no buffer here, and making one needs a `capacity`", path)
    if capacity is not None and not is_store(path):
        if alpha is not None and not prioritized:
            raise ValueError("alpha has no meaning in a uniform buffer. Pass prioritized=True, or leave alpha out.")
        exponent = _DEFAULT_ALPHA if alpha is None else alpha
        count = (envs or check_int("num_envs", default_envs, most=MOST_ENVS)) if episodes else None
        choices = codecs.choices_of(codec) if wanted is None else None
        settings = Settings(exponent if prioritized else None, count, _new_limit(limits, capacity), choices)
        _create(path, capacity, wanted, settings)
    ring = Ring(path)
    stored = ring.settings
    if episodes != (stored.envs is not None):
        raise ValueError(f"{path} is {'a ReplayBuffer' if episodes else 'an EpisodeBuffer'}. Open it with that class.")
    for name, given, found in (
        ("capacity", capacity, ring.capacity),
        ("prioritized", prioritized, stored.alpha is not None),
        ("alpha", alpha, stored.alpha),
        ("envs", envs, stored.envs),
        *((name, given, getattr(stored.limit, name, None)) for name, given in limits.items()),
    ):
        if given is not None and given != found:
            raise ValueError(f"{path} has {name}={found}, not {given}. Leave {name} out, or choose another path.")
    if codec is not None and (schema is None or stored.choices) and not ring.look_for_fields():
        codecs.check_same_choices(path, stored.choices or {}, codecs.choices_of(codec))
    if wanted is not None:
        settle_schema(ring, lambda: codecs.with_choices(wanted, stored.choices or {}, episodes))
    if codec is not None and ring.look_for_fields():
        shown = schemas.shown(ring.store.schema)
        codecs.check_same(path, shown, codecs.compressed(shown, codec, episodes))
    if wanted is not None:
        schemas.check_same(path, ring.store.schema, wanted)
    return ring


def settle_schema(ring: Ring, make: Callable[[], Schema]) -> None:
    """Give a buffer that has no schema this one, unless another process is quicker."""

    def under_lock(schema: Schema) -> None:
        if not ring.store.schema.fields:
            if ring.settings.envs is not None:
                create_tails(ring.path, schema)
            changes.set_ring_fields(ring.store, schema)

    if not ring.look_for_fields():
        schema = make()
        try:
            ring.write(under_lock, schema)
        except SchemaError:
            if not ring.look_for_fields():
                raise
        ring.look_for_fields()


def _new_limit(given: dict[str, Any], capacity: int) -> Limit | None:
    if given and "samples_per_insert" not in given:
        raise ValueError(f"{min(given)} has no meaning without samples_per_insert. Pass that too, or leave it out.")
    limit = Limit(**given) if given else None
    if limit and limit.min_size > capacity:
        raise ValueError(f"min_size={limit.min_size} is above the capacity, {capacity:,}: sampling would wait for ever")
    return limit


def _create(path: str, capacity: int, schema: Schema | None, settings: Settings) -> None:
    needed = 0

    def finish(directory: str) -> None:
        nonlocal needed
        own = sum(file.size(rows) for file, rows in fixed_arrays(settings, capacity).values())
        needed = own + sum(file.stat().st_size for file in Path(directory).rglob("*.npy"))
        with system.needing_space(directory, own):
            create_files(directory, settings, capacity)
        if schema is not None and settings.envs is not None:
            create_tails(directory, schema)
        sync_own_folders(directory)

    try:
        # Synced, so that the same call attaches to it after a power loss.
        create_store(path, schema or Schema._of({}, {}, (0,)), sync=True, capacity=capacity, finish=finish)
    except FileExistsError:
        if not is_store(path):
            raise
    except OSError as error:
        if needed and error.errno in system.NO_SPACE:  # the store counted only its rows
            raise system.no_space(path, needed, error.errno) from None
        raise
