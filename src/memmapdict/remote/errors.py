"""Why a request failed, in words. Of what a server says only its code is shown: the rest may repeat a secret."""

from __future__ import annotations

import errno
import re

from memmapdict.errors import FormatError
from memmapdict.remote.service import RemoteFile

#: The statuses after which the same request may succeed.
PASSING = frozenset({408, 429, *range(500, 600)} - {501, 505})
ADDRESS_ADVICE = (
    "Give the address of the file itself, and any token that it needs in storage_options. On the Hugging Face Hub, "
    "that has /resolve/ in place of /blob/, /tree/ or /raw/."
)
_DENIALS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidSecurity", "AuthenticationRequired")


class ChangedError(FormatError):
    """An object is no longer the version that was read, or that a write was to replace."""


def place_of(file: RemoteFile) -> str:
    return f"{file.url} ({file.about})" if file.about else file.url


def changed(file: RemoteFile, how: str = "has changed") -> ChangedError:
    return ChangedError(
        f"it {how} since it was opened", place=place_of(file), advice="Call refresh(), or open it again."
    )


def missing(place: str, what: str = "file") -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, f"No such {what}", place)


def is_missing_file(error: BaseException) -> bool:
    """And not a whole bucket."""
    return isinstance(error, FileNotFoundError) and error.strerror != "No such bucket"


def web_page(place: str) -> FormatError:
    return FormatError(f"{place} is a web page, not the data", advice=ADDRESS_ADVICE)


def gave_up(place: str, tries: int, cause: str) -> ConnectionError:
    return ConnectionError(f"{place}: gave up after {tries} {'try' if tries == 1 else 'tries'}: {cause}")


def code_in(body: str) -> str:
    """The name that S3, Google and Azure give an error."""
    found = re.search(r"<Code>([A-Za-z.]{1,60})</Code>", body)
    return found[1] if found else ""


def has_expired(status: int, body: str) -> bool:
    return status in (400, 401, 403, 410) and "expired" in body.lower()


def answered(status: int, body: str) -> str:
    code = code_in(body)
    return f"the server answered {status} ({code})" if code else f"the server answered {status}"


def refused(place: str, status: int, body: str, advice: str, region: str = "") -> OSError:
    """For an answer that another try would not change. `advice` is for a lack of rights."""
    code, said = code_in(body), answered(status, body)
    if has_expired(status, body):
        return PermissionError(f"{place}: the signature or the credentials have expired: {said}. {advice}")
    if status in (401, 403) or code in _DENIALS:
        clock = code == "RequestTimeTooSkewed"
        return PermissionError(f"{place}: access is denied: {said}. {'Set the clock right.' if clock else advice}")
    if status in (404, 410):
        return missing(place, "bucket" if code in ("NoSuchBucket", "ContainerNotFound") else "file")
    if found := re.search(r"<Region>([a-z0-9-]+)</Region>", body):
        region = found[1]
    if status == 301 or (region and code.startswith(("Authorization", "IllegalLocation"))):
        where = f"the region {region}" if region else "another region"
        return OSError(f"{place}: the bucket is in {where}. Give that as 'region' in storage_options.")
    return OSError(f"{place}: {said}")
