"""The `p2pfl` command. Exit status: 0 finished, 1 the run failed, 2 bad input, 130 interrupted."""

import argparse
import atexit
import gc
import signal
import sys

from p2pfl import usercode
from p2pfl.commands import (
    keygen,
    launch,
    node,
    predict,
    report,
    simulate,
    split,
    status,
    sweep,
    topology,
    trees,
)
from p2pfl.errors import BadInput, RunFailed

COMMANDS = (simulate, launch, keygen, node, status, sweep, report, predict, topology, trees, split)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="p2pfl", description="Peer-to-peer federated learning.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in COMMANDS:
        module.register(commands)
    options = parser.parse_args(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `kill` cleans up as Ctrl-C does
    atexit.register(_skip_last_collections)
    try:
        return options.action(options) or 0
    except BadInput as error:
        message, code = str(error), 2
    except (RunFailed, OSError) as error:
        message, code = str(error) + _notes(error), 1
    except KeyboardInterrupt as error:
        message, code = "interrupted" + _notes(error), 130
    print(f"p2pfl: {message}", file=sys.stderr)
    return code


def _skip_last_collections() -> None:
    """Tearing torch down takes a sixth of a short run. But a user's file may have left a log to flush."""
    if not usercode.any_loaded():
        gc.freeze()


def _notes(error: BaseException) -> str:
    return "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
