"""The models beside scikit-learn on pooled rows: `python compare.py CREDIT_FOLDER MNIST_FOLDER [CASE ...]`.

CREDIT_FOLDER holds the two files that credit.toml names, and MNIST_FOLDER the four IDX files.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import davies_bouldin_score, roc_auc_score
from sklearn.preprocessing import scale
from sklearn.svm import LinearSVC

import p2pfl
import p2pfl.data
from p2pfl.report.confidence import mean_and_margin

HERE = Path(__file__).parent
CREDIT = [Path(sys.argv[1], f"default_credit_hetero_{party}.csv").absolute() for party in ("guest", "host")]
MNIST = str(Path(sys.argv[2]).absolute())


def credit() -> tuple[np.ndarray, np.ndarray]:
    """In the order in which a run has them: the guest's columns by name, then the host's."""
    blocks = []
    for path in CREDIT:
        table = np.sort(np.genfromtxt(path, delimiter=",", names=True), order="id")
        blocks += [table[name] for name in sorted(set(table.dtype.names) - {"id"})]
    y = blocks.pop(13).astype(int)
    return scale(np.column_stack(blocks)), y


def run(file: str | None, driver: Any = p2pfl.simulate, **settings: Any) -> p2pfl.Run:
    return driver(file and HERE / file, out=tempfile.mkdtemp(dir=SCRATCH), progress=False, **settings)


def written(ids: np.ndarray, x: np.ndarray, y: np.ndarray | None = None) -> str:
    path = str(Path(tempfile.mkdtemp(dir=SCRATCH), "party.csv"))
    names = ["id", *(f"x{column:02}" for column in range(x.shape[1])), *["y"] * (y is not None)]
    rows = np.column_stack([ids, x[ids], *([] if y is None else [y[ids]])])
    np.savetxt(path, rows, "%.9g", ",", header=",".join(names), comments="")
    return path


def logistic() -> None:
    x, y = credit()
    ids, few = np.arange(len(y)), np.arange(100)
    data = {
        key: [written(rows, x[:, :13], y), written(rows, x[:, 13:])]
        for key, rows in (("source", ids), ("test", few))
    }
    ours = run("credit.toml", p2pfl.launch, data=data, model="logistic")
    weights = np.concatenate([part["weights"] for part in ours.model.values()]) * np.std(4 * y - 2)
    pooled = 2 * RidgeClassifier(alpha=4).fit(x, y).coef_.ravel()
    exact = roc_auc_score(y, LogisticRegression().fit(x, y).decision_function(x))
    print(f"weights within {np.abs(weights - pooled).max():.1e} of the pooled minimum")
    print(f"training AUC {ours.summary['train_auc']:.4f}; with the exact log loss {exact:.4f}")


def beside_pooled(ours: p2pfl.Run, centroids: np.ndarray, x: np.ndarray, start: np.ndarray) -> None:
    pooled = KMeans(len(start), init=start, n_init=1, max_iter=ours.summary["rounds"], tol=0).fit(x)
    index = davies_bouldin_score(x, pooled.labels_)
    print(f"centroids within {np.abs(centroids - pooled.cluster_centers_).max():.1e}")
    print(f"inertia {ours.summary['inertia']:,.1f}, pooled {pooled.inertia_:,.1f}")
    print(f"Davies-Bouldin {ours.summary['davies_bouldin']:.5f}, pooled {index:.5f}")


def vertical_kmeans() -> None:
    x, _ = credit()
    model = {"name": "kmeans", "reveal_distances": True, "centroids": x[:2].tolist()}
    ours = run("credit.toml", data=list(map(str, CREDIT)), model=model)
    beside_pooled(ours, np.hstack([part["centroids"] for part in ours.model.values()]), x, x[:2])


def horizontal_kmeans() -> None:
    x = p2pfl.data.load(p2pfl.Data(source=MNIST), 1, 0, 1).train.rows.x.flatten(1).double().numpy()
    ours = run("mnist-kmeans.toml", data=MNIST, model={"centroids": x[:10].tolist()})
    beside_pooled(ours, ours.model["centroids"], x, x[:10])


def transfer() -> None:
    """Twenty draws of 40 shared rows, with 500 more at each party and 750 for testing."""
    pixels, numbers = load_digits(return_X_y=True)
    digits = pixels / 16, numbers % 2
    for name, (x, y), mine in (
        ("credit, alternate columns", credit(), np.arange(23) % 2 == 0),
        ("credit, FATE's split", credit(), np.arange(23) < 13),
        ("odd digits, labels with the upper half", digits, np.arange(64) < 32),
        ("odd digits, labels with the lower half", digits, np.arange(64) >= 32),
    ):
        a, b, found = x[:, mine], x[:, ~mine], []
        for seed in range(20):
            order = np.random.default_rng(seed).permutation(len(y))
            both, only_a, only_b, test, _ = np.split(order, [40, 540, 1040, 1790])
            source = [written(np.r_[both, only_a], a, y), written(np.r_[both, only_b], b)]
            data = {"source": source, "test": [written(test, a, y), written(test, b)]}
            ours = run("credit.toml", data=data, model={"name": "transfer", "key_bits": 512}, rounds=5)
            alone = [LogisticRegression(alpha=a).fit(b[both], y[both]) for a in (100, 10, 1)]
            aucs = [roc_auc_score(y[test], each.decision_function(b[test])) for each in alone]
            found.append([ours.summary["auc"], *aucs])
        ours_auc, *others = np.transpose(found)
        best = max(others, key=np.mean)
        gain, margin = mean_and_margin(ours_auc - best)
        print(f"{name}: test AUC {ours_auc.mean():.3f}; from the shared rows alone {best.mean():.3f}", end="")
        print(f"; gain {gain:+.3f} ± {margin:.3f}")


def mocha() -> None:
    """Twelve made-up tasks in two families, with 30 features and 30 rows at each node."""
    rng = np.random.default_rng(0)
    families = rng.normal(size=(2, 30))
    tasks = [families[node % 2] + 0.25 * rng.normal(size=30) for node in range(12)]

    def examples(weights: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.normal(size=(count, 30))
        return x, (x @ weights + rng.normal(size=count) > 0).astype(int)

    train, test = ([examples(task, count) for task in tasks] for count in (30, 300))
    for name, sets in (
        ("local", train),
        ("global", [tuple(map(np.concatenate, zip(*train, strict=True)))] * 12),
    ):
        scores = [
            np.mean([LinearSVC(C=c).fit(*rows).score(*own) for rows, own in zip(sets, test, strict=True)])
            for c in (0.001, 0.01, 0.1, 1)
        ]
        print(f"{name} SVM at its best penalty: accuracy {max(scores):.3f}")
    for fraction in (1.0, 0.5):
        protocol = {"name": "aggregator", "fraction": fraction}
        ours = run(None, data=train, test=test, model="mocha", protocol=protocol)
        print(f"MOCHA, {fraction:.0%} of the nodes a round: accuracy {ours.accuracy:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as SCRATCH:
        for case in (logistic, vertical_kmeans, horizontal_kmeans, transfer, mocha):
            if case.__name__ in (sys.argv[3:] or [case.__name__]):
                print(f"\n{case.__name__}")
                case()
