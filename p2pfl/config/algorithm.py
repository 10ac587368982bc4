"""The `[algorithm]` table, and which algorithms work with which optimisers and protocols."""

from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from p2pfl.config.section import Section, built_in_or_own
from p2pfl.config.train import Train

NAMES = (
    *("fedsgd", "fedavg", "fedavgm", "fedprox", "fednova", "scaffold", "feddyn"),
    *("fedadam", "fedyogi", "fedadagrad", "qfedavg", "median", "fedsam", "fedasam"),
    *("gradienttracking", "quasiglobalmomentum", "diloco"),
)


class Algorithm(Section):
    """How nodes train and how their updates become the next model."""

    name: Any = "fedavg"
    """fedsgd, fedavg, fedavgm, fedprox, fednova, scaffold, feddyn, fedadam, fedyogi, fedadagrad, qfedavg,
    median, fedsam, fedasam, gradient-tracking, quasi-global-momentum, diloco, or "code.py:Name"."""
    mu: float = Field(0.01, ge=0)
    """fedprox: the strength of the pull toward the round's starting model."""
    alpha: float = Field(0.01, gt=0)
    """feddyn: the strength of the dynamic regulariser."""
    q: float = Field(0.2, ge=0)
    """qfedavg: how much more a node with a high loss counts; 0 is FedAvg."""
    rho: float | None = Field(None, gt=0)
    """fedsam, fedasam: the radius of the neighbourhood; 0.05 for fedsam and 0.5 for fedasam unless set."""
    eta: float = Field(0.2, ge=0)
    """fedasam: added to each weight's magnitude when the neighbourhood is scaled."""
    server_lr: float | None = Field(None, gt=0)
    """The outer step's rate; unless set, 1 for fedavgm and scaffold, 0.01 for fedadam and fedyogi, 0.1 for
    fedadagrad, and 0.7 for diloco."""
    server_momentum: float = Field(0.9, ge=0, lt=1)
    """fedavgm, diloco: the outer step's momentum."""
    beta1: float | None = Field(None, ge=0, lt=1)
    """The first moment's decay; unless set, 0 for fedadagrad and else 0.9. Also quasi-global-momentum's β."""
    beta2: float = Field(0.99, ge=0, lt=1)
    """fedadam, fedyogi: the second moment's decay."""
    tau: float = Field(0.001, gt=0)
    """fedadam, fedyogi, fedadagrad: the degree of adaptivity; the second moment starts at its square."""
    swa_start: float | None = Field(None, gt=0)
    """Turns on stochastic weight averaging: its first round or, below 1, the share of rounds before it."""
    swa_cycle: int = Field(1, ge=1)
    """SWA: the rounds in one cycle of the learning rate; the model that ends each cycle is averaged."""
    swa_lr: float | None = Field(None, gt=0)
    """SWA: the local learning rate that each cycle falls from; train.lr unless set."""
    swa_min_lr: float | None = Field(None, gt=0)
    """SWA: the rate that ends a cycle of two or more rounds; a hundredth of swa_lr unless set."""

    @property
    def family(self) -> Any:
        """The built-in name, also for a user's class that derives from a built-in one."""
        return getattr(self.name, "name", self.name)

    @field_validator("name")
    @classmethod
    def _known(cls, name: Any, info: ValidationInfo) -> Any:
        return built_in_or_own(name, info, "algorithm", NAMES, _plain, hasattr(name, "combine"))

    @field_validator("swa_start")
    @classmethod
    def _share_or_round(cls, start: float | None) -> float | None:
        if start is not None and start > 1 and not start.is_integer():
            raise ValueError(f"{start} is neither a round nor a share of the rounds below 1")
        return start


def _plain(name: str) -> str:
    return "".join(letter for letter in name.lower() if letter not in "-_ ").replace("fedmedian", "median")


_PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "diloco": {"protocol": {"name": "aggregator"}, "train": {"optimizer": "adamw", "keep_optimizer": True}},
}


def with_preset(tables: Any) -> Any:
    """An experiment's tables, with what its algorithm's paper prescribes wherever they say nothing."""
    algorithm = tables.get("algorithm") if isinstance(tables, dict) else None
    name = algorithm.get("name") if isinstance(algorithm, dict) else None
    for section, defaults in _PRESETS.get(_plain(name), {}).items() if isinstance(name, str) else ():
        if isinstance(given := tables.get(section, {}), dict):
            tables = tables | {section: defaults | given}
    return tables


_NEEDS_SGD = {
    "gradienttracking": "it reads the mean gradient off the distance that SGD moved",
    "quasiglobalmomentum": "it reads the mean gradient off the distance that SGD moved",
    "fedsgd": "its update is one plain gradient step",
    "fednova": "it reads the mean gradient off the distance that SGD moved",
    "scaffold": "it reads the mean gradient off the distance that SGD moved",
    "qfedavg": "it takes 1 / train.lr for the loss's Lipschitz constant",
}
_NEEDS_AGGREGATOR = {
    "diloco": "its outer step acts on moves that all nodes made from one shared model",
    "fednova": "it rescales steps that all nodes took from one shared model",
    "qfedavg": "it reweights steps that all nodes took from one shared model",
    "scaffold": "its control variate is a mean over the whole federation",
    "feddyn": "its correction, taken over neighbours alone, diverges on most graphs",
}
_OUTER_STEP = ("fedavgm", "fedadam", "fedyogi", "fedadagrad")


def check_combination(algorithm: Algorithm, train: Train, protocol_name: str) -> None:
    """Raises ValueError with the reason if these cannot work together.

    A user's class is held to the rules of the built-in algorithm that it derives from.
    """
    name = algorithm.family
    use_aggregator = 'set protocol.name = "aggregator"'

    if name in _NEEDS_SGD and train.optimizer != "sgd":
        raise ValueError(f'{name} needs train.optimizer = "sgd": {_NEEDS_SGD[name]}')
    if name == "quasiglobalmomentum" and train.momentum:
        raise ValueError(f"{name} takes the place of local momentum; set train.momentum = 0")
    if name == "gradienttracking" and protocol_name != "gossip":
        raise ValueError(
            f"{name} needs both ends of each edge to mix in the same round; set protocol.name = "
            '"gossip", or choose scaffold, its counterpart under the aggregator'
        )
    if name in ("fednova", "scaffold", "gradienttracking") and train.momentum and train.keep_optimizer:
        raise ValueError(
            f"{name} would take momentum left from the last round for this round's gradients; "
            "set train.keep_optimizer = false"
        )
    rates = train.lr if isinstance(train.lr, list) else [train.lr]
    if name in _NEEDS_SGD and name != "fedsgd" and not all(rates):
        raise ValueError(f"{name} divides by the learning rate; set train.lr above 0")
    if train.patience and protocol_name != "aggregator":
        raise ValueError(f"train.patience needs one shared model to judge and stop; {use_aggregator}")

    if protocol_name in ("gossip", "async", "push-sum", "relay-sum") and name in _NEEDS_AGGREGATOR:
        raise ValueError(
            f"{name} cannot run under {protocol_name}: {_NEEDS_AGGREGATOR[name]}; {use_aggregator}"
        )
    has_momentum = algorithm.beta1 if name == "fedadagrad" else name in _OUTER_STEP
    if has_momentum and protocol_name in ("async", "relay-sum"):
        raise ValueError(
            f"{name} cannot run under {protocol_name}: momentum toward stale models drives nodes apart; "
            'set protocol.name to "gossip" or "aggregator"'
        )
    # The outer step also acts on the pull between neighbours, whose gain 1 − λ(W) can be nearly 2.
    stable_lr = 1 + algorithm.server_momentum
    if name == "fedavgm" and protocol_name == "gossip" and (algorithm.server_lr or 1) > stable_lr:
        raise ValueError(
            f"fedavgm under gossip can drive neighbours apart; keep algorithm.server_lr at most {stable_lr:g}"
        )
    if protocol_name == "push-sum" and (name in (*_OUTER_STEP, "median") or algorithm.swa_start):
        what = "algorithm.swa_start" if algorithm.swa_start else name
        raise ValueError(
            f"{what} cannot run under push-sum, which only adds models up; "
            'set protocol.name to "gossip" or "aggregator"'
        )
