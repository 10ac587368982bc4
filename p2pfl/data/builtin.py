"""The data sets that go by name."""

import hashlib
import importlib.util
import os
import struct
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from p2pfl.data import idx
from p2pfl.data.examples import Array, Source, from_arrays
from p2pfl.errors import BadInput
from p2pfl.report.progress import Progress


@dataclass(frozen=True)
class Published:
    url: str
    sha256: dict[str, str]
    """Of each file's uncompressed content: mirrors and distributions compress it differently."""


PUBLISHED = {
    "mnist": Published(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-labels": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "train-images": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "t10k-labels": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
            "t10k-images": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        },
    ),
    "fashion-mnist": Published(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        {
            "train-labels": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "train-images": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "t10k-labels": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
            "t10k-images": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        },
    ),
}


def read(name: str) -> Source:
    if name == "digits":
        return _digits()
    folder = _users_copy(name)
    arrays = {
        stem: _verified(name, stem, folder) if folder else _cached(name, stem)
        for stem in PUBLISHED[name].sha256
    }
    return Source(
        idx.from_pixels(name, arrays.pop("train-images"), arrays["train-labels"]),
        idx.from_pixels(f"{name} (test rows)", arrays.pop("t10k-images"), arrays["t10k-labels"]),
    )


def _digits() -> Source:
    # Importing scikit-learn takes a second, so its file is found without that.
    package = importlib.util.find_spec("sklearn")
    assert package and package.origin
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", np.uint8, delimiter=",")
    return Source(from_arrays("digits", np.divide(table[:, :-1], 16, dtype=np.float32), table[:, -1]))


def _users_copy(name: str) -> Path | None:
    if not os.environ.get("P2PFL_DATA"):
        return None
    root = Path(os.environ["P2PFL_DATA"]).expanduser()
    if not root.is_dir():
        raise BadInput(f"P2PFL_DATA names {root}, which is not a folder")
    named = [
        path
        for path in sorted(root.iterdir())
        if "".join(filter(str.isalpha, path.name.lower())) == name.replace("-", "")
    ]
    others = {published.sha256["train-labels"] for other, published in PUBLISHED.items() if other != name}
    for base in (*named, root):
        for folder in (base, base / "raw"):
            labels = idx.find(folder, "train-labels")
            # MNIST and Fashion-MNIST use the same file names.
            if labels and _checksum(idx.read_array(labels)) not in others:
                return folder
    return None


def _verified(name: str, stem: str, folder: Path) -> Array:
    path = idx.find(folder, stem)
    if path is None:
        raise BadInput(f"{folder} holds only part of {name}: {_file_name(stem)} is missing")
    array = idx.read_array(path)
    if _checksum(array) != PUBLISHED[name].sha256[stem]:
        raise BadInput(f"{path} does not have the checksum of {name}; replace it, or give its folder instead")
    return array


def _cached(name: str, stem: str) -> Array:
    import pooch  # slow to import, and a user's own copy does not need it

    cache = Path(pooch.os_cache("p2pfl")) / name
    if idx.find(cache, stem):
        try:
            return _verified(name, stem, cache)
        except BadInput:
            pass  # a damaged copy is fetched again
    file = _file_name(stem)
    url = PUBLISHED[name].url + file
    advice = f"put its four IDX files in a folder and set P2PFL_DATA to it, or try again ({url})"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # Nodes may download side by side, so only a whole, verified file gets its final name.
        with tempfile.TemporaryDirectory(dir=cache) as scratch, Progress(1, sys.stderr.isatty(), "B") as bar:
            download = pooch.HTTPDownloader(progressbar=bar, timeout=30)
            download(url, str(Path(scratch, file)), None)
            array = _verified(name, stem, Path(scratch))
            Path(scratch, file).replace(cache / file)
    except BadInput as error:
        raise BadInput(f"the download of {name} does not have the right checksum; {advice}") from error
    except OSError as error:
        raise BadInput(f"{name} could not be downloaded ({type(error).__name__}); {advice}") from error
    return array


def _file_name(stem: str) -> str:
    return f"{stem}-idx{3 if stem.endswith('images') else 1}-ubyte.gz"


def _checksum(array: Array) -> str:
    """The SHA-256 of the uncompressed IDX file that holds these bytes."""
    digest = hashlib.sha256(struct.pack(f">HBB{array.ndim}I", 0, 0x08, array.ndim, *array.shape))
    digest.update(array.data)
    return digest.hexdigest()
