"""Windows. `linux.py` and `posix.py` say what each function must do.

Three rules differ from theirs. A file that is mapped can be neither removed, replaced nor cut short. A folder cannot
be renamed while a file in it is open or mapped. And a lock keeps others from reading the bytes that it covers.
"""

from memmapdict.system.platforms.windows.files import *  # noqa: F403
from memmapdict.system.platforms.windows.locks import *  # noqa: F403
from memmapdict.system.platforms.windows.machine import *  # noqa: F403
from memmapdict.system.platforms.windows.pages import *  # noqa: F403
from memmapdict.system.platforms.windows.sockets import *  # noqa: F403
