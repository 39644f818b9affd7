"""The names in a store's directory. Any key gets a name that is safe, and its own, on any common file system."""

from __future__ import annotations

import hashlib
import re

from memmapdict.schema.keys import Key

SCHEMA, STATE, LOCK = "schema.yaml", "state", "lock"
#: The start of the library's other names. No encoded key has it.
OWN = "@"
#: Lists the files of a change of keys that is under way.
PENDING = f"{OWN}pending"
#: Says how far `md.build` has got, until it finishes.
BUILD = f"{OWN}build"
#: Names the host whose turn it is to write, on a file system that hosts share.
WRITER = f"{OWN}writer"
#: Holds the draft of the leaves that `map` is adding.
MAP = f"{OWN}map"
#: A buffer's own files; and among them, the leaves of the last observations of its episodes.
REPLAY = f"{OWN}replay"
TAILS = f"{REPLAY}/tails"
#: Its settings, which every buffer has; and the latest update of its rows.
SETTINGS, JOURNAL = f"{REPLAY}/settings.json", f"{REPLAY}/journal"
#: With a number after it, the folder in which a repair has kept what it dropped or changed.
REPAIR = f"repair{OWN}"
_LONGEST = 120
_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyz0123456789_-.")
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)")
_RISKY_DOT = re.compile(r"^\.|\.(?=(npy|yaml)?$)")


def may_hold_leaves(folder: str) -> bool:
    """By the name of a folder in a store."""
    return not folder.startswith(".") and OWN not in folder


def encode(name: str) -> str:
    """One name of a key, as it is spelt on disk."""
    text = "".join(
        chr(byte) if byte in _PLAIN else f"+{chr(byte)}" if 65 <= byte <= 90 else f"%{byte:02X}"
        for byte in name.encode()
    )
    text = _RISKY_DOT.sub("%2E", text) or "%"
    if _DEVICE.match(text):
        text = _escape_first(text)
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST - 33]}~{hashlib.sha256(name.encode()).hexdigest()[:32]}"
    return text


def folder(group: Key) -> str:
    """The folder of a group, from the store's directory."""
    top = encode(group[0])
    return "/".join([_escape_first(top) if top in (STATE, LOCK) else top, *map(encode, group[1:])])


def stem(key: Key) -> str:
    """The path of a leaf's files from the store's directory, less the ending."""
    return f"{folder(key[:-1])}/{encode(key[-1])}" if len(key) > 1 else encode(key[0])


def _escape_first(text: str) -> str:
    return f"%{ord(text[0]):02X}{text[1:]}"
