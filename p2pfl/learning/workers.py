"""Forked processes that run the same function as their parent. They inherit lambdas, classes and data."""

import contextlib
import gc
import multiprocessing
import os
import queue
import signal
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from p2pfl import forking, usercode
from p2pfl.errors import RunFailed

PARENT_CHECK_S = 0.2


class WorkerDied(Exception):
    """Says how."""


class Worker:
    def __init__(self, serve: Callable[[bytes], Any]) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        parent = os.getpid()
        self._pid = forking.fork()
        if self._pid == 0:
            self._pipe.close()
            _work(serve, theirs, parent)
        theirs.close()
        self.close = weakref.finalize(self, _end, self._pid, self._pipe, parent)

    def fileno(self) -> int:
        """Readable when `receive` would not wait."""
        return self._pipe.fileno()

    def send(self, request: bytes) -> None:
        # A worker that has died is found out by `receive`.
        with contextlib.suppress(OSError):
            self._pipe.send_bytes(request)

    def receive(self) -> Any:
        try:
            reply = self._pipe.recv()
        except EOFError, OSError:
            code = self.close() or 0
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise WorkerDied(how + " (out of memory?)" * (code == -signal.SIGKILL)) from None
        if isinstance(reply, RunFailed):
            raise reply
        return reply


def _work(serve: Callable[[bytes], Any], pipe: Connection, parent: int) -> NoReturn:
    try:
        # Ctrl-C reaches the whole process group, and it is the parent that ends the run.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # A collection would write to, and so copy, every page of inherited objects.
        gc.freeze()
        requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(pipe, parent, requests), daemon=True).start()
        while True:
            request = requests.get()
            try:
                reply = serve(request)
            except Exception as error:
                reply = RunFailed(str(error) if isinstance(error, RunFailed) else usercode.describe(error))
            forking.flush()
            pipe.send(reply)
    finally:
        os._exit(1)


def _listen(pipe: Connection, parent: int, requests: queue.SimpleQueue[bytes]) -> NoReturn:
    """Reads while the worker is busy, so that it and its parent never both wait to be heard.

    Later workers inherit the parent's end of the pipe, so its SIGKILL need not show there.
    """
    try:
        while os.getppid() == parent:
            if pipe.poll(PARENT_CHECK_S):
                requests.put(pipe.recv_bytes())
    finally:
        os._exit(1)


def _end(pid: int, pipe: Connection, parent: int) -> int | None:
    if os.getpid() != parent:
        return None
    pipe.close()
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return None
