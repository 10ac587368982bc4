"""Where a launcher's nodes run. Only the way of starting a node, and its line, differ from place to place."""

import contextlib
import gc
import os
import resource
import secrets
import signal
import socket
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import zmq

from p2pfl import forking
from p2pfl.config.experiment import Experiment
from p2pfl.errors import BadInput
from p2pfl.report.folder import write_json
from p2pfl.report.table import Row
from p2pfl.runtime import footprint
from p2pfl.runtime.line import Line
from p2pfl.runtime.node import failure
from p2pfl.runtime.plan import Plan, planned
from p2pfl.runtime.process import LaunchedNode
from p2pfl.runtime.supervisor import Birth, Ending
from p2pfl.runtime.transport import Peer, Transport

MAX_NODES = 512


class Life(Protocol):
    """One incarnation of a node, as the launcher holds it. It reads like a `Line`."""

    def fileno(self) -> int: ...

    def offer(self, value: Any) -> bool: ...

    def receive(self) -> list[Any]: ...

    def end(self) -> str:
        """Kills it if it still runs, and says how it ended."""


class Machines(Protocol):
    def planned(self, experiment: Experiment) -> contextlib.AbstractContextManager[Plan]:
        """Makes the machines ready to start nodes, and lets them go afterwards."""

    def start(self, birth: Birth, checkpoints: Path) -> Life: ...

    def note(self, run_folder: Path) -> None:
        """Called when round 1 begins, and after each later start."""

    def scores(self, endings: dict[int, Ending]) -> Row:
        """The final model's, where the test rows are not on the launcher's machine."""


class Fork(Line):
    """A node in a child process, which shares its parent's imports, data and traced model."""

    def __init__(self, node: int, serve: Callable[[Line], None], siblings: Iterable[Line]) -> None:
        ours, theirs = socket.socketpair()
        self.pid: int | None = forking.fork()
        if self.pid:
            theirs.close()
            super().__init__(ours)
            return
        line = Line(theirs)
        try:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the launcher's to handle
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            ours.close()
            for sibling in siblings:
                sibling.close()  # else it would not notice the launcher's death
            serve(line)
        except ConnectionError:
            pass
        except Exception as error:
            line.send(("failed", str(failure(error, node))))
        finally:
            os._exit(1)

    def kill(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)

    def end(self) -> str:
        assert self.pid
        self.kill()
        self.close()
        status, self.pid = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]), None
        return f"killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


@contextlib.contextmanager
def ready_to_fork(plan: Plan) -> Iterator[None]:
    allow_many_sockets()
    plan.prepare()
    # A collection in a child would write to, and so copy, every page that holds an object.
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def allow_many_sockets() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def reserve_port(host: str, port: int = 0) -> socket.socket:
    """Bound but not listening: the node can bind it too, and nothing else gets it while the node is down."""
    reserved = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind((host, port))
    return reserved


class ThisMachine:
    @contextlib.contextmanager
    def planned(self, experiment: Experiment) -> Iterator[Plan]:
        # A real node trains one model, in a process that is forked from this one.
        with planned(experiment, workers=1) as plan, contextlib.ExitStack() as stack:
            if plan.size > MAX_NODES:
                raise BadInput(
                    f"launch starts at most {MAX_NODES} processes on one machine; "
                    f"simulate {plan.size} nodes instead"
                )
            footprint.check(plan, real=True)
            stack.enter_context(ready_to_fork(plan))
            ports = [stack.enter_context(reserve_port("127.0.0.1")) for _ in range(plan.size)]
            self._plan = plan
            self._keys = [zmq.curve_keypair() for _ in ports]
            self._roster = [
                Peer(f"tcp://127.0.0.1:{port.getsockname()[1]}", public)
                for port, (public, _) in zip(ports, self._keys, strict=True)
            ]
            self._run = secrets.randbits(64) | 1
            self._forks: dict[int, Fork] = {}
            yield plan

    def start(self, birth: Birth, checkpoints: Path) -> Life:
        def serve(line: Line) -> None:
            patience = self._plan.experiment.protocol.failure_timeout
            transport = Transport(birth.node, self._roster, self._keys[birth.node][1], patience)
            transport.run = self._run
            LaunchedNode(self._plan, birth, transport, line, checkpoints).serve()

        fork = self._forks[birth.node] = Fork(birth.node, serve, self._forks.values())
        return fork

    def note(self, run_folder: Path) -> None:
        forks = map(self._forks.get, range(self._plan.size))
        write_json(run_folder / "pids.json", [fork and fork.pid for fork in forks])

    def scores(self, endings: dict[int, Ending]) -> Row:
        return {}
