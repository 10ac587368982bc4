"""What a finished run leaves: the final model, and the figures of summary.json."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
from torch import nn

from gossip.closing import Mean, merge
from p2pfl.data import preparation
from p2pfl.data.rows import FederatedData
from p2pfl.learning.jobs import Evaluate
from p2pfl.report.folder import write_json, write_model
from p2pfl.report.records import spread
from p2pfl.report.table import Row, Table
from p2pfl.runtime.plan import Plan
from p2pfl.runtime.supervisor import Ending

if TYPE_CHECKING:
    from p2pfl.runtime.neural import NeuralPlan


def conclude(
    folder: Path, plan: NeuralPlan, endings: dict[int, Ending], last: Row
) -> tuple[nn.Module, dict[str, Any]]:
    """Saves the models. `last` is the row of the last round in which nodes were evaluated."""
    endings = dict(sorted(endings.items()))
    final, common = gathered(folder, plan, plan.data, endings)
    vector = plan.course.whole(final.model)
    module = plan.engine.module(vector)
    _save(folder / "model.safetensors", module)
    personal = {node: ending.personal for node, ending in endings.items() if ending.personal is not None}
    for node, own in personal.items():
        (folder / "personal").mkdir(exist_ok=True)
        _save(folder / "personal" / f"node-{node}.safetensors", plan.engine.module(own))

    (scores,) = plan.engine.run([Evaluate(vector)])
    figures = scores | {f"node_{name}": last.get(name) for name in scores}
    if "accuracy" in scores:
        figures["worst_node_accuracy"] = last.get("worst_accuracy")
    figures |= spread([ending.metrics for ending in endings.values()])
    if personal:
        figures["personal"] = len(personal)
    figures = {
        name: value if value is None or math.isfinite(value) else None for name, value in figures.items()
    }
    if plan.course.sharing.has_private:
        common["notes"].append(
            "The final model's private layers are untrained. The nodes' own models are in personal/."
        )
    if plan.adversary:
        figures |= plan.adversary.figures(plan.course, module, last)
        common["notes"] += _attack_notes(figures)
    if plan.course.defence and not plan.aggregated:
        common["notes"].append("The closing average is not defended: judge the nodes' own models.")
    return module, common | figures


def _attack_notes(figures: Row) -> list[str]:
    notes = []
    if attackers := figures.get("attackers"):
        notes.append(f"{len(attackers)} node(s) attacked. The nodes' own figures are the honest ones'.")
    for title, final, own, whose in (
        ("Backdoor success: ", "backdoor_success", "node_backdoor_success", "the nodes' own"),
        ("Membership AUC:   ", "membership_auc", "node_sent_membership_auc", "those last sent"),
    ):
        if figures.get(final) is not None:
            more = f", {figures[own]:.4f} on {whose}" if own in figures else ""
            notes.append(f"{title} {figures[final]:.4f} on the final model{more}")
    return notes


def gathered(folder: Path, plan: Plan, data: FederatedData, endings: dict[int, Ending]) -> tuple[Mean, Row]:
    """What any model of horizontal nodes leaves. Gives the final vector, and figures but no scores."""
    endings = dict(sorted(endings.items()))
    results = list({ending.result.maker: ending.result for ending in endings.values()}.values())
    final = _final(plan, results)
    write_json(folder / preparation.FILE, preparation.Preparation.of(data, plan.experiment.data).model_dump())
    nodes = [{"node": node, "rows": plan.rows[node], **ending.metrics} for node, ending in endings.items()]
    (folder / "nodes.csv").unlink(missing_ok=True)
    Table(folder / "nodes.csv", ["node", "rows"]).append(nodes)
    figures: Row = {
        "survivors": len(endings),
        "contributors": final.contributors,
        "components": len(results),
    }
    if data.labels is not None:
        figures["labels"] = data.labels
    return final, figures | {"notes": _notes(plan, data, endings, results)}


def _final(plan: Plan, results: list[Mean]) -> Mean:
    """Gossip's components are averaged. Lineages and lone baselines never merge, so the largest is taken."""
    if plan.aggregated or plan.experiment.protocol.name == "alone":
        return max(results, key=lambda result: result.rows)
    return merge(results, -1)


def _notes(plan: Plan, data: FederatedData, endings: dict[int, Ending], results: list[Mean]) -> list[str]:
    notes = list(data.encoder.agreed.notes) if data.encoder else []
    if plan.experiment.protocol.name == "alone":
        notes.append("Every node trained alone. The final model is that of the node with the most rows.")
    elif len(endings) == 1 and plan.size > 1:
        notes.append(f"Node {next(iter(endings))} was the lone survivor, and went on as local training.")
    elif len(results) > 1 and not plan.aggregated:
        notes.append(
            f"The survivors ended in {len(results)} components. No node holds the mean over them all."
        )
    if plan.aggregated and any(result.maker >= 0 for result in results):
        notes.append("A minority went on as a lineage of its own. The final model is the largest lineage's.")
    return notes


def _save(path: Path, module: nn.Module) -> None:
    tensors, storages = {}, set()
    for name, tensor in module.state_dict().items():
        # Safetensors refuses tied tensors; with a copy under each name, load_state_dict works as it is.
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = (tensor.clone() if storage in storages else tensor).contiguous()
        storages.add(storage)
    write_model(path, safetensors.torch.save, tensors)
