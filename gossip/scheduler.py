"""The one event queue under both drivers. Time is an integer number of microseconds."""

import heapq
from collections.abc import Callable
from typing import Any

MILLISECOND = 1_000
SECOND = 1_000_000


class Scheduler:
    """Calls run in order of time and, within one instant, in the order in which they were made."""

    def __init__(self, now: int = 0) -> None:
        self.now = now
        self._times: list[int] = []
        # In a simulation thousands of calls share an instant, so the heap holds instants, not calls.
        self._calls: dict[int, list[tuple[Callable[[Any], object], Any]]] = {}

    def call_at(self, time: int, function: Callable[[Any], object], argument: Any = None) -> None:
        calls = self._calls.get(time)
        if calls is None:
            calls = self._calls[time] = []
            heapq.heappush(self._times, time)
        calls.append((function, argument))

    @property
    def next_time(self) -> int | None:
        return self._times[0] if self._times else None

    def step(self) -> None:
        """Runs the earliest instant's calls. A real driver may have moved `now` past it already."""
        time = heapq.heappop(self._times)
        self.now = max(self.now, time)
        calls = self._calls.pop(time)
        calls.reverse()
        while calls:  # each call's memory is freed, and so reused by the next, while it is in the cache
            function, argument = calls.pop()
            function(argument)

    def catch_up(self) -> None:
        """For a real driver: runs all that is due by `now`."""
        while self._times and self._times[0] <= self.now:
            self.step()
