"""A sweep's workers on a Ray cluster. Files go out with a run, and its folder comes back."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from p2pfl import usercode
from p2pfl.config import shipping
from p2pfl.errors import BadInput, RunFailed
from p2pfl.report.folder import replacing
from p2pfl.sweep import tasks
from p2pfl.sweep.grid import Trial

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
try:
    import ray
    from ray import cloudpickle
except ImportError:
    raise BadInput("a sweep on Ray needs the extra: pip install '.[ray]'") from None

MAX_SHIPPED_BYTES = 4 << 30
_STARVED_S = 600


class RayPool:
    def __init__(self, trials: list[Trial], jobs: int | None) -> None:
        self._trials = trials
        self._jobs = jobs
        self._running: dict[Any, int] = {}
        self._stored: dict[Path, Any] = {}
        self._connected = not ray.is_initialized()
        if self._connected:
            try:
                ray.init(include_dashboard=False)
            except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                raise BadInput(f"cannot reach Ray: {usercode.describe(error)}") from None
        # Ray keeps a worker's process from task to task. A run that kills it would only kill another.
        self._task = ray.remote(num_cpus=1, max_retries=0, max_calls=0)(_work)

    def carry_out(self, places: list[int], folder: Path | None) -> Iterator[tasks.Outcome]:
        waiting, fed = places[::-1], time.monotonic()
        while waiting or self._running:
            resources = ray.cluster_resources()
            # More tasks than cores keep the workers busy, and tell a cluster that scales to grow.
            while waiting and len(self._running) < (self._jobs or 2 * resources.get("CPU", 0) + 8):
                place = waiting.pop()
                self._running[self._submit(place, folder)] = place
            wanted = {"GPU" if self._on_gpu(place) else "CPU" for place in self._running.values()}
            if wanted & resources.keys():
                fed = time.monotonic()
            elif time.monotonic() - fed > _STARVED_S:
                raise RunFailed(f"the Ray cluster has had no {min(wanted)} for {_STARVED_S // 60} minutes")
            for task in ray.wait(list(self._running), timeout=5)[0]:
                place = self._running.pop(task)
                yield place, _collect(task, folder and folder / self._trials[place].name)

    def close(self) -> None:
        while self._running:
            ray.cancel(self._running.popitem()[0], force=True)
        self._stored.clear()
        if self._connected:
            ray.shutdown()

    def _on_gpu(self, place: int) -> bool:
        return self._trials[place].experiment.train.device.startswith("cuda")

    def _submit(self, place: int, folder: Path | None) -> Any:
        trial = self._trials[place]
        needs = shipping.needs(trial.experiment)
        files = {file for each in needs.values() for file in each}
        if sum(file.stat().st_size for file in files) > MAX_SHIPPED_BYTES:
            raise BadInput(
                f"a run's files exceed {MAX_SHIPPED_BYTES >> 30} GiB, too much to send to Ray; "
                "put the data on the workers, under a path that this machine does not have"
            )
        for file in files - self._stored.keys():
            self._stored[file] = ray.put(file.read_bytes())
        try:
            experiment = cloudpickle.dumps(trial.experiment)
        except Exception as error:
            raise BadInput(f"an object among the settings cannot be sent to Ray: {error}") from None
        task = self._task.options(num_gpus=int(self._on_gpu(place)))
        stored = {str(file): self._stored[file] for file in files}
        return task.remote(experiment, set(needs), stored, trial.name if folder else None)


def _work(
    pickled: bytes, settings: set[str], stored: dict[str, Any], name: str | None
) -> tuple[str | None, dict[str, bytes]]:
    """On a worker: runs the experiment, or with no name checks it. Returns the problem and the files."""
    with tempfile.TemporaryDirectory(prefix="p2pfl-") as scratch:
        root, folder = Path(scratch, "files"), Path(scratch, "run", name or "")
        copies = ((path, ray.get(content)) for path, content in stored.items())
        experiment = shipping.moved(cloudpickle.loads(pickled), settings, copies, root)
        problem = tasks.run(experiment, folder) if name else tasks.check(experiment)
        files = {
            str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()
        }
    # What the user reads names their own files, not the copies.
    for text in files.keys() & {"experiment.toml", "summary.json", "report.html"}:
        files[text] = files[text].replace(bytes(root), b"")
    return problem and problem.replace(str(root), ""), files


def _collect(task: Any, folder: Path | None) -> str | None:
    try:
        problem, files = ray.get(task)
    except ray.exceptions.RayError as error:
        if cause := getattr(error, "cause", None):
            return f"a Ray worker could not start the run: {usercode.describe(cause)}"
        return f"its Ray worker was lost ({type(error).__name__})" if folder else None
    if folder and files:
        shutil.rmtree(folder, ignore_errors=True)  # an earlier attempt, which did not finish
        # However early this is cut short, what is there reads as a run that has not ended.
        for name in sorted(files, key=lambda name: (name != "experiment.toml", name == "summary.json")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name) as file:
                file.write(files[name])
    return problem
