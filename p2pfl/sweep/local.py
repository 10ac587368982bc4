"""A sweep's workers on this machine. They are forked, so they inherit imports, lambdas and data."""

import os
from collections.abc import Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

import p2pfl.runtime.conduct  # noqa: F401  (imported once here, not once in each worker)
from p2pfl.capacity import cores
from p2pfl.learning.workers import Worker, WorkerDied
from p2pfl.sweep import tasks
from p2pfl.sweep.grid import Trial


class LocalPool:
    def __init__(self, trials: list[Trial], jobs: int | None) -> None:
        self._trials = trials
        self._jobs = jobs or cores()
        self._idle: list[Worker] = []
        self._busy: dict[Any, int] = {}

    def carry_out(self, places: list[int], folder: Path | None) -> Iterator[tasks.Outcome]:
        waiting = places[::-1]
        while waiting or self._busy:
            while waiting and len(self._busy) < self._jobs:
                worker: Any = self._idle.pop() if self._idle else Worker(self._serve)
                self._busy[worker] = waiting.pop()
                worker.send(b"%d %s" % (self._busy[worker], os.fsencode(folder or "")))
            for worker in wait(list(self._busy)):
                try:
                    problem = worker.receive()
                    self._idle.append(worker)
                except WorkerDied as death:
                    problem = f"its process {death}" if folder else None
                yield self._busy.pop(worker), problem

    def close(self) -> None:
        for worker in (*self._idle, *self._busy):
            worker.close()

    def _serve(self, request: bytes) -> str | None:
        torch.set_num_threads(1)  # threads that the parent had started did not survive the fork
        place, _, folder = os.fsdecode(request).partition(" ")
        trial = self._trials[int(place)]
        return (
            tasks.run(trial.experiment, Path(folder, trial.name)) if folder else tasks.check(trial.experiment)
        )
