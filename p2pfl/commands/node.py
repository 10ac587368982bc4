from pathlib import Path
from typing import Any

from p2pfl.commands.options import Options, add_run_options, command, destination_of, experiment_of
from p2pfl.config.experiment import Experiment
from p2pfl.errors import BadInput
from p2pfl.report import folder
from p2pfl.report.run import Run


def register(commands: Any) -> None:
    parser = command(commands, "node", "run one node of a federation, on this machine and its data", _node)
    add_run_options(parser)
    parser.add_argument("--roster", type=Path, required=True, help="every node's entry from `p2pfl keygen`")
    parser.add_argument("--key", type=Path, required=True, metavar="NAME.key", help="this node's private key")
    parser.add_argument("--data", type=Path, metavar="PATH", help="this node's rows, in place of data.source")
    parser.add_argument("--wait", type=float, default=600, metavar="SECONDS", help="for the others; 600")
    parser.add_argument("--listen", metavar="IP:PORT", help="if not the roster's address, as behind NAT")


def _node(options: Options) -> None:
    from p2pfl.lan.roster import place_of, read_key, read_roster

    experiment, out = experiment_of(options), destination_of(options)
    _check(experiment)
    if not 0 < options.wait < 1e7:
        raise BadInput("--wait takes a positive number of seconds")
    roster, key = read_roster(options.roster), read_key(options.key)
    node = place_of(key, roster)

    from p2pfl.lan.standalone import own_source, run_node

    experiment, own_rows = own_source(experiment, node, options.data)
    if folder.is_finished(out, experiment, options.resume):
        return print(Run(out))
    if isinstance(out, str):
        out = f"{out}-{roster[node].name}"
    print(
        run_node(
            experiment,
            options.roster,
            roster,
            node,
            key,
            own_rows,
            out,
            options.resume,
            options.wait,
            options.listen,
            not options.quiet,
        )
    )


def _check(experiment: Experiment) -> None:
    protocol = experiment.protocol
    for setting, is_set in {
        "faults": experiment.faults,
        f'protocol.name = "{protocol.name}"': protocol.name in ("pooled", "alone"),
        "protocol.repair = false": not protocol.repair,
    }.items():
        if is_set:
            raise BadInput(f"{setting} is for studies under simulate or launch; leave it out for a real node")
