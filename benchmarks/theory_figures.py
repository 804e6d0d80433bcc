"""Redraw figures 1 to 3 of Ilbert et al. (2024), and the effect of covariate shift.

python -m benchmarks.theory_figures [FOLDER]

Figure 3 uses the appliances energy data of Candanedo, Feldheim and Deramaix (2017), CC BY 4.0.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks.harness import find_data_dir, print_table
from benchmarks.theory_reference import true_test_risk
from tandemfit import SharedRidge, theory
from tandemfit._io.atomic import atomic_write
from tandemfit.datasets import make_related_tasks

D, NOISE, GAMMA = 100, 0.25, 1.0
LAMBDAS = np.geomspace(1e3, 1e-2, 41)  # descending, as ascending penalties are
PLAIN = {"task": 0, "fit_intercept": False, "standardize": False}


def two_tasks(similarity, n_samples, **more):
    """The paper's design: ‖W_t‖² = d, so ‖B_t‖² = 1/2."""
    return make_related_tasks(
        n_samples=n_samples, n_features=D, similarity=similarity, signal_var=0.5, **more
    )


def panels(count, **more):
    figure = Figure(figsize=(3.5 * count + 0.6, 3.3), layout="constrained")
    return figure, figure.subplots(1, count, **more)


def figure_1(similarity=0.9):
    figure, axes = panels(3, sharey=True)
    shared, task = theory.from_paper(LAMBDAS, GAMMA, 2, D)
    rows = []
    for ax, ratio in zip(axes, (0.5, 1.5, 2.5), strict=True):
        data = two_tasks(similarity, round(ratio * D))
        terms = [theory.two_task_terms(ratio * D, D, alpha, task) for alpha in shared]
        parts = {
            "independent learning": [t.independent * np.sum(data.coef**2) for t in terms],
            "multi-task": [t.multi_task * (data.coef[0] @ data.coef[1]) for t in terms],
            "negative transfer": [t.negative_transfer * NOISE for t in terms],
        }
        for name, values in parts.items():
            ax.plot(LAMBDAS, values, label=name)
        ax.plot(LAMBDAS, np.sum(list(parts.values()), axis=0), "k", label="test risk, their sum")
        best = theory.optimal_penalties(data.coef, data.n_samples, NOISE, alpha_task=task)
        optimum = theory.to_paper(best.alpha_shared, task, 2, D)[0]
        ax.plot(optimum, best.risk.test.mean(), "ko", label="best λ")
        ax.set(xscale="log", xlabel="λ", title=f"n/d = {ratio}", ylim=(-0.85, 1.3))
        rows.append({"n/d": ratio, "best lambda": optimum, "risk": best.risk.test.mean()})
    axes[0].set_ylabel("mean squared error")
    axes[-1].legend(frameon=False, loc="upper right", fontsize="small")
    print_table(rows, "Figure 1")
    return figure


def figure_2(n_samples=100, repeats=60):
    figure, axes = panels(2)
    shared, task = theory.from_paper(LAMBDAS, GAMMA, 2, D)
    dots, rows = slice(None, None, 5), []
    for colour, similarity in ("C0", 0.1), ("C1", 0.5), ("C2", 0.9):
        data = two_tasks(similarity, n_samples)
        curve = theory.expected_curve(data.coef, n_samples, NOISE, alpha_task=task, values=shared)
        simulated = np.zeros((2, len(shared[dots])))
        for seed in range(1, repeats + 1):
            draw = data.sample(n_samples, random_state=seed)
            for i, alpha in enumerate(shared[dots]):
                model = SharedRidge(**PLAIN, alpha_shared=alpha, alpha_task=task)
                model.fit(draw.X, draw.y)
                risks = model.risk_.train, true_test_risk(data, model.coef_)
                simulated[:, i] += np.mean(risks, axis=1) / repeats
        row = {"similarity": similarity}
        for ax, name, points in zip(axes, ("train", "test"), simulated, strict=True):
            line = getattr(curve, name)
            ax.plot(LAMBDAS, line, color=colour, label=f"α = {similarity}")
            ax.plot(LAMBDAS[dots], points, "o", color=colour, markersize=4)
            ax.set(xscale="log", xlabel="λ", title=f"{name}: theory (lines), simulation (dots)")
            row[f"largest {name} gap %"] = 100 * np.abs(line[dots] / points - 1).max()
        rows.append(row)
    axes[0].set_ylabel("mean squared error")
    axes[0].legend(frameon=False)
    print_table(rows, "Figure 2")
    return figure


def appliance_days(folder):
    """(2, days, 144) the first two channels over each whole day, and the day's use in kWh."""
    frame = pd.read_csv(folder / "appliances_energy.csv.gz")
    day = frame["date"].str[:10]
    whole = frame[day.map(day.value_counts()) == 144]
    channels = whole[["T1", "RH_1"]].to_numpy().T.reshape(2, -1, 144)
    return channels, whole["Appliances"].to_numpy().reshape(-1, 144).sum(axis=1) / 1000


def figure_3(folder, n_train=95, splits=30):
    channels, energy = appliance_days(folder)
    lambdas = LAMBDAS[::4]
    shared, task = theory.from_paper(lambdas, GAMMA, 2, 144)
    results = []
    for seed in range(splits):
        train, test = np.split(np.random.default_rng(seed).permutation(len(energy)), [n_train])
        seen = channels[:, train]
        x = (channels - seen.mean(axis=1, keepdims=True)) / seen.std(axis=1, keepdims=True)
        y = energy - energy[train].mean()
        X = np.column_stack([np.repeat([0, 1], n_train), np.vstack(x[:, train])])
        targets = np.tile(y[train], 2)
        fits = [
            SharedRidge(**PLAIN, alpha_shared=a, alpha_task=task).fit(X, targets) for a in shared
        ]
        errors = np.array([np.vecdot(x, fit.coef_[:, None]) - y for fit in fits]) ** 2
        estimate = theory.estimate_curve(fits[0], over="alpha_shared", values=shared)
        # The theorems need a truth. The tuned fit and the sample covariances stand in for it.
        tuned = SharedRidge(**PLAIN).fit(X, targets)
        plugged = theory.expected_curve(
            tuned.coef_,
            n_train,
            tuned.noise_var_,
            alpha_task=task,
            covariance=x[:, train].mT @ x[:, train] / n_train,
            values=shared,
        )
        measured = (errors[..., rows].mean(axis=(1, 2)) for rows in (train, test))
        results.append([*measured, plugged.train, plugged.test, estimate.test])
    train, test, theory_train, theory_test, estimate = np.mean(results, axis=0)
    error = np.std(results, axis=0)[1] / np.sqrt(splits)

    figure, axes = panels(2)
    axes[0].plot(lambdas, train, "ko", markersize=4)
    axes[0].plot(lambdas, theory_train)
    axes[1].errorbar(lambdas, test, error, fmt="ko", markersize=4, label="measured")
    axes[1].plot(lambdas, theory_test, label="theorems, with a fitted truth")
    axes[1].plot(lambdas, estimate, label="from data alone")
    for ax, name in zip(axes, ("train", "test"), strict=True):
        ax.set(xscale="log", xlabel="λ", title=name)
    axes[0].set_ylabel("mean squared error (kWh²)")
    axes[1].legend(frameon=False)
    names = "lambda", "train", "theory train", "test", "se", "theory test", "from data"
    columns = zip(lambdas, train, theory_train, test, error, theory_test, estimate, strict=True)
    title = f"Figure 3: {len(energy)} days, whose energy has variance {energy.var():.1f}"
    print_table([dict(zip(names, row, strict=True)) for row in columns], title)
    return figure


def covariate_shift(n_samples=100):
    """The second task's variances move from the first's order to the reverse; their sum stays."""
    figure, ax = panels(1)
    spectrum = np.geomspace(1, 100, D)
    spectrum /= spectrum.mean()
    rows = []
    for similarity in 0.99, 0.9, 0.7:
        coef = two_tasks(similarity, n_samples, n_targets=20).coef
        shifts, gains = [], []
        for mix in np.linspace(0, 1, 7):
            variances = np.array([spectrum, (1 - mix) * spectrum + mix * spectrum[::-1]])
            truth = {"coef": coef, "n_samples": n_samples, "noise_var": NOISE}
            truth["covariance"] = variances[:, :, None] * np.eye(D)
            shared = theory.optimal_penalties(**truth).risk.test.mean()
            separate = theory.optimal_penalties(**truth, alpha_shared=np.inf).risk.test.mean()
            shifts.append(np.sqrt(np.mean((np.diff(variances, axis=0) / variances.mean(0)) ** 2)))
            gains.append(100 * (1 - shared / separate))
        ax.plot(shifts, gains, "o-", markersize=4, label=f"α = {similarity}")
        rows.append({"similarity": similarity, "gain %": gains[0], "after the shift": gains[-1]})
    ax.set(xlabel="shift in feature covariance", ylabel="error saved by sharing (%)", ylim=0)
    ax.legend(frameon=False, loc="lower left", ncols=3, fontsize="small")
    print_table(rows, "Covariate shift")
    return figure


if __name__ == "__main__":
    output = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "docs" / "images"
    output.mkdir(parents=True, exist_ok=True)
    drawings = {"terms": figure_1, "simulation": figure_2, "shift": covariate_shift}
    if folder := find_data_dir():
        drawings["appliances"] = lambda: figure_3(folder)
    else:
        print("Figure 3 is left out: set TANDEMFIT_DATA to the folder of public data sets.\n")
    for name, draw in drawings.items():
        with atomic_write(output / f"theory-{name}.png") as stream:
            draw().savefig(stream, format="png", dpi=90)
