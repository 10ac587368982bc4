"""A sum that its receiver learns without any of its terms (Bonawitz et al., 2017; Bell et al., 2020).

    READY    senders give fresh, signed keys and their levels; the receiver fixes the group and the scale
    SHARE    they deal encrypted shares of a seed and of their mask key, which the receiver relays
    MASK     they send weight · values + mask(seed) ± a mask for each neighbour; the survivors are frozen
    UNMASK   survivors give shares of the survivors' seeds, and of the dropouts' mask keys

Two sums over nearly the same senders would give away their difference. So a *label* names one use of
one input, and a node that helps to open a sum pledges itself to its survivors: it enters no other sum
under that label. Of any sums with one label, the earliest thus has a threshold of terms that are in none
of the later ones, and no combination of them leaves a single term.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from gossip.actor import Actor
from gossip.learner import Array
from gossip.message import Message
from gossip.secure import encoding, graph, masks, shamir
from gossip.secure.encoding import Form, Values
from gossip.secure.graph import MaskGraph
from gossip.secure.sender import SHARE_BYTES, Ballot, Noisy, Secrecy, Sender, Ticket, context

PHASES = ("ready", "share", "mask", "unmask")


class Sealed(NamedTuple):
    """A sum that is still masked. It is plain data and no secret, and any node may go on to open it."""

    label: str
    ballot: Ballot
    receiver: int
    ring: tuple[int, ...]
    degree: int
    threshold: int
    weights: dict[int, float]
    """Of the survivors."""
    dropped: tuple[int, ...]
    """Those who dealt shares, and then sent no vector in time."""
    mask_keys: dict[int, bytes]
    form: Form
    shifts: tuple[int, ...]
    vector: Array


class Total(NamedTuple):
    sums: dict[str, Any]
    """Of weight · value, in double precision."""
    weights: dict[int, float]
    """Of the senders that it holds."""
    form: Form

    def mean(self) -> dict[str, Any]:
        """Floating-point arrays get the dtype that they were sent in."""
        weight, mean = sum(self.weights.values()), {}
        for name, shape, dtype, _ in self.form:
            value = self.sums[name] / weight
            mean[name] = value.astype(dtype) if shape and np.dtype(dtype).kind == "f" else value
        return mean


class SecureSum:
    """One for each node. Senders `offer`; the receiver calls `gather`, and then any node `open`."""

    def __init__(self, actor: Actor, secrecy: Secrecy) -> None:
        self._actor = actor
        self._secrecy = secrecy
        self._sender = Sender(actor, secrecy)
        self.withdraw = self._sender.withdraw
        for phase in PHASES:
            actor.on(phase, self._on_question)

    def least(self, public: bool) -> int:
        """The fewest terms that leave two unknown to a coalition. A `public` sum is shown to its senders."""
        return self._secrecy.colluders + 2 + public

    def offer(self, labels: Sequence[str], values: Values | Noisy, public: bool = True) -> None:
        """Lets each of these sums have the values, until they are withdrawn."""
        self._sender.offer(labels, values, self.least(public))

    async def gather(
        self, label: str, weights: Mapping[int, float], ballot: Ballot = (), public: bool = True
    ) -> Sealed | None:
        """The masked sum of what these senders have offered, or None if too few of them last.

        The weights are public and positive. Whoever tries a label again needs a higher ballot.
        """
        for retry in range(len(weights)):
            sealed, fit = await self._attempt(label, weights, (*ballot, retry), self.least(public))
            if sealed or not fit:
                return sealed
            weights = {node: weights[node] for node in fit}
        return None

    async def open(self, sealed: Sealed) -> Total | None:
        """None if too few of the survivors still answer."""
        label, ballot, receiver, ring, degree, threshold, weights, dropped, *_ = sealed
        holders, pledge, gone = MaskGraph(ring, degree).holders, _pledge(weights), set(dropped)
        questions = {
            node: (label, ballot, pledge, len(weights), tuple(gone.intersection(holders[node])))
            for node in weights
        }
        owners = gone | weights.keys()

        def has_all_shares(node: int, shares: dict[int, bytes]) -> bool:
            return all(len(shares.get(owner, b"")) == SHARE_BYTES for owner in owners & {*holders[node]})

        answers = self._fitting("shares", await self._ask("unmask", questions), has_all_shares)
        names, removals = context(self._secrecy.identity, label, ballot, receiver), []
        for owner in (*weights, *dropped):
            shares = {
                place: answers[node][owner] for place, node in enumerate(holders[owner]) if node in answers
            }
            if len(shares) < threshold:
                return None
            secret = shamir.recover(shares, threshold)
            if owner in weights:
                removals.append((secret, False))
                continue
            # Adding the masks that a dropout would have added cancels those that its neighbours did.
            key = X25519PrivateKey.from_private_bytes(secret)
            removals += [
                (masks.agree(key, sealed.mask_keys[peer], names, owner, peer), owner < peer)
                for peer in holders[owner]
                if peer in weights
            ]
        vector = sealed.vector.copy()
        await masks.apply(self._actor, vector, removals)
        return Total(encoding.decode(vector, sealed.form, sealed.shifts), weights, sealed.form)

    async def _attempt(
        self, label: str, weights: Mapping[int, float], ballot: Ballot, least: int
    ) -> tuple[Sealed | None, Sequence[int]]:
        """The sum or else, if that would help, the fewer senders with whom to try again."""
        ready = await self._ask("ready", dict.fromkeys(weights, (label, ballot)))
        tickets = {node: Ticket(*ticket) for node, ticket in ready.items()}
        form = max(
            forms := Counter(ticket.form for ticket in tickets.values()), key=forms.__getitem__, default=()
        )
        tickets = self._fitting(
            "values",
            tickets,
            lambda _, ticket: ticket.form == form and encoding.are_levels(ticket.levels, form),
        )
        if len(tickets) < least:
            return None, ()
        degree, threshold, quorum = graph.shape(len(tickets), least, self._secrecy.colluders)
        # Not from the run's seed, or colluders could choose their places in the ring.
        ring = tuple(np.random.default_rng().permutation(list(tickets)).tolist())
        links = MaskGraph(ring, degree)

        def shifts_for(nodes: Collection[int]) -> tuple[int, ...]:
            return encoding.shifts(
                [tickets[node].levels for node in nodes], [weights[node] for node in nodes]
            )

        questions: dict[int, Any] = {
            node: (label, ballot, len(ring), {peer: tickets[peer].keys for peer in links.holders[node]})
            for node in tickets
        }
        dealt = self._fitting(
            "shares",
            await self._ask("share", questions),
            lambda node, boxes: {node, *boxes} == {*links.holders[node]},
        )
        if len(dealt) < quorum:
            return None, ()

        shifts, questions = shifts_for(dealt), {}
        for node in dealt:
            boxes = {
                peer: dealt[peer][node] for peer in links.holders[node] if peer in dealt and peer != node
            }
            questions[node] = (label, ballot, weights[node], shifts, boxes)
        masked = self._fitting(
            "masked values",
            await self._ask("mask", questions),
            lambda _, vector: (vector.dtype, vector.shape) == (masks.WORD, (encoding.length(form),)),
        )
        if len(masked) < quorum or not links.connects(masked):
            return None, ()

        counted = {node: weights[node] for node in masked}
        free = [node for node in masked if tickets[node].pledged is None]
        if {tickets[node].pledged for node in masked} - {None, _pledge(counted)}:
            return None, free
        if np.subtract(shifts_for(masked), shifts).max() > encoding.SPARE_BITS:
            return None, list(masked)  # the scale was set by a dropout, and is too coarse for the rest
        dropped = tuple(node for node in dealt if node not in masked)
        keys = {peer: tickets[peer].keys[1] for node in dropped for peer in links.holders[node]}
        vector = np.zeros_like(next(iter(masked.values())))
        for term in masked.values():
            vector += term
        node = self._actor.node
        return Sealed(
            label, ballot, node, ring, degree, threshold, counted, dropped, keys, form, shifts, vector
        ), ()

    async def _ask(self, phase: str, questions: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """The answers of those that took part, this node among them, in roster order."""
        actor = self._actor
        answers = await actor.ask_each(
            phase, {node: body for node, body in questions.items() if node != actor.node}
        )
        if actor.node in questions:
            answers[actor.node] = await getattr(self._sender, phase)(actor.node, *questions[actor.node])
        return {node: answers[node] for node in sorted(answers) if answers[node] is not None}

    def _fitting(
        self, what: str, answers: dict[int, Any], fits: Callable[[int, Any], bool]
    ) -> dict[int, Any]:
        """A real node takes the sender of any other answer for a dropout."""
        for node in [node for node, answer in answers.items() if not fits(node, answer)]:
            reason = f"{what} whose names, shapes or types do not fit the secure sum"
            if self._actor.refuse is None:
                raise ValueError(f"node {node} has {reason}")
            self._actor.refuse(node, reason)
            del answers[node]
        return answers

    def _on_question(self, message: Message) -> None:
        self._actor.spawn(self._answer(message))

    async def _answer(self, message: Message) -> None:
        try:
            answer = await getattr(self._sender, message.kind)(message.sender, *message.body)
        except TypeError, ValueError, LookupError, AttributeError, OverflowError, InvalidTag:
            if self._actor.refuse is None:
                raise
            self._actor.refuse(message.sender, f"a message of kind {message.kind!r} that makes no sense here")
            answer = None
        # A receiver that has restarted meanwhile would take it for the answer to another question.
        if self._actor.members.standings[message.sender] == message.standing:
            self._actor.send(message.sender, "answer", message.round, answer)


def _pledge(weights: Mapping[int, float]) -> str:
    """Names the survivors and their weights."""
    return hashlib.sha256(
        repr([(node, float(weights[node])) for node in sorted(weights)]).encode()
    ).hexdigest()[:32]
