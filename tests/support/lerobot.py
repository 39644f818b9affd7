"""LeRobot's layouts written by hand, which is quick, and lets a test spoil them. tests/heavy has LeRobot's own."""

import json
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FPS = 10
CAMERA = "observation.images.top"
PATHS = {
    "v2": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    "v3": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}


def write_video(path, numbers, size=(16, 32), fps=FPS, at=None):
    """Each frame shows its number, as a grey for each digit. `at` has the frames' places, if there are gaps."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("mpeg4", fps, {"g": "12", "bf": "2", "qmax": "2"})
        stream.codec_context.height, stream.codec_context.width = size
        for place, number in zip(at or range(len(numbers)), numbers, strict=True):
            greys = np.array([[number // 1000, number // 100], [number // 10, number]]) % 10 * 25
            pixels = greys.astype(np.uint8).repeat(size[0] // 2, 0).repeat(size[1] // 2, 1)
            frame = av.VideoFrame.from_ndarray(pixels, "gray")
            frame.pts = place
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def numbers_on(frames):
    corners = np.asarray(frames)[:, [2, 2, -3, -3], [2, -3, 2, -3], 0]
    return (np.rint(corners / 25) @ [1000, 100, 10, 1]).astype(int).tolist()


def write_table(path, columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=1000)


def write_lines(path, rows):
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def write_dataset(root, version, lengths=(3, 1, 4), size=(16, 32), **columns):
    """Step n has the action [n, -n], and a frame that shows n. In v3 all episodes share their files."""
    root, stops = Path(root), np.cumsum(lengths)
    starts, index, episode = stops - lengths, np.arange(stops[-1]), np.repeat(range(len(lengths)), lengths)
    steps = {"action": list(np.float32([index, -index]).T), "timestamp": np.float32((index - starts[episode]) / FPS)}
    steps = pa.table(steps | {"episode_index": episode, "task_index": episode % 2} | columns)
    features = {"action": {"dtype": "float32", "shape": [2]}, CAMERA: {"dtype": "video", "shape": [*size, 3]}}
    data, video = PATHS[version[:2]]
    info = {"codebase_version": version, "fps": FPS, "total_episodes": len(lengths), "chunks_size": 1000}
    (root / "meta").mkdir(parents=True)
    (root / "meta/info.json").write_text(
        json.dumps(info | {"data_path": data, "video_path": video, "features": features})
    )
    episodes = [{"episode_index": number, "length": length} for number, length in enumerate(lengths)]
    if version == "v3.0":
        for row, start, stop in zip(episodes, starts, stops, strict=True):
            row |= {f"{part}/{name}_index": 0 for part in ("data", f"videos/{CAMERA}") for name in ("chunk", "file")}
            row |= {f"videos/{CAMERA}/from_timestamp": start / FPS, f"videos/{CAMERA}/to_timestamp": stop / FPS}
        write_table(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(episodes))
        write_table(root / "meta/tasks.parquet", {"task_index": [1, 0], "__index_level_0__": ["odd", "even"]})
        parts = [(0, stops[-1])]
    else:
        write_lines(root / "meta/episodes.jsonl", episodes)
        write_lines(root / "meta/tasks.jsonl", [{"task_index": 1, "task": "odd"}, {"task_index": 0, "task": "even"}])
        parts = zip(starts, stops, strict=True)
    for number, (start, stop) in enumerate(parts):
        names = {"episode_index": number, "episode_chunk": 0, "chunk_index": 0, "file_index": 0, "video_key": CAMERA}
        write_table(root / data.format(**names), steps[start:stop])
        write_video(root / video.format(**names), range(start, stop), size)
    return root
