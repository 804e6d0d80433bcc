"""The risk theory and its estimates against simulation.

python -m benchmarks.theory_accuracy [known] [dimension] [estimated] [tuning] [similarity]
"""

import sys
from itertools import product

import numpy as np
from scipy.linalg import toeplitz

from benchmarks.harness import print_table
from benchmarks.theory_reference import (
    correlated,
    random_covariances,
    simulated_risk,
    true_similarity,
    true_test_risk,
)
from tandemfit import SharedRidge
from tandemfit.datasets import make_related_tasks
from tandemfit.theory import estimate_curve, expected_risk, optimal_penalties, task_similarity

D = 100
PLAIN = {"task": 0, "fit_intercept": False, "standardize": False}
UNEQUAL = {
    "n_tasks": 3,
    "n_samples": [50, 120, 250],
    "n_targets": 2,
    "noise_var": [0.25, 1, 0.5],
    "covariance": random_covariances(3, D),
}
DESIGNS = {f"n/d = {n / D:g}": {"n_samples": n} for n in (50, 100, 250)} | {"unequal": UNEQUAL}


def draws(data, count):
    return (data.sample(data.n_samples, random_state=seed) for seed in range(1, count + 1))


def gaps(data, penalty, count):
    """Theory over simulation, less 1: (2, T) for train and test."""
    simulated = np.mean([simulated_risk(draw, penalty, penalty) for draw in draws(data, count)], 0)
    risk = expected_risk(
        data.coef, data.n_samples, data.noise_var, penalty, penalty, data.covariance
    )
    return np.array([risk.train, risk.test]) / simulated - 1


def known():
    rows = []
    for features, (name, design) in product(
        ["gaussian", "sign", "sphere", "tanh"], DESIGNS.items()
    ):
        data = make_related_tasks(n_features=D, features=features, **design)
        count = 300 if data.n_samples.sum() <= 2 * D else 60
        train, test = 100 * np.abs(gaps(data, 0.3 * D, count)).max(axis=1)
        rows.append({"features": features, "design": name, "train %": train, "test %": test})
    print_table(
        rows, f"Largest gap of a task between theory and simulation; d = {D}, penalties 0.3 d"
    )


def dimension():
    rows = []
    for d, count in (5, 3000), (20, 1200), (80, 300):
        data = make_related_tasks(n_features=d, n_samples=d, n_targets=8)
        train, test = 100 * gaps(data, 0.3 * d, count).mean(axis=1)
        rows.append({"d": d, "train %": train, "test %": test})
    print_table(rows, "The gap as d grows; n = d")


def estimated():
    rows = []
    for name, design in DESIGNS.items():
        data, pairs = make_related_tasks(n_features=D, **design), []
        for draw in draws(data, 300 if data.n_samples.sum() <= D else 80):
            model = SharedRidge(**PLAIN, alpha_shared=0.3 * D, alpha_task=D).fit(draw.X, draw.y)
            pairs.append(
                [
                    estimate_curve(model, values=[D]).task_test.mean(),
                    true_test_risk(data, model.coef_).mean(),
                ]
            )
        estimate, truth = np.array(pairs).T
        spread = 100 * np.std(estimate - truth) / truth.mean()
        bias = 100 * (estimate.mean() / truth.mean() - 1)
        rows.append(
            {"design": name, "bias %": bias, "se": spread / len(pairs) ** 0.5, "sd": spread}
        )
    print_table(rows, "Test risk from data alone, against the fit's true risk")


def tuning():
    rows = []
    for (n_tasks, n), similarity in product([(2, 125), (5, 50), (2, 250)], [0.3, 0.9]):
        data = make_related_tasks(n_tasks=n_tasks, n_samples=n, n_features=D, similarity=similarity)
        best = optimal_penalties(data.coef, n, data.noise_var)
        fixed = {"alpha_shared": best.alpha_shared, "alpha_task": best.alpha_task}
        models = SharedRidge(**PLAIN), SharedRidge(**PLAIN, **fixed)
        risks = [
            [true_test_risk(data, model.fit(draw.X, draw.y).coef_).mean() for model in models]
            for draw in draws(data, 30)
        ]
        tuned, lowest = np.mean(risks, axis=0)
        excess = 100 * (tuned / lowest - 1)
        rows.append({"tasks": n_tasks, "n": n, "similarity": similarity, "excess %": excess})
    print_table(rows, "Default tuning against the best fixed penalties")


def similarity():
    covariances = {
        "identity": None,
        "all 0.9": correlated(D),
        "neighbours 0.9": toeplitz(0.9 ** np.arange(D)),
    }
    rows = []
    for name, n, cosine in product(covariances, [D // 2, 2 * D], [0.3, 0.9]):
        errors = []
        for seed in range(100 if n < D else 40):
            data = make_related_tasks(
                n_samples=n,
                n_features=D,
                similarity=cosine,
                covariance=covariances[name],
                random_state=seed,
            )
            result = task_similarity(SharedRidge(task=0).fit(data.X, data.y))
            errors.append(result.similarity[0, 1] - true_similarity(data)[1][0, 1])
        case = {"correlation": name, "n/d": n / D, "similarity": cosine, "bias": np.mean(errors)}
        rows.append(
            case | {"se": np.std(errors) / len(errors) ** 0.5, "absolute": np.abs(errors).mean()}
        )
    print_table(rows, "Errors in the similarity of two tasks")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (known, dimension, estimated, tuning, similarity)}
    for name in sys.argv[1:] or parts:
        parts[name]()
