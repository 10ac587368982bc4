"""The federated algorithms, by the names in their papers. Each is FedAvg with some parts replaced."""

from p2pfl import usercode
from p2pfl.config.algorithm import Algorithm
from p2pfl.learning.algorithms.diloco import DiLoCo
from p2pfl.learning.algorithms.fedavg import FedAvg, FedSGD
from p2pfl.learning.algorithms.feddyn import FedDyn
from p2pfl.learning.algorithms.fednova import FedNova
from p2pfl.learning.algorithms.fedopt import FedAdagrad, FedAdam, FedAvgM, FedYogi
from p2pfl.learning.algorithms.fedprox import FedProx
from p2pfl.learning.algorithms.fedsam import FedASAM, FedSAM
from p2pfl.learning.algorithms.median import Median
from p2pfl.learning.algorithms.qfedavg import QFedAvg
from p2pfl.learning.algorithms.quasiglobal import QuasiGlobalMomentum
from p2pfl.learning.algorithms.scaffold import Scaffold
from p2pfl.learning.algorithms.tracking import GradientTracking
from p2pfl.learning.jobs import LocalRule

__all__ = ["BUILT_IN", "FedAvg", "LocalRule", "build"]

BUILT_IN: dict[str, type[FedAvg]] = {
    algorithm.name: algorithm
    for algorithm in (
        *(FedSGD, FedAvg, FedAvgM, FedProx, FedNova, Scaffold, FedDyn),
        *(FedAdam, FedYogi, FedAdagrad, QFedAvg, Median, FedSAM, FedASAM),
        *(GradientTracking, QuasiGlobalMomentum, DiLoCo),
    )
}


def build(settings: Algorithm) -> FedAvg:
    algorithm = usercode.instance("algorithm.name", settings.name, BUILT_IN, FedAvg, __name__)
    algorithm.settings = settings
    return algorithm
