"""The one error for a call that this operating system cannot serve."""

from __future__ import annotations

import errno

from memmapdict.system.platforms import current
from memmapdict.system.platforms.common import Ability


def require(ability: Ability, call: str, advice: str) -> None:
    """Call it before anything is changed."""
    if reason := current.LACKS.get(ability):
        raise OSError(errno.ENOTSUP, f"{call} does not work here: {reason}. {advice}")
