"""A pytest plugin for the sanitized run: a fork first waits a little for the other threads to sleep.

ASan's allocator takes no care over forks. A thread that has been joined may still be handing its memory back, and a
child that inherits the allocator's lock from it hangs.
"""

import contextlib
import os
import threading
import time
from pathlib import Path


def others_run():
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            state = (task / "stat").read_text().rpartition(")")[2].split()[0]
            if state != "S" and int(task.name) != threading.get_native_id():
                return True
    return False


def wait():
    for _ in range(50):
        if not others_run():
            return
        time.sleep(0.002)


os.register_at_fork(before=wait)
