"""A limit on file size stands in for a full disk. tests/heavy/test_full_mounts.py fills real ones."""

import pytest
from support.full_disk import FullDiskTests, SizeLimit


@pytest.fixture
def disk(tmp_path):
    return SizeLimit(tmp_path)


class TestSizeLimit(FullDiskTests):
    pass
