import functools
from pathlib import Path
from typing import Any

from p2pfl.commands.options import Options, command
from p2pfl.errors import BadInput
from p2pfl.report import comparison, curves, page
from p2pfl.report.charts import AXES, MAX_SERIES, Chart
from p2pfl.report.folder import unused
from p2pfl.report.history import History
from p2pfl.sweep import page as sweep_page
from p2pfl.sweep.folder import INDEX
from p2pfl.sweep.results import Sweep


def register(commands: Any) -> None:
    parser = command(commands, "report", "write one HTML page for a run, a comparison or a sweep", _report)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="the folder of a run or a sweep")
    help = "the page; else report.html in the folder, or a new comparison.html here"
    parser.add_argument("--out", type=Path, metavar="FILE", help=help)
    parser.add_argument("--figures", type=Path, metavar="DIR", help="also save each figure in this folder")
    parser.add_argument("--format", choices=("pdf", "svg", "png"), default="pdf", help="of those figures")
    parser.add_argument("--against", choices=list(AXES), default="round", help="their horizontal axis")


def _report(options: Options) -> None:
    folders, out = list(dict.fromkeys(options.runs)), options.out
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"--out names the page, and must end in .html, not {out.name!r}; see also --figures")
    charts: Any
    if len(folders) > 1:
        groups = _groups(folders)
        print(comparison.write(groups, out or unused("comparison", ".html")))
        charts = functools.partial(curves.of_groups, groups[:MAX_SERIES])
    elif (folders[0] / INDEX).exists():
        print(sweep_page.write(Sweep(folders[0]), out))
        charts = Sweep(folders[0]).charts
    else:
        print(page.write(folders[0], out))
        charts = functools.partial(page.charts, History(folders[0]))
    if options.figures:
        _export(charts(options.against), options.figures, options.format)


def _groups(folders: list[Path]) -> list[curves.Group]:
    distinct = len({folder.resolve().name for folder in folders}) == len(folders)
    groups = []
    for folder in folders:
        name = folder.resolve().name if distinct else str(folder)
        if (folder / INDEX).exists():
            found = sweep_page.groups(Sweep(folder))
            groups += [curves.Group(f"{name} {label}".strip(), runs) for label, runs in found]
        else:
            groups.append(curves.Group(name, [History(folder)]))
    return groups


def _export(charts: list[Chart], folder: Path, format: str) -> None:
    from p2pfl.report.plot import plot, save

    for chart in charts:
        path = folder / f"{chart.file_name}.{format}"
        save(plot([chart]), path)
        print(path)
