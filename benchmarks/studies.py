"""Whole studies beside R: a fit, its table of terms, marginal means and pairwise comparisons.

    python -m benchmarks.studies [--repeats 3] [--record]

It needs Rscript with lmerTest, emmeans, nlme, ordinal, glmmTMB and jsonlite. The tables are
simulated. --record makes them again, and writes them and R's figures to tests/mixed/studies. Each
time is the best of a few in a warm process. R's has a table of terms only for lmer, gls and lme.
"""

import argparse
import json
import subprocess
import tempfile
import warnings
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import best_of, hardware, print_table
from tandemfit import MixedModel

FOLDER = Path(__file__).parents[1] / "tests" / "mixed" / "studies"


@dataclass
class Study:
    table: str
    formula: str
    factor: str | list[str]
    by: str | None = None
    at: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    r: str = "lmer({}, d)"

    def __post_init__(self):
        self.r = self.r.format(self.formula)

    def finish(self, rows, **options):
        model = MixedModel(self.formula, **self.options, **options).fit(rows)
        asked = {"factor": self.factor, "by": self.by, "at": self.at}
        return model, model.anova(), model.means(**asked), model.pairs(**asked)


def _family(name, call):
    return {"options": {"family": name}, "r": call}


_GLMER = "glmer({{}}, d, {}, control = glmerControl('bobyqa'))"
_GAMMA = _family("gamma", "glmmTMB::glmmTMB({}, d, family = Gamma('log'))")
_ORDINAL = _family("ordinal", "ordinal::clmm({}, data = d)")
_US = "corSymm(form = ~ number | patient), varIdent(form = ~ 1 | visit)"
STUDIES = [
    Study("trial", "score ~ baseline + arm * visit + (1 | patient)", "arm", "visit"),
    Study("trial", "score ~ arm * visit * sex + (week | patient) + (1 | site)", "arm"),
    Study("trial", "score ~ arm * week + (week | patient)", "arm", "week", {"week": [0, 8]}),
    Study("trial", "score ~ factor(week) + (week | patient)", "week"),
    Study("trial", "score ~ arm * ns(week, df = 2) + smoker + (1 | patient)", "arm"),
    Study("trial", "score ~ bs(baseline, df = 5) + arm * visit + (1 | patient)", ["visit", "arm"]),
    Study("trial", "log(cost) ~ arm * smoker + log(baseline) + (1 | site/patient)", "arm"),
    Study("field", "height ~ variety * season + (1 | block/variety)", "season", "variety"),
    Study(
        *("field", "patchy ~ C(variety, Sum) * C(season, Sum) + (1 | block/variety)", "variety"),
        options={"reml": False},
        r="lmer(patchy ~ variety * season + (1 | block/variety), d, REML = FALSE)",
    ),
    Study("field", "patchy ~ variety * season + (1 | block/variety)", "variety", "season"),
    Study("field", "height ~ variety * poly(dose, 2) + season + (1 | block)", "variety"),
    Study(
        *("field", "height ~ variety + season * dose + (1 | block/variety)", "season"),
        options={"weights": "sown"},
        r="lmer({}, d, weights = sown)",
    ),
    Study(
        *("field", "cbind(sick, sown - sick) ~ variety * season + (1 | block)", "variety"),
        **_family("binomial", _GLMER.format("binomial")),
    ),
    Study(
        *("trial", "fits ~ arm * sex + offset(log(days)) + (1 | patient)", "arm", "sex"),
        **_family("poisson", _GLMER.format("poisson")),
    ),
    Study("trial", "cost ~ arm * visit + (1 | patient)", "arm", "visit", **_GAMMA),
    Study("trial", "cost ~ arm + week + (week | patient) + (1 | site)", "arm", **_GAMMA),
    Study("trial", "factor(pain) ~ arm * visit + (1 | patient)", "arm", "visit", **_ORDINAL),
    Study("trial", "factor(pain) ~ arm + week + (1 | patient) + (1 | site)", "arm", **_ORDINAL),
    Study(
        *("trial", "score ~ baseline + arm * visit + us(visit | patient)", "arm", "visit"),
        r=f"gls(score ~ baseline + arm * visit, d, {_US})",
    ),
    Study(
        *("trial", "score ~ arm * visit + ar1(visit | patient)", "arm", "visit"),
        r="gls(score ~ arm * visit, d, corAR1(form = ~ number | patient))",
    ),
    Study(
        *("trial", "score ~ arm + week + ar1(week | patient)", "arm"),
        r="gls(score ~ arm + week, d, corCAR1(form = ~ week | patient))",
    ),
    Study(
        *("trial", "score ~ arm * visit + (1 | site) + ar1(number | patient)", "arm"),
        r="lme(score ~ arm * visit, d, ~ 1 | site, corAR1(form = ~ number | site/patient))",
    ),
]


def trial(rng):
    """Three arms of unequal size, four visits, and dropouts who tend to have had high scores."""
    n, weeks = 54, np.array([0, 2, 4, 8])
    who, number = np.divmod(np.arange(4 * n), 4)
    arm, site, week = rng.choice(3, n, p=[0.4, 0.35, 0.25])[who], who % 6, weeks[number]
    baseline, (level, slope) = rng.normal(20, 4, n)[who], rng.normal(size=(2, n))[:, who]
    level = level + 0.7 * rng.normal(size=6)[site]
    noise = rng.normal(size=(n, 4)) @ np.linalg.cholesky(0.5 ** np.abs(weeks[:, None] - weeks)).T
    effect = level + (0.12 * slope - 0.1 * arm) * week
    days = rng.integers(10, 30, 4 * n)
    rows = pd.DataFrame({
        "patient": [f"p{i:02}" for i in who],
        "site": np.array(list("abcdef"))[site],
        "arm": np.array(["control", "low", "top"])[arm],
        "sex": rng.choice(["f", "m"], n)[who],
        "smoker": np.where(rng.random(n) < 0.3, "TRUE", "FALSE")[who],
        "baseline": baseline.round(1),
        **{"visit": [f"v{i + 1}" for i in number], "number": number + 1, "week": week},
        "score": (0.6 * baseline + 3 * effect + 2 * noise.ravel()).round(1),
        "pain": 1 + np.digitize(effect + rng.logistic(size=4 * n), [-2, -0.5, 0.3, 2]),
        "cost": (np.exp(4 + 0.4 * effect) * rng.gamma(6, 1 / 6, 4 * n)).round(1),
        **{"days": days, "fits": rng.poisson(days * np.exp(-2 + 0.4 * level - 0.2 * arm))},
    })  # fmt: skip
    leaves = rng.random(4 * n) < 0.06 + 0.15 * (rows.score > 14)
    gone = leaves.groupby(who).cumsum() - leaves > 0
    return rows[~gone & (rng.random(4 * n) > 0.04)]


def field_trial(rng):
    """A split plot with lost plants. The response `patchy` also lacks a whole cell."""
    block, variety, season, dose = np.indices((5, 3, 4, 3)).reshape(4, -1)
    effect = rng.normal(size=5)[block] + rng.normal(0, 0.7, (5, 3))[block, variety]
    effect += 0.6 * variety + 0.3 * season * (variety == 1) + 0.4 * dose
    sown = rng.integers(8, 25, len(block))
    height = (20 + effect + rng.normal(size=len(block))).round(2)
    rows = pd.DataFrame({
        "block": np.array(list("ABCDE"))[block],
        "variety": np.array(["ash", "elm", "oak"])[variety],
        **{"season": [f"y{i + 1}" for i in season], "dose": 2**dose, "height": height},
        "patchy": np.where((variety == 0) & (season == 2), np.nan, height),
        **{"sown": sown, "sick": rng.binomial(sown, 1 / (1 + np.exp(1.5 - 0.4 * effect)))},
    })  # fmt: skip
    return rows[rng.random(len(rows)) > 0.25]


def by_r(studies, repeats, folder=FOLDER):
    with tempfile.TemporaryDirectory() as scratch:
        asked, found = Path(scratch, "asked.json"), Path(scratch, "found.json")
        asked.write_text(json.dumps(list(map(asdict, studies))))
        script = Path(__file__).with_suffix(".R")
        subprocess.run(["Rscript", script, asked, folder, str(repeats), found], check=True)
        return json.loads(found.read_text())


def gaps(study, rows, expected):
    """The largest of each kind from R's figures, in percent. An estimate's is of its error."""
    model, terms, means, pairs = study.finish(rows, correction=None)

    def gap(ours, theirs, unit=None):
        ours, theirs = np.array(ours, float), np.array(theirs, float)
        if (np.isnan(ours) != np.isnan(theirs)).any():
            return np.inf
        return 100 * np.nanmax(np.abs(ours - theirs) / np.abs(theirs if unit is None else unit))

    def both(column, unit=None):
        tables = (means, expected["means"]), (pairs, expected["pairs"])
        return max(gap(own[column], r[column], unit and own[unit]) for own, r in tables)

    found = {
        "log-lik.": abs(model.log_likelihood_ - expected["log_likelihood"]),
        "F": gap(terms.statistic, expected["terms"]["F"]),
        **{"estimates": both("estimate", "std_error"), "errors": both("std_error")},
    }
    if not study.r.startswith("lme(") and model.family != "gamma":  # R counts their df otherwise
        p_values = np.array(expected["pairs"]["p_value"], float)
        found["Tukey's p"] = gap(pairs.p_value, p_values, np.maximum(p_values, 1e-6))
        found["bounds"] = both("upper", "std_error")
        if model.family == "gaussian":
            df = expected["terms"].get("df", terms.df_residual)
            found["df"] = max(both("df"), gap(terms.df_residual, df))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--record", action="store_true")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    if given.record:
        for name, simulate in ("trial", trial), ("field", field_trial):
            simulate(np.random.default_rng(1)).to_csv(FOLDER / f"{name}.csv", index=False)
    expected, results = by_r(STUDIES, given.repeats), []
    for study, figures in zip(STUDIES, expected, strict=True):
        rows = pd.read_csv(FOLDER / f"{study.table}.csv")
        found = {name: round(float(gap), 3) for name, gap in gaps(study, rows, figures).items()}
        seconds = best_of(partial(study.finish, rows), given.repeats).seconds
        times = {"ms": 1e3 * seconds, "R ms": 1e3 * figures.pop("seconds")}
        results.append({"formula": study.formula, "R": study.r.split("(")[0], **times, **found})
    if given.record:
        lines = (json.dumps(own, separators=(",", ":")) for own in expected)
        (FOLDER / "r.jsonl").write_text("\n".join(lines) + "\n")
    print(hardware("scipy", "numba"), end="\n\n")
    print_table(results, "Times, and the largest gaps from R's figures, in percent")
    for name, own in ("all", results), ("lmer's", [r for r in results if r["R"] == "lmer"]):
        ours, theirs = (sum(result[key] for result in own) for key in ("ms", "R ms"))
        print(f"Summed over {name} {len(own)} studies, R needs {theirs / ours:.1f} times as long.")


if __name__ == "__main__":
    main()
