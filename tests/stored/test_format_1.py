"""What format 1 stored must open in every later release. Never write these files again: migrate them."""

import shutil
from pathlib import Path

import pytest
from sklearn.datasets import load_digits

import p2pfl
from p2pfl.cli import main
from p2pfl.lan import roster
from p2pfl.runtime.machines import reserve_port


@pytest.fixture
def stored(tmp_path):
    folder = Path(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored")).resolve()
    for settings in folder.glob("vertical*/experiment.toml"):  # a run records its files by their whole paths
        settings.write_text(settings.read_text().replace("FOLDER", str(folder)))
    return folder


def test_a_finished_run_opens_predicts_and_draws_its_page(stored):
    run, (x, y) = p2pfl.Run(stored / "sweep" / "seed=0"), load_digits(return_X_y=True)
    assert len(run.metrics) == 3 * run.summary["rounds"] and run.model[0].weight.shape == (10, 64)
    assert (run.predict(x / 16).columns["prediction"] == y).mean() == pytest.approx(run.accuracy, abs=0.05)
    assert main(["report", str(run.folder)]) == 0 and (run.folder / "report.html").exists()


def test_a_sweep_opens(stored):
    sweep = p2pfl.Sweep(stored / "sweep")
    assert sweep.table[0]["accuracy_mean"] == sweep.runs[0].accuracy


@pytest.mark.parametrize("name", ["gossip", "private"])
def test_a_stopped_run_goes_on_from_its_checkpoint(name, stored):
    assert main(["simulate", "--resume", "--quiet", "--out", str(stored / name)]) == 0
    run = p2pfl.Run(stored / name)
    assert [event["round"] for event in run.events if event["event"] == "resumed"] == [2]
    assert [row["round"] for row in run.rounds] == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["vertical", "vertical-stopped"])
def test_the_parts_of_a_vertical_model_predict_as_they_did(name, stored, capsys):
    assert main(["simulate", "--resume", "--quiet", "--out", str(stored / name)]) == 0
    resumed = [event["round"] for event in p2pfl.Run(stored / name).events if event["event"] == "resumed"]
    assert resumed == [2] * (name == "vertical-stopped")
    capsys.readouterr()
    assert main(["predict", *(str(stored / each) for each in (name, "party-0.csv", "party-1.csv"))]) == 0
    assert capsys.readouterr().out == (stored / "predictions.csv").read_text()


def test_a_stopped_node_goes_on_from_its_own_folder(stored):
    key, entries, out = stored / "second.key", stored / "alone.toml", stored / "node"
    with reserve_port("127.0.0.1") as port:
        entries.write_text(roster.read_key(key).member(f"127.0.0.1:{port.getsockname()[1]}").entry)
        options = ["--roster", entries, "--key", key, "--out", out, "--resume", "--quiet"]
        assert main(["node", *map(str, options)]) == 0
    run = p2pfl.Run(out)
    assert [event["round"] for event in run.events if event["event"] == "resumed"] == [2]
    assert [row["round"] for row in run.rounds] == [1, 2, 3, 4]


def test_a_key_finds_its_place_on_a_roster(stored):
    (stored / "second.key").chmod(0o600)
    assert (
        roster.place_of(roster.read_key(stored / "second.key"), roster.read_roster(stored / "roster.toml"))
        == 1
    )
