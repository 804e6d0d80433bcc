"""Redraw the figures of Tian, Gu and Feng's poster, and transfer against the new task's size.

python -m benchmarks.subspace_figures [--draws 50] [--output docs/images/representations.png]
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

from benchmarks import subspace_designs as designs
from benchmarks.harness import print_table
from tandemfit import SubspaceRegressor

DISTANCES = (0.0, 0.2, 0.4, 0.6, 0.8)
NEW_ROWS = (10, 20, 40, 80, 160, 320)
PUBLISHED = {
    "paper, known rank": {"rank": 3},
    "paper, adaptive rank": {"rank": None},
    "one common basis": {"rank": 3, "subspace_penalty": np.inf, "task_penalty": np.inf},
}
MODELS = ["defaults", *PUBLISHED]
NAMES = [*MODELS, "single task"]


def poster_errors(draws, outlier):
    """Mean errors (distance, method, related or outlier), and the defaults' ranks at h = 0."""
    results, ranks = np.zeros((len(DISTANCES), len(NAMES), 2)), []
    for i, distance in enumerate(DISTANCES):
        for seed in range(draws):
            data = designs.poster(seed, distance, outlier)
            model = SubspaceRegressor(task=0).fit(data.X, data.y)
            published = [designs.two_steps(data, **own)[0] for own in PUBLISHED.values()]
            coefs = [model.coef_, *published, designs.single_task(data)]
            results[i] += [designs.errors(data, coef) for coef in coefs]
            ranks += [model.rank_] * (distance == 0)
    return results / draws, np.array(ranks)


def transfer_errors(draws):
    """Mean errors (rows, [adapt, own ridge]) of new tasks, after learning from 50."""
    results = np.zeros((len(NEW_ROWS), 2))
    for seed in range(draws):
        data = designs.large(seed)
        model = SubspaceRegressor(task=0).fit(data.X, data.y)
        for i, n_rows in enumerate(NEW_ROWS):
            x, y, truth = designs.newcomers(data, n_rows, seed)
            coefs = designs.transferred(model, x, y), designs.own_ridge(x, y)
            results[i] += [designs.mean_error(coef, truth) for coef in coefs]
    return results / draws


def draw(panels, transfer, path):
    figure = Figure(figsize=(9, 6.6), layout="constrained")
    *axes, last = figure.subplots(2, 2).ravel()
    styles = ["C0o-", "C1s--", "C2^:", "C3v-.", "k-"]
    for ax, (title, errors) in zip(axes, panels.items(), strict=True):
        for name, style, line in zip(NAMES, styles, errors.T, strict=True):
            ax.plot(DISTANCES, line, style, label=name, markersize=4)
        ax.set(title=title, xlabel="distance h between the bases", ylabel="coefficient error")
        # The common basis fails by so much that it would flatten the rest.
        top = 1.3 * errors[:, -1].max()
        ax.set(ylim=(0.9 * errors.min(), top), xticks=DISTANCES)
        note = f"one common basis reaches {errors[:, 3].max():.2f}"
        ax.text(0.98, 0.96, note, color="C3", ha="right", va="top", transform=ax.transAxes)
    last.plot(NEW_ROWS, transfer[:, 0], "C0o-", label="adapt, defaults", markersize=4)
    last.plot(NEW_ROWS, transfer[:, 1], "k-", label="its own tuned ridge")
    last.set(title="A new task, after 50 others", xlabel="its rows (50 features)", xscale="log")
    last.set(ylabel="coefficient error", ylim=(0, None), xticks=NEW_ROWS, xticklabels=NEW_ROWS)
    last.minorticks_off()
    last.legend(frameon=False)
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False
    )
    figure.savefig(path, dpi=90)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=50)
    parser.add_argument("--output", default="docs/images/representations.png")
    options = parser.parse_args(arguments)
    (clean, clean_ranks), (mixed, mixed_ranks) = (poster_errors(options.draws, o) for o in (0, 1))
    panels = {
        "Worst of six tasks": clean[..., 0],
        "Worst of six, beside an outlier": mixed[..., 0],
        "The outlier itself": mixed[..., 1],
    }
    for title, errors in panels.items():
        ratios = errors[:, :-1] / errors[:, -1:]
        rows = [
            {"h": h, **dict(zip(MODELS, row, strict=True)), "single-task error": single}
            for h, row, single in zip(DISTANCES, ratios, errors[:, -1], strict=True)
        ]
        print_table(rows, f"{title}: error over single-task's, {options.draws} draws")
    right = [np.mean(ranks == 3) for ranks in (clean_ranks, mixed_ranks)]
    print(f"Rank right at h = 0: {right[0]:.0%} of draws, and {right[1]:.0%} with the outlier\n")
    transfer = transfer_errors(max(options.draws // 10, 1))
    rows = [
        {"rows": n, "adapt": ours, "own ridge": own, "ratio": ours / own}
        for n, (ours, own) in zip(NEW_ROWS, transfer, strict=True)
    ]
    print_table(rows, "A new related task")
    draw(panels, transfer, options.output)


if __name__ == "__main__":
    main()
