import faulthandler
import shutil
import signal
import sys

import pytest
from support.disk import without_syncs


@pytest.fixture(autouse=True)
def no_hang():
    """A test that hangs fails, with the stack of every thread."""

    def stop(number, frame):
        faulthandler.dump_traceback(sys.__stderr__)
        pytest.fail("the test hung")

    before = signal.signal(signal.SIGALRM, stop)
    signal.alarm(100)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)


@pytest.fixture
def path(tmp_path):
    """Where to make a buffer. It is removed afterwards, so that there is nothing to flush at exit."""
    with without_syncs():
        yield tmp_path / "buffer"
    shutil.rmtree(tmp_path, ignore_errors=sys.platform == "win32")
