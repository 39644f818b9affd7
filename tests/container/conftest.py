import numpy as np
import pytest

import memmapdict as md


@pytest.fixture(params=["torch", "numpy"])
def backend(request):
    return request.param


@pytest.fixture
def store(tmp_path):
    """Six rows of dense leaves."""
    data = {"x": np.arange(18, dtype="float32").reshape(6, 3), "n": np.arange(6), "g": {"u": np.zeros(6, "uint8")}}
    return md.save(tmp_path / "store", data, sync=False)


@pytest.fixture
def mixed(tmp_path):
    """Four rows, with a leaf of every kind."""
    data = {
        "n": np.arange(4),
        "tokens": [np.arange(size) + 10 * row for row, size in enumerate([2, 0, 3, 1])],
        "mask": [np.full((row + 1, 4 - row), row, "uint8") for row in range(4)],
        "g": {"text": ["a", "", "né", "d"]},
    }
    return md.save(tmp_path / "mixed", data, sync=False)
