"""A bucket. obstore finds credentials, signs, lists and writes. Reads are ranges of signed URLs."""

from __future__ import annotations

import os
import re
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from memmapdict.remote import errors, obstore_calls, obstore_process
from memmapdict.remote.clouds import CLOUDS
from memmapdict.remote.links import Link, LinkedService
from memmapdict.remote.options import take_ca_bundle, take_patience
from memmapdict.remote.service import RemoteFile
from memmapdict.remote.transfers import as_version, look_at, read_start

#: How long a signature lasts. One that is refused is made again.
SIGNED_SECONDS = 6 * 3600
SMALLEST_PART, MOST_PARTS = 8 << 20, 10_000
#: The parts of one upload that are on their way at once.
_PARTS = 4
#: The bytes a second below which an upload counts as stalled.
_SLOWEST = 1 << 17
#: In the metadata of a conditional put. If the answer is lost, it tells whose put it was that took effect.
_MARK = "memmapdict_put"
_REFUSED, _NOT_FOUND = "the connection was refused", "the host was not found"
_UNTRUSTED = "the server's certificate is not trusted. Give its authority as 'ca_bundle' in storage_options."


class Bucket(LinkedService):
    can_list = True
    redirects = False

    def __init__(self, scheme: str, name: str, options: dict[str, Any]) -> None:
        variables = ["AWS_CA_BUNDLE"] if scheme == "s3" else []
        super().__init__(take_patience(options), take_ca_bundle(options, *variables))
        self.scheme, self.name = scheme, name
        self._cloud = CLOUDS[scheme](name, options)
        self.origin, self.advice = self._cloud.address, self._cloud.advice
        self._id = uuid.uuid4().hex
        weakref.finalize(self, obstore_calls.forget, self._id).atexit = False

    def url_of(self, key: str) -> str:
        return f"{self.scheme}://{self.name}/{key}" if key else f"{self.scheme}://{self.name}"

    def new_link(self, key: str) -> Link:
        if not key:  # that URL would give a listing
            raise errors.missing(self.url_of(key))
        return self._cloud.unsigned_link(key) or Link(self._call(key, "sign", key, SIGNED_SECONDS), [], may_expire=True)

    def read(self, key: str, most: int) -> tuple[RemoteFile, bytes]:
        return read_start(self, key, most)

    def find(self, keys: Sequence[str]) -> list[RemoteFile | None]:
        looks = iter(look_at(self, [key for key in keys if key]))
        return [look.file if key and (look := next(looks)) else None for key in keys]

    def files(self, folder: str) -> list[RemoteFile]:
        return self._listed(folder, self._call(folder, "files", folder))

    def few_files(self, folder: str) -> list[RemoteFile] | None:
        rows = self._call(folder, "first_files", folder)
        return self._listed(folder, rows) if len(rows) < obstore_calls.LISTED_AT_ONCE else None

    def children(self, folder: str) -> tuple[list[str], list[RemoteFile]]:
        folders, rows = self._call(folder, "children", folder)
        return folders, self._listed(folder, rows)

    def head(self, key: str) -> tuple[RemoteFile, dict[str, str]] | None:
        """A file as it is now and its metadata, or None."""
        [look] = look_at(self, [key])
        if look is None:
            return None
        start = self._cloud.metadata
        metadata = {name.removeprefix(start): value for name, value in look.headers.items() if name.startswith(start)}
        metadata.pop(_MARK, None)
        return look.file, metadata

    def put(
        self,
        key: str,
        source: bytes | Iterable[bytes],
        *,
        size: int | None = None,
        metadata: Mapping[str, str] | None = None,
        replaces: RemoteFile | Literal["nothing", "anything"] = "anything",
    ) -> RemoteFile:
        """Raises `ChangedError` unless what is there is what it `replaces`. With that condition it is one request.

        Pieces need their `size` in all. If they raise, so does this, and the object stays as it was. A part that fails
        is sent again; the whole upload is begun again only if the pieces can be iterated over twice.
        """
        if isinstance(source, bytes | bytearray | memoryview):
            source = bytes(source)
            size = len(source)
        elif size is None:
            raise TypeError("pieces need a size")
        part = max(SMALLEST_PART, -(-size // MOST_PARTS))
        mark = uuid.uuid4().hex
        options: dict[str, Any] = {"attributes": dict(metadata or {}), "chunk_size": part, "max_concurrency": _PARTS}
        if replaces != "anything":
            options["attributes"][_MARK] = mark
            options["mode"] = self._condition(key, replaces)
        if not isinstance(source, bytes) and (size <= part or replaces != "anything"):
            source = b"".join(_Pieces(source, size).begin())
        try:
            etag = self._call(
                key,
                "put",
                key,
                options,
                source if isinstance(source, bytes) else _Pieces(source, size),
                sending=min(size, part * _PARTS) if replaces == "anything" else size,
            )
        except errors.ChangedError:
            [look] = look_at(self, [key])
            if look is None or look.headers.get(self._cloud.metadata + _MARK) != mark:
                raise
            etag = look.file.version
        return RemoteFile(self, key, size, as_version(etag))

    def copy(self, source: str, key: str) -> None:
        """On the server, with its metadata. S3 copies up to 5 GiB in this way."""
        self._call(source, "copy", source, key, sending=_PARTS * SMALLEST_PART)

    def delete(self, keys: Sequence[str]) -> None:
        """One that is missing is no error."""
        if keys:
            self._call(os.path.commonpath(keys), "delete", list(keys))

    def _listed(self, folder: str, rows: list[tuple[str, int, str]]) -> list[RemoteFile]:
        """A console marks a folder by an empty object of its name."""
        return [RemoteFile(self, key, size, as_version(etag)) for key, size, etag in rows if key != folder.strip("/")]

    def _condition(self, key: str, replaces: RemoteFile | str) -> str | dict[str, str]:
        if not isinstance(replaces, RemoteFile):
            return "create"
        if self.scheme != "gs":
            return {"e_tag": replaces.version}
        [look] = look_at(self, [key])
        if look is None or look.file.version != replaces.version:
            raise _lost_race(self.url_of(key))
        return {"e_tag": replaces.version, "version": look.headers["x-goog-generation"]}

    def _call(self, key: str, name: str, *arguments: Any, sending: int = 0) -> Any:
        """obstore retries most failures by itself. The rest are retried here."""
        place, cloud = self.url_of(key), self._cloud
        cloud.check_credentials(place)
        recipe = {
            "id": self._id,
            "cloud": self.scheme,
            "bucket": self.name,
            "config": cloud.config,
            "provider": cloud.provider,
            "allow_http": cloud.address.startswith("http://"),
            "ca_bundle": self.ca_bundle,
            # It is for a whole request. It rises in steps, since each value takes a client of its own.
            "timeout": self.patience.timeout + (1 << sending.bit_length()) // _SLOWEST,
        }
        pieces = arguments[-1] if isinstance(arguments[-1], _Pieces) else None
        tries = 0
        while True:
            recipe["retries"] = min(
                self.patience.retries - tries, self.patience.retries if sending else self.first_retries
            )
            kind, result = obstore_process.call(
                recipe, name, *arguments[:-1], pieces.begin() if pieces else arguments[-1]
            )
            if not kind:
                self.has_answered |= name != "sign"
                return result
            if pieces and pieces.error:
                raise pieces.error
            retried = re.search(r"after (\d+) retries", result)
            tries += 1 + (int(retried[1]) if retried else 0)
            error, may_pass = self._explain(place, name, kind, result, tries)
            del result
            if not may_pass or tries > self.patience.retries or (pieces and pieces.is_spent):
                raise error
            time.sleep(self.patience.pause(1 if isinstance(error, PermissionError) else tries))

    def _explain(self, place: str, name: str, kind: str, text: str, tries: int) -> tuple[Exception, bool]:
        """Our error for one of obstore's, whose text may have a secret, and whether another try may succeed."""
        found = re.search(r"status code: (\d{3})", text)
        status = int(found[1]) if found else 301 if "redirect without LOCATION" in text else 0
        asked = re.search(r"Error performing [A-Z]+ (\S+)", text)
        if kind == "UnknownConfigurationKeyError":
            option = re.search(r"key: ('\w+')", text)
            return ValueError(
                f"storage_options: {option[1] if option else 'one'} is no option for {self.scheme}://"
            ), False
        if kind == "PicklingError":
            return TypeError(
                f"{place}: in a forked process, 'credential_provider' must be importable and pickle"
            ), False
        if kind == "ProfileNotFound":
            return PermissionError(f"{place}: there is no AWS profile {self._cloud.provider!r}"), False
        if kind == "HelperError":
            return errors.gave_up(place, tries, "the process that makes the requests of this forked one ended"), True
        if kind == "InvalidPathError" or "Could not parse path" in text:
            return ValueError(
                f"{place}: no part of a key can be empty, '.' or '..', or have a control character"
            ), False
        if name == "put" and (kind in ("AlreadyExistsError", "PreconditionError") or status == 412):
            return _lost_race(place), False
        is_ours = asked is not None and asked[1].startswith(self.origin.rpartition("/")[0].removesuffix(":/"))
        if name == "sign" or (asked and not is_ours):
            cause = errors.answered(status, text) if status else _cause_in(text) or kind
            return PermissionError(f"{place}: no credentials could be had: {cause}. {self.advice}"), False
        if status in errors.PASSING or errors.code_in(text) == "RequestTimeout":
            return errors.gave_up(place, tries, errors.answered(status, text)), True
        if status:
            return errors.refused(place, status, text, self.advice), errors.has_expired(status, text)
        if cause := _cause_in(text):
            is_mistyped = cause in (_REFUSED, _NOT_FOUND) and tries > self.first_retries
            return errors.gave_up(place, tries, cause), not is_mistyped and cause != _UNTRUSTED
        if code := re.search(r"\(code: (\w+)\)", text):  # one key of many that were to be deleted
            denied = code[1] == "AccessDenied"
            return errors.refused(place, 403 if denied else 400, f"<Code>{code[1]}</Code>", self.advice), False
        return OSError(f"{place}: obstore failed with {kind}. Check storage_options and the credentials."), False


def _cause_in(text: str) -> str:
    """What went wrong with a connection, if anything did."""
    for sign, cause in [
        (r"InvalidCertificate", _UNTRUSTED),
        (r"TimedOut|timed out", "the server did not answer in time"),
        (r"ConnectionRefused", _REFUSED),
        (r"dns error", _NOT_FOUND),
        (r"HTTP error|error sending request|response body", "the connection failed"),
    ]:
        if re.search(sign, text):
            return cause
    return ""


def _lost_race(place: str) -> errors.ChangedError:
    return errors.ChangedError("another writer has changed it", place=place)


class _Pieces:
    """The source of an upload. It keeps the source's own error, which obstore would wrap."""

    def __init__(self, source: Iterable[bytes], size: int) -> None:
        self._source, self._size = source, size
        self.error: BaseException | None = None
        self.is_spent = False

    def begin(self) -> Iterator[bytes]:
        self.is_spent = isinstance(self._source, Iterator)
        size = 0
        try:
            for piece in self._source:
                size += len(piece)
                yield bytes(piece)
            if size != self._size:
                raise ValueError(f"an upload was to have {self._size:,} bytes, and has {size:,}")
        except GeneratorExit:
            raise
        except BaseException as error:
            self.error = error
            raise
