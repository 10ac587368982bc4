"""Runs a scenario on the real simulator, with a learner whose models say where they came from."""

from types import SimpleNamespace

import numpy as np

from gossip.scheduler import SECOND
from p2pfl.errors import RunFailed
from p2pfl.learning.jobs import Mix, Train
from p2pfl.privacy.ledger import Ledger
from p2pfl.runtime import codec
from p2pfl.runtime.checkpoints import Checkpoint
from p2pfl.runtime.journal import Journal
from p2pfl.runtime.neural import NeuralPlan
from p2pfl.runtime.simulator import Simulation
from tests.explorer.invariants import Invariants
from tests.explorer.scenario import CHAOS_ENDS
from tests.explorer.secrecy import Observer, SecureInvariants

TIME_LIMIT = 5000 * SECOND


class TracingLearner:
    """Its updates name their node, and its result is that node's unit vector, so a mean shows its weights."""

    personal = None

    def __init__(self, world, node, compute):
        self.world, self.node, self.compute = world, node, compute
        self.rows = world.scenario.rows[node]
        self.memory = {}
        self.trained = False

    def initial(self):
        return {"model": np.zeros(1), "history": ()}

    async def train(self, round, state):
        self.world.invariants.on_train(self, round, state)
        await self.compute(Train(self.node, round, state["model"], 0.1, 1, 1))
        self.trained = True
        # No two trainings give the same update, so two results for one round cannot agree by chance.
        model = state["model"] + 1 + self.world.rng.random() / 1000
        if observer := self.world.observer:
            observer.plain.add(model.tobytes())
            return {"model": model, "trace": np.eye(observer.size)[self.node], "round": round}
        return {"model": model, "node": self.node, "round": round}

    async def combine(self, round, state, updates, weights, share=1.0):
        self.world.invariants.on_combine(self, round, updates, weights)
        await self.compute(Mix([], []))
        model = sum(weight * update["model"] for update, weight in zip(updates, weights, strict=True))
        return {"model": model, "history": (*state["history"], (round, float(model[0])))}

    def settle(self, counted):
        pass

    async def measure(self, round, state):
        return {}

    def converged(self, state):
        return False

    def result(self, state):
        return (
            state["model"] if self.world.plan.aggregated else np.eye(len(self.world.scenario.rows))[self.node]
        )

    async def conclude(self, model):
        return {}


class MemoryCheckpoints:
    damage = ()

    def __init__(self):
        self.frames = None
        self.ledger = Ledger()

    def write(self, checkpoint):
        self.frames = codec.frames_of(checkpoint)

    def newest(self, fingerprint):
        return self.frames and Checkpoint(*codec.unpack(self.frames[0], self.frames[1:]))

    def load(self, saved):
        return saved

    def discard(self, files, in_use):
        pass


class World(Simulation):
    def __init__(self, scenario, checkpoints, resume, verbose, observer):
        self.scenario, self.verbose, self.observer = scenario, verbose, observer
        self.killed, self._resumed, self._passed = False, resume, 0
        self.rng = np.random.default_rng(scenario.experiment.seed)
        self.cuts, self.frozen = [], set()
        course = SimpleNamespace(
            data=SimpleNamespace(train=SimpleNamespace(shards=[range(rows) for rows in scenario.rows])),
            engine=SimpleNamespace(stream=lambda jobs: [None] * len(jobs)),
            learner=lambda node, compute: TracingLearner(self, node, compute),
            algorithm=None,
            sharing=SimpleNamespace(buffers=0),
            evaluate_without=lambda down: None,
        )
        plan = NeuralPlan(scenario.experiment, scenario.graph, course, None)
        plan.fingerprint = 0
        plan.protection.ledger = checkpoints.ledger
        self.invariants = SecureInvariants(self) if observer else Invariants(self)
        records = SimpleNamespace(
            event=self._event, round=self.invariants.on_round, sync=_nothing, rewind=_nothing
        )
        self.journal = Journal(plan, records, checkpoints, 0)
        if resume:
            self.journal.resume()
        super().__init__(plan, self.journal)

    def play(self, until):
        """True if the run ended before `until`."""
        for time, action, argument in self.scenario.chaos:
            if time >= self.scheduler.now:
                self.scheduler.call_at(time, self._strike, (action, argument))
        self.scheduler.call_at(self.scheduler.now + CHAOS_ENDS, self._heal)
        try:
            self.supervisor.begin()
            while self.supervisor.running:
                if self.scheduler.now >= until or self.killed:
                    return False
                self.scheduler.step()
                self.invariants.after_step()
        except RunFailed as error:
            self.invariants.on_failure(error)
        else:
            self.journal.finish()
            self.invariants.at_end()
        finally:
            for node in self.nodes.values():
                node.actor.stop()
        return True

    def carry(self, sender, peer, message):
        if self.verbose > 1 and message.kind not in ("ack", "ping", "pong"):
            print(f"{self.scheduler.now / SECOND:10.4f} {sender.id} -> {peer} {message[1:]!r:.150}")
        self.invariants.on_message(peer, message)
        if self.observer:
            self.observer.on_message(sender.id, message)
            self._lie_in_wait(sender.id, peer, message.kind)
        if self.frozen & {sender.id, peer}:
            return
        for side, both_ways in self.cuts:
            if (sender.id in side) != (peer in side) and (both_ways or sender.id in side):
                return
        if self.scenario.through_codec:
            message = codec.decode(sender.id, codec.encode(message))
        super().carry(sender, peer, message)

    def _start_node(self, birth):
        super()._start_node(birth)
        if self.observer:
            self.observer.watch(self.nodes[birth.node])

    def _lie_in_wait(self, sender, peer, kind):
        awaited, count, action = self.scenario.ambush or (None, 0, None)
        if kind != awaited or self._resumed:
            return
        self._passed += 1
        if self._passed != count + 1:
            return
        now = self.scheduler.now
        if action == "cut":
            self.cuts.append(([sender], True))
            self.scheduler.call_at(now + 15 * SECOND, self._strike, ("mend", [sender]))
        else:
            # Late enough, at times, for the answers to have been given.
            step = ("kill", None) if action == "killed" else ("crash", sender if action == "sender" else peer)
            self.scheduler.call_at(now + int(self.rng.choice([0, 1500, 60_000])), self._strike, step)

    def _strike(self, step):
        action, target = step
        self._event(self.scheduler.now, None, 0, f"chaos: {action}", {"target": target})
        up = [node for node in self.nodes.values() if node.actor.running]
        if action == "crash" and len(self.supervisor.running) > 1 and self.nodes.get(target) in up:
            self.nodes[target].actor.stop()
            self.supervisor.lost(self.scheduler.now, target, "chaos")
        elif action == "revive" and self.nodes.get(target) not in up:
            self.supervisor._returns.pop(target, None)
            self.supervisor._start(
                target, min(self.supervisor.stage.round, self.plan.experiment.rounds), True
            )
        elif action == "kill":
            self.killed = True
        elif action == "freeze":
            self.frozen.add(target)
        elif "cut" in action:
            self.cuts.append((target, action == "cut"))
        elif action == "mend":
            self.frozen.discard(target if isinstance(target, int) else None)
            self.cuts = [cut for cut in self.cuts if cut[0] != target]

    def _heal(self, _):
        """Gossip must finish with whoever is left. The aggregator is owed a majority."""
        if self.plan.aggregated:
            self.supervisor.stage.conditions = type(self.supervisor.stage.conditions)()
            for node in range(self.plan.size):
                self._strike(("revive", node))
        self.scheduler.call_at(self.scheduler.now + CHAOS_ENDS, self._heal)

    def _event(self, time, node, round, event, details):
        if self.verbose:
            print(f"{time / SECOND:10.4f} node {node}, round {round}: {event} {details or ''}")
        self.invariants.on_event(node, event, details)


def explore(scenario, verbose=0):
    """Raises AssertionError if an invariant breaks, or if the run does not end once the network is whole."""
    checkpoints = MemoryCheckpoints()
    observer = Observer(scenario) if scenario.experiment.privacy.secure else None
    first = world = World(scenario, checkpoints, False, verbose, observer)
    ended = first.play(TIME_LIMIT if scenario.killed_at is None else scenario.killed_at)
    if not ended and (first.killed or scenario.killed_at is not None):
        world = World(scenario, checkpoints, True, verbose, observer)
        ended = world.play(TIME_LIMIT)
    assert ended, f"no progress: nodes {sorted(world.supervisor.running)} never finished"
    if observer:
        observer.check()


def _nothing(*_):
    pass
