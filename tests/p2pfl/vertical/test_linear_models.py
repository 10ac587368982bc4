import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import davies_bouldin_score, roc_auc_score

import p2pfl
from tests import parties


def by_row(columns, name):
    return np.array(columns[name])[np.argsort(columns["id"])]


@pytest.mark.parametrize(("widths", "holder"), [([2, 6], 0), ([3, 1, 4], 2)])
def test_linear_regression_is_pooled_ridge_regression(tmp_path, widths, holder):
    x, score = parties.task(features=8)
    y = 1e5 * score + 1e7
    paths = parties.files(tmp_path, x, y, widths, holder)
    run = parties.run(tmp_path, parties.settings(paths, "linear", l2=3.0), rounds=10)
    pooled = Ridge(3.0).fit(parties.standardised(x), y)
    weights = np.concatenate([part["weights"] for part in run.model.values()]) * run.model[holder]["slope"]
    assert weights == pytest.approx(pooled.coef_, abs=1e-5 * np.abs(pooled.coef_).max())
    fitted = pooled.predict(parties.standardised(x))
    assert by_row(run.predict(*paths).columns, "prediction") == pytest.approx(fitted, rel=1e-6)
    objective = np.square(fitted - y).sum() + 3 * pooled.coef_ @ pooled.coef_
    assert run.rounds[-1]["train_loss"] == pytest.approx(objective / len(y), rel=1e-5)


def test_logistic_regression_minimises_the_expanded_loss_and_is_then_calibrated(tmp_path):
    x, score = parties.task(300)
    y = (score > np.quantile(score, 0.7)).astype(int)
    paths, z = parties.files(tmp_path, x, y, [3, 3]), parties.standardised(x)
    run = parties.run(tmp_path, parties.settings(paths, "logistic"))

    def expanded(w):
        margins = (2 * y - 1) * (z @ w[1:] + w[0])
        return np.sum(np.log(2) - margins / 2 + margins**2 / 8) + w[1:] @ w[1:] / 2

    best = minimize(expanded, np.zeros(7))
    weights = np.concatenate([part["weights"] for part in run.model.values()]) * np.std(4 * y - 2)
    assert weights == pytest.approx(best.x[1:], abs=1e-4)
    assert run.rounds[-1]["train_loss"] == pytest.approx(best.fun / 300, rel=1e-5)
    chances = by_row(run.predict(*paths, probabilities=True).columns, "probability_1")
    assert np.abs(chances - LogisticRegression(alpha=1e-4).fit(z, y).predict_proba(z)[:, 1]).mean() < 0.03


def test_a_run_that_stops_short_says_so(tmp_path):
    paths = parties.files(tmp_path, *parties.task(), [3, 3])
    assert "raise `rounds`" in str(parties.run(tmp_path, parties.settings(paths, "linear"), rounds=1))


def test_too_few_rows_would_reveal_the_labels(tmp_path):
    paths = parties.files(tmp_path, *parties.task(8, 10), [2, 8])
    with pytest.raises(
        p2pfl.BadInput, match=r"node 1 .* has 8 features: its gradients would reveal the labels"
    ):
        parties.run(tmp_path, parties.settings(paths, "linear"))


@pytest.mark.parametrize(("widths", "rounds"), [([2, 2, 2], 2), ([4, 2], 30)])
def test_kmeans_is_scikit_learns(tmp_path, widths, rounds):
    x, _ = parties.task(200)
    paths, z = parties.files(tmp_path, x, None, widths), parties.standardised(x)
    model = {"clusters": 4, "centroids": z[:4].tolist(), "reveal_distances": len(widths) == 2}
    run = parties.run(tmp_path, parties.settings(paths, "kmeans", False, **model), rounds=rounds)
    pooled = KMeans(4, init=z[:4], n_init=1, max_iter=rounds, tol=0).fit(z)
    assert np.hstack([part["centroids"] for part in run.model.values()]) == pytest.approx(
        pooled.cluster_centers_, abs=1e-6
    )
    assert run.summary["inertia"] == pytest.approx(pooled.inertia_, rel=1e-6)
    assert run.summary["davies_bouldin"] == pytest.approx(davies_bouldin_score(z, pooled.labels_), rel=1e-6)
    assert by_row(run.predict(*paths).columns, "prediction").tolist() == pooled.labels_.tolist()
    assert "Centroids" in (run.folder / "report.html").read_text()


def test_kmeans_finds_separate_groups_from_its_own_start(tmp_path):
    rng = np.random.default_rng(0)
    group = np.arange(150) % 5
    paths = parties.files(
        tmp_path, 50 * rng.normal(size=(5, 6))[group] + rng.normal(size=(150, 6)), None, [2] * 3
    )
    run = parties.run(tmp_path, parties.settings(paths, "kmeans", False, clusters=5), rounds=3)
    found = by_row(run.predict(*paths).columns, "prediction")
    assert len(set(zip(group, found, strict=True))) == len(set(found)) == 5


def two_views(folder, seed, shared=40, own=400, tested=300):
    """Noisy labels, and two parties' different measurements of the same few causes."""
    rng = np.random.default_rng(seed)
    causes = rng.normal(size=(shared + 2 * own + tested, 4))
    a, b = (causes @ rng.normal(size=(4, 10)) + 0.7 * rng.normal(size=(len(causes), 10)) for _ in "ab")
    y = (rng.random(len(causes)) < expit(causes @ [1.2, -0.8, 0.5, 0])).astype(int)
    both, only_a, only_b, test = np.split(np.arange(len(y)), np.cumsum([shared, own, own]))

    def file(name, x, rows, **label):
        return parties.write(
            folder / name, rows, {f"f{k}": column for k, column in enumerate(x[rows].T)} | label
        )

    rows_a, rows_b = np.r_[both, only_a], np.r_[both, only_b]
    described = parties.settings(
        [file("a.csv", a, rows_a, y=y[rows_a]), file("b.csv", b, rows_b)], "transfer"
    )
    described["data"]["test"] = [file("a-test.csv", a, test, y=y[test]), file("b-test.csv", b, test)]
    a, b = ((x - x[rows].mean(0)) / x[rows].std(0) for x, rows in ((a, rows_a), (b, rows_b)))
    return described, a, b, y, (both, rows_a, rows_b, test)


def test_transfer_reaches_the_pooled_minimum_and_the_target_predicts_alone(tmp_path):
    described, a, b, y, (both, rows_a, rows_b, test) = two_views(tmp_path, 0, tested=50)
    run = parties.run(tmp_path, described, rounds=12)
    a, b, signs = np.c_[a, np.ones(len(a))], b / np.linalg.norm(b[rows_b], 2) * len(rows_b) ** 0.5, 2 * y - 1
    b = np.c_[b, np.ones(len(b))]

    def parts(w):
        source, target = a @ w[:11], b @ w[11:]
        return source, target, np.mean(signs[rows_a] * source[rows_a])

    def objective(w):
        source, target, translator = parts(w)
        margins = translator * np.r_[signs[both] * target[both], signs[rows_a] * source[rows_a]]
        apart = np.square(source - target)[both].sum()
        return np.sum(margins**2 / 8 - margins / 2) + p2pfl.Model().alignment * apart + w @ w / 2

    _, target, translator = parts(minimize(objective, np.full(22, 0.1)).x)
    predicted = run.predict(described["data"]["test"][1], probabilities=True).columns
    assert predicted["probability_1"] == pytest.approx(expit(translator * target[test]), abs=1e-3)
    assert run.accuracy == np.mean(predicted["prediction"] == y[test])


def test_transfer_beats_learning_from_the_shared_rows_alone(tmp_path):
    gains = []
    for seed in range(3):
        described, _, b, y, (both, _, _, test) = two_views(tmp_path, seed)
        run = parties.run(tmp_path, described, out=f"run{seed}", rounds=5)
        alone = [
            roc_auc_score(
                y[test], LogisticRegression(alpha=a).fit(b[both], y[both]).decision_function(b[test])
            )
            for a in (100, 10, 1, 0.1)
        ]
        gains.append(run.summary["auc"] - max(alone))
    assert np.mean(gains) > 0.01, gains
