import numpy as np
import pytest
from support.cli import save


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def store(here):
    data = {
        "x": np.arange(20, dtype=np.float32).reshape(10, 2),
        "next": {"reward": np.arange(10)},
        "boxes": [np.full((row, 4), row, np.int16) for row in range(10)],
        "text": ["é" * row for row in range(10)],
    }
    return save("data", data, attrs={"split": "train"})


@pytest.fixture
def shards(here):
    for number in (10, 2, 1):
        save(f"runs/ep_{number}", {"x": np.full(2, number), "y": np.zeros(2)})
    return "runs/ep_"
