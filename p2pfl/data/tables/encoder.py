"""Step 4: from a table's values to the model's inputs."""

from typing import Self

import numpy as np

from gossip.learner import Array
from p2pfl.capacity import memory_bytes
from p2pfl.data.tables import moments
from p2pfl.data.tables.schema import Feature, Plain, Schema
from p2pfl.errors import BadInput


class Scale(Plain):
    centre: float = 0.0
    unit: float = 1.0
    marks_gaps: bool = True
    """Whether one more input says that the value was missing."""


class Encoder(Plain):
    agreed: Schema
    scales: list[Scale]
    """One a feature."""
    label: Scale
    """A regression is trained on scaled labels, so that one learning rate suits grams and house prices."""

    @classmethod
    def fit(cls, schema: Schema, summed: Array) -> Self:
        """`summed` is the sum of every site's `statistics`, right to within 0.5 in each entry."""
        found = [
            Scale(centre=each.mean, unit=each.deviation or 1.0, marks_gaps=each.has_gaps)
            for each in moments.moments(summed)
        ]
        label = _declared(schema.label_range if schema.task == "regression" else None)
        if moments.measures_label(schema):
            label = found.pop()
        measured = dict(zip(moments.measured(schema), found, strict=True))
        scales = [measured.get(place) or _declared(each.range) for place, each in enumerate(schema.features)]
        return cls(agreed=schema, scales=scales, label=label)

    @property
    def inputs(self) -> list[str]:
        """The name of each input of the model."""
        pairs = zip(self.agreed.features, self.scales, strict=True)
        return [name for feature, scale in pairs for name in _inputs(feature, scale)]

    def encode(self, values: Array) -> Array:
        """Float32 rows, from `Schema.values`. A missing number becomes the centre."""
        shape = len(values), len(self.inputs)
        if 4 * shape[0] * shape[1] > memory_bytes() // 2:
            raise BadInput(
                f"{shape[0]:,} rows of {shape[1]:,} inputs would fill over half of this machine's memory; "
                "set data.limit, or name columns with many categories in data.ignore"
            )
        x, start = np.zeros(shape, np.float32), 0
        for column, feature, scale in zip(values.T, self.agreed.features, self.scales, strict=True):
            gaps = np.isnan(column)
            if feature.categories is None:
                x[:, start] = np.where(gaps, 0, _scaled(column, feature.range, scale))
            else:
                rows = np.flatnonzero(column >= 0)
                x[rows, start + column[rows].astype(np.int64)] = 1
            start += len(_inputs(feature, scale))
            if scale.marks_gaps:
                x[gaps, start - 1] = 1
        return x

    def encode_labels(self, y: Array) -> Array:
        if self.agreed.task == "classification":
            return y
        return _scaled(y, self.agreed.label_range, self.label).astype(np.float32)


def _declared(bounds: tuple[float, float] | None) -> Scale:
    """The range becomes -1 to 1."""
    return Scale() if bounds is None else Scale(centre=sum(bounds) / 2, unit=(bounds[1] - bounds[0]) / 2)


def _scaled(numbers: Array, bounds: tuple[float, float] | None, scale: Scale) -> Array:
    return ((numbers if bounds is None else np.clip(numbers, *bounds)) - scale.centre) / scale.unit


def _inputs(feature: Feature, scale: Scale) -> list[str]:
    names = [feature.name]
    if feature.categories is not None:
        names = [f"{feature.name}={category}" for category in feature.categories]
    return names + [f"{feature.name} is missing"] * scale.marks_gaps
