"""Spreads big-number work over the cores. It holds the GIL, so threads would not help."""

import mmap
import os
import signal
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from gossip.learner import Array
from p2pfl import forking
from p2pfl.capacity import cores

# A fork costs some milliseconds.
_WORTH_A_PROCESS_SECONDS = 0.05


def spread(work: Callable[[int], bytes], count: int, width: int, seconds_each: float) -> Array:
    """`work(0)`, ..., `work(count - 1)`, each `width` bytes, as the rows of an array.

    Forked helpers see the caller's keys and tables without a copy, and write to shared memory.
    """
    if not count:
        return np.empty((0, width), np.uint8)
    shares = max(1, min(cores(), count, int(count * seconds_each / _WORTH_A_PROCESS_SECONDS)))
    output, caller = mmap.mmap(-1, count * width), os.getpid()

    def do(share: int) -> None:
        for item in range(share, count, shares):
            if share and os.getppid() != caller:
                raise ProcessLookupError
            output[item * width : (item + 1) * width] = work(item)

    helpers: list[int] = []
    try:
        for share in range(1, shares):
            helpers.append(forking.fork() or _help(do, share))
        do(0)
        while helpers:
            status = os.waitstatus_to_exitcode(os.waitpid(helpers[-1], 0)[1])
            helpers.pop()
            if status:
                raise ChildProcessError(f"a process that did cryptography ended with status {status}")
    finally:
        for helper in helpers:
            os.kill(helper, signal.SIGKILL)
            os.waitpid(helper, 0)
    return np.frombuffer(output, np.uint8).reshape(count, width)


def _help(do: Callable[[int], None], share: int) -> NoReturn:
    try:
        # An inherited socket would keep a dead party's connections open, and hide its death.
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        do(share)
        os._exit(0)
    finally:
        os._exit(1)
