"""Why a kernel cannot go on. It has changed nothing; its caller does the one thing that is asked, and goes on."""


class NeedsChecking(Exception):
    """An index, a value or an `out` is not in a form that can be used as it is. It may be wrong, or only unusual."""


class NeedsMapping(Exception):
    """A row lies in a segment that is not attached, or in a page that is missing from a cache."""


class NeedsLock(Exception):
    """The lock must be waited for, or something must be done under it first: marking, growing or repairing."""
