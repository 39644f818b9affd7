"""The frames of a video at given times, decoded in order."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from typing import Any

from memmapdict.errors import FormatError
from memmapdict.kernels.types import Array

try:
    import av
except ImportError as error:
    raise ImportError(
        "videos need av: pip install 'memmapdict[lerobot]'. Or choose keys that leave the cameras out."
    ) from error

#: FFmpeg would also follow a playlist to other files.
_CONTAINERS = "mov,matroska,avi"
#: The most frames that are decoded only to get past them.
_MOST_SKIPPED = 256
#: A frame may be stored after a keyframe that is shown this much later, and yet need the keyframe before.
_MOST_REORDERED = 16


def frames_at(path: str, times: Iterable[float], fps: float) -> Generator[Array, None, None]:
    """uint8 `[height, width, 3]` frames. Times are rounded to frames, at `fps` or the video's rate if higher."""
    try:
        with av.open(path, container_options={"format_whitelist": _CONTAINERS}) as container:
            if not container.streams.video:
                raise FormatError(f"{path} has no video in it")
            stream, colours = container.streams.video[0], av.video.reformatter.VideoReformatter()
            stream.codec_context.thread_type = "AUTO"
            rate = max(fps, float(stream.average_rate or 0))
            frames, number, frame = _decoded(path, container, stream), -1, None
            for time in times:
                wanted = round(time * rate)
                if not number <= wanted <= number + _MOST_SKIPPED:
                    container.seek(int(max(time - _MOST_REORDERED / rate, 0) / stream.time_base), stream=stream)
                    frames, number = _decoded(path, container, stream), -1
                while number < wanted and (frame := next(frames, None)) is not None:
                    number = round(frame.time * rate)
                if frame is None or number != wanted:
                    found = "ends before" if frame is None else "has no"
                    raise FormatError(f"{path} {found} frame {wanted:,} (at {time:.3f} s), which a step needs")
                yield colours.reformat(frame, format="rgb24").to_ndarray()
    except av.FFmpegError as error:
        if isinstance(error, OSError | MemoryError):
            raise
        raise FormatError(f"{path} is damaged or cut off, or is no video: {error.strerror}") from error


def _decoded(path: str, container: Any, stream: Any) -> Iterator[Any]:
    """A decoder fills in what a frame lacks, and only leaves a mark."""
    for packet in container.demux(stream):
        frames = packet.decode()
        if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
            raise FormatError(f"{path} is damaged or cut off: a frame is incomplete")
        yield from frames
