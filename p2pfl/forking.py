"""The one way in which a process is forked."""

import contextlib
import os
import sys
import warnings


def fork() -> int:
    flush()  # else the child would print again what the parent had not yet written
    # Python warns of other threads; the child uses none of their locks, and torch has one thread.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return os.fork()


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError, OSError):
            stream.flush()
