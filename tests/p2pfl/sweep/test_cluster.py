"""A real Ray cluster, in namespaces of its own: it has no network, and cannot see the driver's files."""

import importlib.util
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import pytest

import p2pfl
from p2pfl.config import shipping
from p2pfl.config.loading import load
from tests.support import shards

CODE = """
import os, signal
from torch import nn
from helper import WIDTH

def model():
    assert not os.path.exists("{home}/experiment.toml") or os.getpid() == {test}, "the disk is shared"
    open(f"{marks}/{{os.getpid()}}", "w").close()
    return nn.Linear(WIDTH, 3)

def dies():
    os.kill(os.getpid(), signal.SIGKILL)
"""
EXPERIMENT = """
rounds = 2
data = {source = "sites/*.npz"}
model = "net.py:model"
topology = "graph.txt"
train = {trainer = "reference"}
"""
DRIVER = """
import os, p2pfl, ray, torch
from p2pfl.cli import main

ray.init()
loss = lambda output, labels: torch.nn.functional.cross_entropy(output, labels)
p2pfl.sweep("experiment.toml", loss=loss, vary={"train.lr": [0.1, 0.2, 0.3]}, seeds=6, ray=True, out="grid")
assert main("sweep experiment.toml --vary faults.0.nodes=[9] --ray --out bad".split()) == 2
assert main("sweep experiment.toml --set model=net.py:dies --ray --out killed --quiet".split()) == 1
"""
CLUSTER = """
set -e
ip link set lo up
unshare --mount sh -c 'mount -t tmpfs none "$PWD" && cd / && exec "$BIN/ray" start --head --num-cpus 2 \
    --node-ip-address 127.0.0.1 --include-dashboard false --disable-usage-stats \
    --object-store-memory 100000000'
"$BIN/python" driver.py
"""
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def test_a_sweep_on_ray_equals_lone_runs(tmp_path):
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("Ray is run only inside a network namespace, which needs root, unshare and ip")
    home, marks = tmp_path / "home", tmp_path / "marks"
    (home / "sites").mkdir(parents=True)
    marks.mkdir()
    for number, (x, y) in enumerate(shards([20, 30, 25])):
        np.savez(home / "sites" / f"{number}.npz", x=x, y=y)
    (home / "net.py").write_text(CODE.format(home=home, marks=marks, test=os.getpid()))
    (home / "helper.py").write_text("WIDTH = 5")
    (home / "graph.txt").write_text("a b\nb c\n")
    (home / "experiment.toml").write_text(EXPERIMENT)
    (home / "driver.py").write_text(DRIVER)

    with tempfile.TemporaryDirectory() as scratch:  # short, since it holds sockets
        settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": "127.0.0.1:6379", "RAY_TMPDIR": scratch}
        settings |= {"BIN": str(Path(sys.executable).parent), "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        command = [*ISOLATED, "sh", "-c", CLUSTER]
        done = subprocess.run(command, cwd=home, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    sweep = p2pfl.Sweep(home / "grid")
    assert len(sweep.runs) == 18
    assert len(list(marks.iterdir())) <= 4, "workers did not last from run to run"
    last = sweep.runs[-1].folder
    assert tomllib.loads((last / "experiment.toml").read_text())["model"]["name"] == f"{home}/net.py:model"
    lone = p2pfl.simulate(
        home / "experiment.toml", train={"lr": 0.3}, seed=5, out=tmp_path / "lone", progress=False
    )
    assert (last / "model.safetensors").read_bytes() == (lone.folder / "model.safetensors").read_bytes()
    assert not (home / "bad").exists()
    assert "worker was lost" in p2pfl.Sweep(home / "killed").failed[0]["error"]


def test_only_the_files_that_settings_name_are_sent(tmp_path):
    for name in ("leaf/train/a.json", "trace.csv", "unrelated.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    data = {"source": tmp_path / "leaf", "test": "/only/on/workers.npz", "column": str(tmp_path)}
    experiment = load(None, [("data", data), ("faults", [{"kind": "trace", "file": tmp_path / "trace.csv"}])])
    needs = shipping.needs(experiment)
    assert [file.name for files in needs.values() for file in files] == ["a.json", "trace.csv"]
    moved = shipping.moved(experiment, set(needs), (), Path("/copy"))
    assert (moved.data.test, moved.faults[0].file) == ("/only/on/workers.npz", f"/copy{tmp_path}/trace.csv")
