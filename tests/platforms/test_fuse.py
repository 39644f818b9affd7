"""On a real FUSE mount, where a removed file that is still open stays in its folder under a hidden name."""

import os
import subprocess
import time

import pytest
from platforms import scenarios


@pytest.fixture
def mount(tmp_path):
    """A folder on bindfs, and the folder on the disk that it shows."""
    folder, disk = tmp_path / "fuse", tmp_path / "disk"
    folder.mkdir()
    disk.mkdir()
    with subprocess.Popen(["bindfs", "-f", disk, folder]) as daemon:
        try:
            while not os.path.ismount(folder):
                assert daemon.poll() is None
                time.sleep(0.005)
            yield folder, disk
        finally:
            subprocess.run(["umount", "--lazy", folder], check=False)
            daemon.kill()


def test_this_mount_does_keep_an_open_file(mount):
    folder, disk = mount
    with open(folder / "file", "w"):
        os.unlink(folder / "file")
        assert [name[:12] for name in os.listdir(disk)] == [".fuse_hidden"]
    scenarios.assert_only(disk, [])


@pytest.mark.parametrize("scenario", scenarios.ALL + scenarios.WITH_TORCH)
def test_under_readers(mount, scenario):
    scenarios.run(scenario, mount[0], disk=mount[1])
