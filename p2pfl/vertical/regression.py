"""Linear and logistic regression by conjugate gradients, with each party's weights kept at that party.

Both minimise ½‖Xw − t‖² + ½λ‖w‖² on centred columns. For logistic regression that is the second-order
expansion of the log loss: t = ±2, and λ = 4 · l2. Since an expansion misjudges confident rows,
the label holder ends by fitting a slope and an intercept to the exact loss.
"""

import numpy as np
from sklearn.linear_model import LogisticRegression

from gossip.learner import Array, State
from p2pfl.vertical.method import Method, Metrics, encoded
from p2pfl.vertical.parts import Part
from p2pfl.vertical.products import CrossMoments
from p2pfl.vertical.sums import masked_sum

# Squared, and relative to the first gradient. The fixed-point cross moments are no more exact than this.
_CONVERGED = 1e-16


class Regression(Method):
    async def prepare(self) -> None:
        self._logistic = self.settings.name == "logistic"
        await self.link.compute(self._encode)
        self._moments = CrossMoments(self.link, self.settings.key_bits)
        await self._moments.establish(self._columns)

    async def initial(self) -> State:
        """The label is one more column of its holder, whose weight stays −1.

        The holder starts from its own best fit. From zero, the others would get their columns' sums with
        the bare labels, and a search recovers 0s and 1s from far fewer sums than there are rows.
        """
        with_label = self._gram[:-1, -1] if self.leading else np.zeros(len(self._inverse))
        weights = self._inverse @ with_label
        residual = -await self._gradient(weights, label=-1.0)
        direction = self._inverse @ residual
        size = sum(await self.link.exchange("scalar", float(residual @ direction)))
        state = {"weights": weights, "residual": residual, "direction": direction}
        return state | {"size": size, "first": size, "gain": float(weights @ with_label)}

    async def step(self, round: int, state: State) -> tuple[State, Metrics]:
        link, direction, size = self.link, state["direction"], state["size"]
        if size > _CONVERGED * state["first"]:
            curved = await self._gradient(direction, label=0.0)
            length = size / sum(await link.exchange("scalar", float(direction @ curved)))
            residual = state["residual"] - length * curved
            steepest = self._inverse @ residual
            next_size = sum(await link.exchange("scalar", float(residual @ steepest)))
            state = state | {
                "weights": state["weights"] + length * direction,
                "residual": residual,
                "direction": steepest + next_size / size * direction,
                "size": next_size,
                "gain": state["gain"] + length * size,
            }
        if not self.leading:
            return state, {}
        squares = (self._gram[-1, -1] - state["gain"]) / len(self.train) * self._unit**2
        if self._logistic:
            return state, {"train_loss": float(np.log(2) + (squares - 4) / 8)}
        return state, {"train_loss": float(squares)}

    async def finish(self, state: State) -> tuple[Part, Metrics]:
        weights = state["weights"]
        part: Part = {"encoder": self._encoder.model_dump(), "features": self._encoder.inputs}
        part |= {"weights": weights.tolist(), "offset": -float(self._centre @ weights)}
        own = self.contribution(part, self.own.values[self.rows])
        total = await masked_sum(self.link, self.leader, "scores", own)
        if not self.leading:
            return part, {}
        part |= {"slope": self._unit, "intercept": self._mean}
        if self._logistic:
            fit = LogisticRegression(alpha=1e-4, tol=1e-8).fit(total[: len(self.train)], self.y[self.train])
            part |= {"slope": float(fit.coef_[0, 0]), "intercept": float(fit.intercept_[0])}
        left = float(np.sqrt(state["size"] / state["first"])) if state["first"] else 0.0
        return part, self.judge(self.outputs(part, [total], len(total))) | {"gradient_left": left}

    @staticmethod
    def contribution(part: Part, values: Array) -> Array:
        return (encoded(part["encoder"], values) @ part["weights"] + part["offset"])[:, None]

    @staticmethod
    def outputs(part: Part, contributions: list[Array], rows: int) -> Array:
        return part["slope"] * np.sum(contributions, axis=0) + part["intercept"]

    def _encode(self) -> None:
        self._encoder = self.own.encoder(self.train)
        x = encoded(self._encoder, self.own.values[self.train])
        self._centre = x.mean(axis=0)
        self._columns = x - self._centre
        if self.leading:
            target = 4.0 * self.y[self.train] - 2 if self._logistic else self.y[self.train]
            self._mean, self._unit = float(target.mean()), float(target.std()) or 1.0
            self._columns = np.column_stack([self._columns, (target - self._mean) / self._unit])
        self._gram = self._columns.T @ self._columns
        self._penalty = self.settings.l2 * (4 if self._logistic else 1)
        # With each party's own block as the preconditioner, only correlation between parties costs rounds.
        block = self._gram[: x.shape[1], : x.shape[1]] + self._penalty * np.eye(x.shape[1])
        self._inverse = np.linalg.pinv(block, rcond=1e-10, hermitian=True)

    async def _gradient(self, weights: Array, label: float) -> Array:
        """This party's rows of the objective's gradient, where the label's column has the weight given."""
        vector = np.append(weights, label) if self.leading else weights
        total = self._gram @ vector + await self._moments.times(vector)
        return total[: len(weights)] + self._penalty * weights
