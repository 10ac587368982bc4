"""The `[model]` table."""

from pathlib import Path
from typing import Any, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from p2pfl.config.section import Section, anchored, built_in_or_own

BUILT_IN = ("linear", "mlp", "cnn", "kmeans", "mocha", "logistic", "secureboost", "transfer")
VERTICAL = ("linear", "logistic", "secureboost", "kmeans", "transfer")


class Model(Section):
    name: Any = "mlp"
    """linear, mlp, cnn, kmeans, mocha or "code.py:function" (from Python also an `nn.Module`, or a function
    making one). Vertical: linear, logistic, secureboost, kmeans or transfer."""
    hidden: list[PositiveInt] = [64]  # noqa: RUF012
    """The width of each hidden layer of the mlp."""
    trees: int = Field(10, ge=1, le=10_000)
    """secureboost: how many trees. A round builds one, so this takes the place of `rounds`."""
    depth: int = Field(3, ge=1, le=12)
    """secureboost: the most splits between a tree's root and a leaf."""
    bins: int = Field(32, ge=2, le=255)
    """secureboost: the most quantile bins of a feature."""
    shrinkage: float = Field(0.3, gt=0, le=1)
    """secureboost: the factor on each tree's leaves."""
    min_leaf: PositiveInt = 10
    """secureboost: the fewest training rows in a leaf."""
    first_tree_alone: bool = False
    """secureboost: the label holder builds the first tree, whose leaves say most about labels, by itself."""
    l2: NonNegativeFloat = 1.0
    """secureboost, mocha, transfer and the vertical regressions: the penalty on squared leaves or weights."""
    clusters: int = Field(2, ge=2, le=1024)
    """kmeans: how many centroids."""
    centroids: list[list[float]] | None = None
    """kmeans: where to start, a row a cluster, in the units that the model sees. Else from the seed."""
    reveal_distances: bool = False
    """Vertical kmeans: allow two parties, though the first then learns the second's partial distances."""
    dimensions: PositiveInt = 16
    """transfer: how many principal components of its features the party without labels keeps."""
    alignment: PositiveFloat = 0.3
    """transfer: how hard the two representations of a shared row are pulled together."""
    coupling: PositiveFloat = 100.0
    """mocha: how hard the models of related nodes are pulled together."""
    key_bits: int = Field(2048, ge=512, le=8192, multiple_of=128)
    """Vertical: the length of Paillier keys. Fewer than 2,048 bits are for trials only."""
    trained: str | None = None
    """Vertical: a finished run. The parties train nothing, and jointly apply that run's model to `data`."""

    @field_validator("trained", mode="before")
    @classmethod
    def _anchor_run(cls, folder: Any, info: ValidationInfo) -> Any:
        return anchored(folder, info) if isinstance(folder, str | Path) else folder

    @model_validator(mode="after")
    def _centroids_fit(self) -> Self:
        if self.centroids is not None:
            if len(self.centroids) != self.clusters:
                raise ValueError(f"centroids has {len(self.centroids)} rows, but clusters is {self.clusters}")
            if len(set(map(len, self.centroids))) > 1:
                raise ValueError("the rows of centroids differ in length")
        return self

    @field_validator("name")
    @classmethod
    def _names_a_model(cls, name: Any, info: ValidationInfo) -> Any:
        return built_in_or_own(name, info, "model", BUILT_IN, _plain, callable(name))

    def check(self, protocol: str, task: str | None) -> None:
        """Raises ValueError if this model cannot run under that protocol, or do that task."""
        if task == "clustering" and self.name != "kmeans":
            raise ValueError('data.task is clustering, which needs model.name = "kmeans"')
        if protocol == "vertical" and self.name not in VERTICAL:
            raise ValueError(f"model.name: a vertical run needs one of {', '.join(VERTICAL)}")
        if protocol != "vertical" and self.trained:
            raise ValueError("model.trained is for vertical runs; use `p2pfl predict`")
        if protocol != "vertical" and self.name in ("logistic", "secureboost", "transfer"):
            hint = '; across rows, "linear" is logistic regression' if self.name == "logistic" else ""
            raise ValueError(f'{self.name} needs protocol.name = "vertical"{hint}')
        if self.name == "mocha" and protocol != "aggregator":
            raise ValueError('mocha needs protocol.name = "aggregator", which relates all the nodes\' models')
        if self.name == "kmeans" and protocol in ("async", "push-sum"):
            raise ValueError(f"kmeans cannot run under {protocol}; choose gossip, aggregator or vertical")


def _plain(name: str) -> str:
    return name.lower().replace("-", "")
