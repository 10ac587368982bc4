"""How much memory a run on this machine needs, so that one that cannot fit is refused before it starts."""

from p2pfl.capacity import free_bytes
from p2pfl.errors import BadInput
from p2pfl.runtime.plan import Plan

ACTOR_BYTES = 20 * 2**10
PROCESS_BYTES = 30 * 2**20
"""What a launched node does not share with the others, before its model."""


def check(plan: Plan, real: bool) -> None:
    needed, free = estimate(plan, real), free_bytes()
    if needed > free:
        raise BadInput(
            f"{plan.size:,} nodes with a model of {plan.model_bytes / 2**20:,.1f} MiB need about "
            f"{needed / 2**30:,.1f} GiB of memory, and {free / 2**30:,.1f} GiB are free; "
            "use fewer nodes or a smaller model"
        )


def estimate(plan: Plan, real: bool) -> int:
    """Bytes besides the data, which is loaded by now. It errs low, so as to refuse no run that would fit."""
    experiment = plan.experiment
    train, protocol, algorithm = experiment.train, experiment.protocol.name, experiment.algorithm.family
    if protocol == "vertical":
        return 0
    moments = (2 if train.optimizer != "sgd" else bool(train.momentum)) * train.keep_optimizer
    remembered = moments + (algorithm in ("scaffold", "feddyn", "quasiglobalmomentum"))
    # What a node remembers is replaced only when its round ends, so one that trains holds it twice.
    vectors = plan.cohort * (1 + remembered) + min(plan.size, plan.cohort * experiment.rounds) * remembered
    if plan.aggregated:
        vectors += 2 * plan.cohort * experiment.privacy.secure  # masked values have 64 bits
    else:
        links = plan.graph.number_of_edges() * (1 if plan.graph.is_directed() else 2)
        vectors += plan.size * (5 if protocol == "relay-sum" else 1) + links * _vectors_on_a_link(plan)
    if real:
        # A process shares no vector with another, and receives its own copy of each neighbour's.
        return plan.size * PROCESS_BYTES + (vectors + plan.size) * plan.model_bytes
    return plan.size * ACTOR_BYTES + vectors * plan.model_bytes


def _vectors_on_a_link(plan: Plan) -> int:
    experiment = plan.experiment
    if experiment.protocol.name == "push-sum":
        return 4  # running totals in double precision, the last round's and this one's
    tracking = experiment.algorithm.family == "gradienttracking"
    return 2 * (experiment.privacy.secure or experiment.compression.on or tracking)
