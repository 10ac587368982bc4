"""The progress bar, on standard error."""

import sys

from tqdm.std import TqdmDefaultWriteLock, tqdm

from p2pfl.report.table import Row


class Progress(tqdm):
    monitor_interval = 0  # no thread, since launchers and trainers fork

    def __init__(self, total: int, shown: bool, unit: str = "round", done: int = 0) -> None:
        # A log file gets a line now and then, not ten a second.
        interval = 0.1 if sys.stderr.isatty() else 5
        super().__init__(
            total=total, initial=done, unit=unit, disable=not shown, mininterval=interval, miniters=1
        )
        self.unit_scale = unit == "B"
        self._figures: dict[str, str] = {}

    def say(self, line: str) -> None:
        if not self.disable:
            self.write(line, sys.stderr)

    def show(self, row: Row) -> None:
        for name in ("accuracy" if "accuracy" in row else "loss", "train_loss"):
            if name in row:
                self._figures[name] = f"{row[name]:.4f}"
        self.set_postfix(self._figures | {"alive": row["alive"]}, refresh=False)
        self.update(row["round"] - self.n)


# The default lock adds a semaphore, whose tracker is a process that warns of a leak when a worker is ended.
Progress.set_lock(TqdmDefaultWriteLock.th_lock)
