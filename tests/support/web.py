"""A web server for the files of a folder, with ranges, in this process."""

import os
from pathlib import Path

import xxhash

from memmapdict.remote.service import Range
from memmapdict.remote.transfers import read_ranges

from .server import Response, Server, refusal


def read_range(file, start, stop):
    return read_ranges([Range(file, start, stop)])[0]


class WebServer(Server):
    def __init__(self, folder, **options):
        super().__init__(**options)
        self.folder = Path(folder)

    async def answer(self, request, body):
        path = self.folder / request.path.lstrip("/")
        if request.method not in ("GET", "HEAD"):
            return refusal(405)
        if ".." in request.path.split("/") or not path.is_file():
            return refusal(404)
        with path.open("rb") as file:
            size, tag = os.fstat(file.fileno()).st_size, self.tag_of(file)
            if request.headers.get("if-match", tag) != tag:
                return refusal(412)
            headers = {"etag": tag, "accept-ranges": "bytes"}
            start, stop = request.range or (0, size)
            stop = min(stop, size)
            if request.range:
                if start >= size:
                    return Response(416, {**headers, "content-range": f"bytes */{size}"})
                headers["content-range"] = f"bytes {start}-{stop - 1}/{size}"
            headers["content-length"] = stop - start
            body = os.pread(file.fileno(), stop - start, start) if request.method == "GET" else b""
        return Response(206 if request.range else 200, headers, body)

    @staticmethod
    def tag_of(file):
        """A write through a mapping may leave a file's time as it was, so a small file goes by what it holds."""
        status = os.fstat(file.fileno())
        if status.st_size <= 1 << 20:
            return f'"{status.st_size:x}-{xxhash.xxh3_64_hexdigest(file.read())}"'
        return f'"{status.st_size:x}-{status.st_ino:x}-{status.st_mtime_ns:x}"'
