"""Each party's part of a trained model, in a file of its own: parts/party-N.json in the run folder."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from p2pfl.errors import BadInput, check_format
from p2pfl.report.folder import write_json

FORMAT = 1
Part = dict[str, Any]
"""What one party keeps of a trained model, as data that JSON can hold."""


def write_part(folder: Path, part: Part) -> None:
    (folder / "parts").mkdir(exist_ok=True)
    write_json(folder / "parts" / f"party-{part['party']}.json", {"format": FORMAT} | part)


def read_parts(folder: Path) -> dict[int, Part]:
    """All the parts after `simulate` or `launch`; after `node`, only that party's."""
    parts = {}
    for path in folder.glob("parts/party-*.json"):
        try:
            part = json.loads(path.read_bytes())
            format, parts[part["party"]] = int(part["format"]), part
        except ValueError, LookupError, TypeError:
            raise BadInput(f"{path} is damaged; copy it again from the run") from None
        check_format(path, format, FORMAT)
    if not parts:
        raise BadInput(
            f"{folder} holds no part of a vertical model; name the folder of a finished vertical run"
        )
    return dict(sorted(parts.items()))


def check_one_model(tokens: Sequence[Any]) -> None:
    if len(set(tokens)) > 1:
        raise BadInput("the parties' parts of the model are from different runs; use those of one run")
