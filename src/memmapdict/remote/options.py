"""The `storage_options` that every service takes. No message shows a value, which may be a misplaced secret."""

from __future__ import annotations

import importlib.util
import math
import os
import random
import ssl
from typing import Any, NamedTuple


class Patience(NamedTuple):
    #: How often a request is repeated.
    retries: int = 9
    #: The seconds for which a server may send nothing.
    timeout: float = 20.0

    @staticmethod
    def pause(failures: int) -> float:
        """It doubles, and is drawn, so that those who failed together do not return together."""
        return min(0.025 * 2 ** min(failures, 10), 15.0) * random.SystemRandom().uniform(0.5, 1)


def take_patience(options: dict[str, Any]) -> Patience:
    """Removes its options. They may be text, as from the command line."""
    usual = Patience()
    retries, timeout = _number(options.pop("retries", usual.retries)), _number(options.pop("timeout", usual.timeout))
    if not (retries >= 0 and retries.is_integer()):
        raise ValueError("storage_options: 'retries' must be a whole number, 0 or more")
    if not 0 < timeout <= 1e6:
        raise ValueError("storage_options: 'timeout' must be a number of seconds, above 0 and at most a million")
    return Patience(int(retries), timeout)


def take_ca_bundle(options: dict[str, Any], *variables: str) -> str | None:
    """The file of certificates that the options or the environment name."""
    if given := options.pop("ca_bundle", None):
        if not os.path.isfile(given):
            raise FileNotFoundError("storage_options: 'ca_bundle' must be the path of a file of certificates")
        return os.path.abspath(given)
    paths = (os.environ.get(name, "") for name in (*variables, "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
    return next(filter(os.path.isfile, paths), None)


def usual_ca_bundle() -> str | None:
    """Python's, since the path that is built into pycurl's wheel is that of another system."""
    if found := ssl.get_default_verify_paths().cafile:
        return found
    return importlib.import_module("certifi").where() if importlib.util.find_spec("certifi") else None


def is_on(name: str, value: object) -> bool:
    text = str(value).lower()
    if text not in ("true", "1", "yes", "on", "false", "0", "no", "off", ""):
        raise ValueError(f"storage_options: {name!r} must be true or false")
    return text in ("true", "1", "yes", "on")


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
