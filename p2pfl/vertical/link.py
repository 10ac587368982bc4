"""One party's ordered conversations with the others. A vertical run needs every party to the end."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from gossip.actor import Actor
from gossip.message import Message
from p2pfl.errors import RunFailed


class Link:
    def __init__(self, actor: Actor, names: list[str], greeting: Any) -> None:
        self.actor = actor
        self.me = actor.node
        self.names = names
        self.parties = list(range(actor.size))
        self.others = [party for party in self.parties if party != self.me]
        self._greeting = greeting
        self._sent: Counter[int] = Counter()
        self._taken: Counter[int] = Counter()
        self._inbox: dict[int, dict[int, Any]] = defaultdict(dict)
        self._done: set[int] = set()
        actor.serve("greet", lambda _: greeting)
        actor.on("say", self._on_say)
        actor.on("done", lambda message: self._done.add(message.sender))

    async def open(self) -> list[Any]:
        """Every party's greeting. From here on, losing a party ends the run."""
        actor = self.actor
        greetings = await actor.ask("greet", self.others) | {self.me: self._greeting}
        for party in self.others:
            if party not in greetings or actor.members.is_dead(party):
                raise self._lost(party)
        actor.members.watch(self.others)
        actor.members.on_change.append(self._on_change)
        return [greetings[party] for party in self.parties]

    async def close(self) -> None:
        """Returns once nobody needs this party any more."""
        await self.flush()
        for party in self.others:
            self.actor.send(party, "done")
        await self.actor.collect(self._done, self.others)
        await self.flush()

    async def flush(self) -> None:
        await self.actor.until(lambda: not self.actor.outbox.pending)

    def send(self, party: int, subject: str, *values: Any) -> None:
        self.actor.send(party, "say", self._sent[party], (subject, *values))
        self._sent[party] += 1

    def tell(self, subject: str, *values: Any) -> None:
        for party in self.others:
            self.send(party, subject, *values)

    async def next(self, party: int) -> tuple[Any, ...]:
        """The subject and values of that party's next message."""
        inbox, number = self._inbox[party], self._taken[party]
        await self.actor.collect((), [party], unless=lambda: number in inbox)
        if number not in inbox:
            raise self._lost(party)
        self._taken[party] += 1
        return inbox.pop(number)

    async def receive(self, party: int, subject: str) -> Any:
        """The value of that party's next message; a tuple if there are several."""
        said, *values = await self.next(party)
        if said != subject:
            raise RunFailed(
                f"{self.names[party]} sent {said!r} in place of {subject!r}; do the settings agree?"
            )
        return values[0] if len(values) == 1 else tuple(values)

    async def decided(self, leader: int, subject: str, value: Any) -> Any:
        """The leader's `value`, at every party."""
        if self.me != leader:
            return await self.receive(leader, subject)
        self.tell(subject, value)
        return value

    async def exchange(self, subject: str, value: Any) -> list[Any]:
        """Every party's `value`, at every party."""
        self.tell(subject, value)
        return [value if party == self.me else await self.receive(party, subject) for party in self.parties]

    async def compute[**Arguments, Result](
        self, function: Callable[Arguments, Result], *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> Result:
        return await self.actor.compute(functools.partial(function, *arguments, **keywords))

    def _on_say(self, message: Message) -> None:
        if message.round >= self._taken[message.sender]:
            self._inbox[message.sender].setdefault(message.round, message.body)

    def _on_change(self, party: int) -> None:
        """A party that came back has lost its keys and its place in the conversation, so it is lost too."""
        if party not in self._done:
            raise self._lost(party)

    def _lost(self, party: int) -> RunFailed:
        return RunFailed(
            f"{self.names[party]} was lost in round {max(1, self.actor.round)}, and a vertical run needs "
            "every party; go on from there with --resume"
        )
