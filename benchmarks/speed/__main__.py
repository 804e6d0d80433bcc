"""Time whole fits, with tuning and error estimates, beside their peers.

    python -m benchmarks.speed [ROW ...] [--scale 0.1] [--released CHECKOUT] [--folder FOLDER]

Times are wall times on all cores, after the kernels are loaded, unless a row says otherwise.
"""

import argparse
import warnings
from pathlib import Path

from benchmarks.harness import hardware
from benchmarks.speed import curves, memory, processes, saving, streams, subspace, tables
from tandemfit import TandemfitWarning

ROWS = {
    "tables": tables.against_gpboost,
    "glmm": tables.against_glmm,
    "tall": memory.tall,
    "million": curves.million,
    "stream": streams.stream,
    "imdb": processes.imdb,
    "groups": memory.groups,
    "text": processes.text,
    "saving": saving.against_the_fit,
    "subspace": subspace.against_adam,
    "growth": processes.growth,
    "first": processes.first_fit,
}
ON_REQUEST = {"tiny": memory.tiny, "wide": memory.wide, "workers": streams.workers}


def line(figure):
    bounds = {"≤": figure.at_most, "≥": figure.at_least}
    goal = " ".join(f"{sign} {bound:g}" for sign, bound in bounds.items() if bound is not None)
    met = (figure.at_least or 0) <= figure.value <= (figure.at_most or figure.value)
    verdict = f"{goal}, {'met' if met else 'MISSED'}" if goal else ""
    return f"{figure.value:8.3g}  {verdict:14}{figure.work} ({figure.behind})"


def main():
    rows = ROWS | ON_REQUEST
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(rows)}")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the rows, to sample")
    parser.add_argument("--released", type=Path, help="a checkout of release 0.1.0, to compare")
    parser.add_argument("--folder", type=Path, help="keeps the Parquet files for the next run")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"no such row: {', '.join(unknown)}")
    warnings.simplefilter("ignore", TandemfitWarning)
    print(hardware("numba", "scikit-learn", "polars"), end="\n\n")
    if options.scale != 1:
        print(f"Each row is run at {options.scale:g} of the size that it names.", end="\n\n")
    memory.warm_up()
    for name in options.rows or ROWS:
        for figure in rows[name](options):
            # The goals are for the full sizes, and say nothing of a sample.
            shown = figure if options.scale == 1 else figure._replace(at_most=None, at_least=None)
            print(line(shown), flush=True)


if __name__ == "__main__":
    main()
