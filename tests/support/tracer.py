"""Makes something happen at any line of the package. No file is named, so no move of code can switch a test off."""

import os
import signal
import sys

from support.disk import finish

import memmapdict as md

PACKAGE = os.path.dirname(md.__file__) + os.sep
#: These layers only compute, so a line of theirs stands for the line that called it. They are left out to save time.
PURE = (f"{PACKAGE}schema{os.sep}", f"{PACKAGE}batch{os.sep}")


def at_line(number, happen, work):
    """Run `work`, and call `happen` before the `number`th distinct line of the package that it runs.

    Returns that line's place, or None if `work` has too few, and the result. An exception is noted with the place.
    """
    seen, place = set(), None

    def trace(frame, event, argument):
        nonlocal place
        file = frame.f_code.co_filename
        if place or not file.startswith(PACKAGE) or file.startswith(PURE):
            return None
        if event == "line":
            seen.add((file, frame.f_lineno))
            if len(seen) > number and not in_a_finalizer(frame):
                place = f"{file}:{frame.f_lineno}"
                happen()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        result = work()
    except BaseException as error:
        error.add_note(f"disturbed at {place}")
        raise
    finally:
        sys.settrace(before)
    return place, result


def in_a_finalizer(frame):
    """Python drops an exception that is raised there, so it would interrupt nothing."""
    return frame is not None and (frame.f_code.co_name == "__del__" or in_a_finalizer(frame.f_back))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    raise KeyboardInterrupt


def killed(pid):
    """A child that failed must not count as killed, or a loop over its lines would never end."""
    status = finish(pid)
    assert status in (0, -signal.SIGKILL)
    return status != 0
