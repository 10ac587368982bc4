import csv
import json
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import psutil
import pytest
import safetensors.torch
import torch

import p2pfl
from p2pfl.cli import main
from p2pfl.config.loading import load
from tests.support import DRIVERS, start

CODE = """
from torch import nn

def wrong_width():
    return nn.Linear(7, 10)

def raises():
    return 1 / 0

class Late(nn.Linear):
    calls = 0
    def forward(self, x):
        Late.calls += self.training
        if Late.calls > 200:
            raise RuntimeError("worn out")
        return super().forward(x)

def late():
    return Late(64, 10)
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "code.py").write_text(CODE)


def test_the_default_experiment_learns_and_leaves_a_whole_run_folder(tmp_path):
    process = start("simulate", "--out", tmp_path / "run", cwd="/")
    output, progress = process.communicate()
    assert process.returncode == 0 and "Final model" in output and "accuracy=" in progress
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["accuracy"] >= 0.95 and summary["status"] == "finished" and summary["format"] == 1
    with (tmp_path / "run/metrics.csv").open() as file:
        assert len(list(csv.DictReader(file))) == summary["rounds"] * summary["survivors"]

    again = p2pfl.simulate(tmp_path / "run/experiment.toml", progress=False)
    saved = safetensors.torch.load_file(tmp_path / "run/model.safetensors")
    assert all(torch.equal(saved[name], tensor) for name, tensor in again.model.state_dict().items())
    assert all(
        map(
            torch.equal, p2pfl.Run(tmp_path / "run").model.parameters(), again.model.parameters(), strict=True
        )
    )


@pytest.mark.parametrize(
    ("setting", "status", "words"),
    [
        ("train.epoch=2", 2, "train: unknown key 'epoch'; did you mean 'epochs'?"),
        ("protocol.name=gosip", 2, "protocol.name: unknown value 'gosip'; did you mean 'gossip'?"),
        ("train.lr=fast", 2, "train.lr: should be a valid number"),
        ("train.lr=[0.1,-1]", 2, "train.lr.1: should be greater than or equal to 0"),
        ("rounds=0", 2, "rounds: should be greater than or equal to 1"),
        ("rounds", 2, "--set takes KEY=VALUE"),
        ("faults.3.round=2", 2, "cannot set faults.3.round"),
        ("topology.degree=16", 2, "degree"),
        ("nodes=5000", 2, "5,000|5000"),
        ("model.hidden=[1000000,1000000]", 2, "GiB of memory are free"),
        ("data.source=missing.npz", 2, "missing.npz"),
        ("topology.name=directed-ring", 2, "push-sum"),
        ("algorithm.name=scaffold", 2, "aggregator"),
        ("model.name=code.py:wrong_width", 2, "64"),
        ("model.name=code.py:raises", 2, "ZeroDivisionError: division by zero"),
        ("model.name=code.py:late", 1, "worn out"),
        ("train.lr=1e30", 1, "diverged"),
    ],
)
def test_bad_input_ends_in_one_line(setting, status, words, capsys, tmp_path):
    assert main(["simulate", "--quiet", "--set", setting, "--out", "run"]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert any(word in line for word in words.split("|")), line
    assert (tmp_path / "run").exists() == (status == 1)


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_run_that_cannot_fit_is_refused_with_its_estimate(driver, monkeypatch, tmp_path):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**29, total=2**32))
    # 128 nodes each hold a model and an update of 4.1 MiB, and a process a third copy and 30 MiB of its own.
    estimate = "1.0" if driver is p2pfl.simulate else "5.3"
    with pytest.raises(p2pfl.BadInput, match=f"128 nodes .* need about {estimate} GiB .* 0.5 GiB are free"):
        driver(nodes=128, model={"hidden": [1000, 1000]}, out="run")
    assert not (tmp_path / "run").exists()


def test_a_mistake_is_reported_without_importing_torch():
    code = "import sys, p2pfl.cli; p2pfl.cli.main(['simulate', '--set=x=1']); "
    code += "print({'torch', 'numpy'} & {*sys.modules})"
    assert (
        subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True).stdout == "set()\n"
    )


def test_paths_start_from_the_file_and_those_in_options_from_here(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/e.toml").write_bytes(b'\xef\xbb\xbfRounds = 3\r\n[Data]\r\nsource = "rows.npz"\r\n')
    experiment = load("sub/e.toml", [("model.name", "code.py:late")])
    assert (experiment.rounds, experiment.data.source) == (3, str(tmp_path / "sub/rows.npz"))
    assert experiment.model.name == f"{tmp_path}/code.py:late"


def test_keywords_are_typed_objects_dicts_or_main_values_and_stay_unchanged():
    train = {"epochs": 1}
    run = p2pfl.simulate(
        topology="ring", train=train, model=p2pfl.Model(hidden=[4]), faults=[p2pfl.Fault(nodes=[1])],
        loss=torch.nn.functional.cross_entropy, rounds=1, progress=False,
    )  # fmt: skip
    stored = tomllib.loads((run.folder / "experiment.toml").read_text())
    assert (stored["topology"]["name"], stored["model"]["hidden"], stored["nodes"]) == ("ring", [4], 16)
    assert run.summary["survivors"] == 15 and train == {"epochs": 1}


def test_a_script_needs_no_main_guard(tmp_path):
    script = """
import networkx, torch, p2pfl
x = torch.randn(400, 300)
(x.T @ x).sum()  # torch's threads are running before anything forks
class Net(torch.nn.Linear): pass
for run in (p2pfl.simulate, p2pfl.launch):
    data = torch.utils.data.TensorDataset(x, x[:, 0] * 2)
    done = run(model=lambda: Net(300, 1), data=data, topology=networkx.path_graph(3), rounds=2)
    print(done.summary["status"])
"""
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, "-P", "script.py"], capture_output=True, text=True)
    assert done.stdout.split() == ["finished", "finished"], done.stderr


def test_what_the_users_code_left_open_is_finalised_at_exit(tmp_path):
    (tmp_path / "logged.py").write_text(
        "from torch import nn\n"
        "class Log:\n"
        "    def __del__(self, open=open):\n"
        "        open('log.txt', 'wb', buffering=0).write(b'closed')\n"
        "class Net(nn.Linear):\n"
        "    log = Log()\n"
        "def net():\n"
        "    return Net(64, 10)\n"
    )
    process = start("simulate", "--set", "model=logged.py:net", "--set", "rounds=1", cwd=tmp_path)
    process.communicate()
    assert (process.returncode, (tmp_path / "log.txt").read_text()) == (0, "closed")
