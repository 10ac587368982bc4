"""Which of the time-varying graphs, protocol variants, compression, defences and attacks work together."""

from typing import TYPE_CHECKING

from topologies import SCHEDULES

if TYPE_CHECKING:
    from p2pfl.config.experiment import Experiment

VARYING = "a topology that changes every round"
TRACKING = "gradient tracking"
RELAY = "relay-sum"
COMPRESSION = "[compression]"
DEFENCE = "[defence]"
ATTACK = "[attack]"
ATTACKERS = "attack.name"
MEDIAN = "the median algorithm"
MASKING = "privacy.secure"
NODE_DP = "privacy.dp per node"
EXAMPLE_DP = "privacy.dp per example"
ADAPTIVE_CLIP = "an adaptive clip per node"
STEPS = "train.steps"
DEADLINE = "protocol.deadline or resend = false"
OTHER_UPDATES = "fednova, qfedavg or scaffold"

_PROTOCOLS = {
    VARYING: ("gossip", "push-sum"),
    COMPRESSION: ("gossip",),
    DEFENCE: ("gossip", "async", "aggregator"),
    ATTACK: ("gossip", "async", "push-sum", RELAY, "aggregator", "pooled", "alone"),
    RELAY: (RELAY,),
}
_CLASHES = {
    (VARYING, COMPRESSION): "each new neighbour would need a whole model first",
    (VARYING, TRACKING): "its corrections belong to edges that last",
    (VARYING, MASKING): "sums over changing groups give single models away",
    (COMPRESSION, MASKING): "a masked vector cannot be compressed",
    (COMPRESSION, TRACKING): "the tracker would still travel whole",
    (COMPRESSION, ATTACKERS): "a forged public copy would drag the attacker's own model along",
    (COMPRESSION, DEADLINE): "a missed round calls for a whole model, which could miss every later one",
    (DEFENCE, MASKING): "it must see each node's model, which masking hides",
    (DEFENCE, TRACKING): "an attacker could use the tracker, which it does not examine",
    (DEFENCE, OTHER_UPDATES): "it examines models, and these send other vectors",
    (DEFENCE, MEDIAN): "that is a defence already",
    (RELAY, MASKING): "a leaf's message is its own model",
    (TRACKING, MASKING): "each edge's correction needs that neighbour's own tracker",
    (TRACKING, NODE_DP): "the tracker would leave the node without noise",
    (RELAY, MEDIAN): "it relays sums, not single models",
    (RELAY, ADAPTIVE_CLIP): "it relays only models; give privacy.dp.clip a number",
    (STEPS, EXAMPLE_DP): "the budget is counted in epochs; use train.epochs",
}


def check_methods(experiment: Experiment, varying: bool = False) -> None:
    """Raises ValueError with the reason. That a user's own graph is `varying` shows once it is built."""
    protocol, privacy = experiment.protocol.name, experiment.privacy
    algorithm = experiment.algorithm.family
    varying = varying or experiment.topology.name in SCHEDULES
    level = privacy.dp and privacy.dp.level
    used = {
        VARYING: varying and protocol not in ("aggregator", "pooled", "alone", "vertical"),
        TRACKING: algorithm == "gradienttracking",
        RELAY: protocol == RELAY,
        COMPRESSION: experiment.compression.on,
        DEFENCE: experiment.defence.name != "none",
        ATTACK: experiment.attack.on,
        ATTACKERS: experiment.attack.name != "none",
        MEDIAN: algorithm == "median",
        OTHER_UPDATES: algorithm in ("fednova", "qfedavg", "scaffold"),
        MASKING: privacy.secure,
        NODE_DP: level == "node",
        EXAMPLE_DP: level == "example",
        ADAPTIVE_CLIP: level == "node" and privacy.dp and privacy.dp.clip == "adaptive",
        DEADLINE: experiment.protocol.deadline or not experiment.protocol.resend,
        STEPS: experiment.train.steps,
    }
    for part, protocols in _PROTOCOLS.items():
        if used[part] and protocol not in protocols:
            choices = ", ".join(protocols)
            raise ValueError(f"{part} cannot run under {protocol}; choose protocol.name from {choices}")
        if used[part] and experiment.model.name in ("kmeans", "mocha"):
            raise ValueError(f"{part} is for neural networks, not for {experiment.model.name}")
    for (first, second), reason in _CLASHES.items():
        if used[first] and used[second]:
            raise ValueError(f"{first} cannot be combined with {second}: {reason}")
    if protocol == "push-sum" and varying and experiment.topology.name in ("matchings", "epidemic"):
        raise ValueError(
            f"push-sum keeps a total for every link it has used, and {experiment.topology.name} comes to "
            'use them all; set protocol.name = "gossip"'
        )
