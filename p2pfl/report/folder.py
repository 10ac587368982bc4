"""The run folder: claiming one, and checking that a resumed run is the same run."""

import contextlib
import fcntl
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import tomli_w

from p2pfl.config.experiment import Experiment
from p2pfl.config.loading import plain, read_toml
from p2pfl.errors import BadInput, check_format

FORMAT = 1
# These change how a run waits or is carried out, and not what it computes.
MAY_CHANGE = {
    *("train.workers", "train.device", "protocol.failure_timeout", "protocol.stall_limit"),
    *("protocol.quorum_wait", "protocol.minority", "protocol.checkpoint_every"),
}


def fresh_path(name: str) -> Path:
    stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    while True:
        with contextlib.suppress(FileExistsError):  # another run has taken it this instant
            (path := unused(stem)).mkdir(parents=True)
            return path


def unused(stem: str, suffix: str = "") -> Path:
    """The first of name, name-2, name-3 and so on that does not exist."""
    names = (f"{stem}-{copy}{suffix}" if copy > 1 else stem + suffix for copy in itertools.count(1))
    return Path(next(itertools.filterfalse(os.path.lexists, names)))


def is_finished(out: Path | str, experiment: Experiment, resume: bool) -> bool:
    """Whether `--resume` has nothing left to do. A string is the name from which to make a new folder."""
    if isinstance(out, Path):
        check(out, experiment, resume)
        return (read_summary(out) or {}).get("status") == "finished"
    if resume:
        raise BadInput("to resume a run, name its folder with --out")
    return False


def check(folder: Path, experiment: Experiment, resume: bool) -> None:
    """Refuses a folder that this run would damage."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not (folder / "experiment.toml").is_file():
        raise BadInput(f"{folder} exists and is not a run folder; choose another --out")
    if not resume:
        raise BadInput(f"{folder} already holds a run; choose another --out, or add --resume")
    before, now = dict(flat(read_toml(folder / "experiment.toml"))), dict(flat(plain(experiment)))
    now.setdefault("nodes", before.get("nodes"))
    for key in sorted((before.keys() | now.keys()) - MAY_CHANGE):
        if before.get(key) != now.get(key):
            raise BadInput(
                f"cannot resume {folder}: {key} was {before.get(key, 'not set')!r} "
                f"and is now {now.get(key, 'not set')!r}"
            )


@contextlib.contextmanager
def claimed(folder: Path, experiment: Experiment, resume: bool) -> Iterator[None]:
    with locked(folder):
        check(folder, experiment, resume)
        with replacing(folder / "experiment.toml") as file:
            tomli_w.dump(plain(experiment), file)
        yield


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the folder for one run or sweep, so that two cannot write to it at once."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise BadInput(f"cannot make the run folder {folder}: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"another run is writing to {folder}") from None
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def write_model(path: Path, save: Callable[..., bytes], tensors: dict[str, Any]) -> None:
    """`save` is safetensors' own, for torch or for numpy."""
    with replacing(path) as file:
        file.write(save(tensors, {"p2pfl_format": str(FORMAT)}))


def read_summary(folder: Path) -> dict[str, Any] | None:
    """None if the run has not ended."""
    path = folder / "summary.json"
    try:
        summary = json.loads(path.read_bytes())
    except FileNotFoundError, NotADirectoryError:
        return None
    except ValueError as error:
        raise BadInput(f"{path} is damaged: {error}") from None
    check_format(folder, summary["format"], FORMAT)
    return summary


def flat(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flat(item, f"{prefix}{key}.")
    else:
        yield prefix[:-1], value
