"""The task estimators' files of formats 1 and 2, which had a section for every group's fit."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._io.columnar import columns

Tree = dict[str, Any]

KINDS = "CovarianceRidge", "SharedRidge", "SubspaceRegressor", "TandemClassifier", "TandemRegressor"


def upgrade(header: Tree, arrays: dict[str, NDArray[Any]]) -> None:
    schema, arguments = header["schema"], header["arguments"]
    for key in "random_intercepts", "curves", "cluster":
        schema.setdefault(key, [])
    for key in "habits", "levels":
        schema.setdefault(key, {})
    arguments.setdefault("curves", False)
    if isinstance(pairs := arguments.get("alpha_task"), list):
        arguments["alpha_task"] = [[k, {"number": "inf"} if v is None else v] for k, v in pairs]
    old = _one_tree(header, {k: arrays.pop(k) for k in [*arrays] if not k.startswith("schema/")})
    if "schema/means" in arrays:
        arrays["schema/has_means"] = np.ones(len(arrays["schema/means"]), bool)
    groups = range(int(arrays["schema/groups"].max()) + 1)
    arrays |= columns("groups", [_group(old, group) for group in groups])
    arrays |= columns("curves", [_curves(old[f"curves{g}"]) for g in groups if schema["curves"]])
    clusters, outcome, levels = old.get("clusters"), old.get("outcome", {}), old.get("intercepts")
    sizes = [len(arrays[f"schema/levels{i}.codes0"]) for i in range(len(schema["levels"]))]
    singles = {
        "automatic": None,
        "about": old["risk_about"],
        "exact": True,
        "findings": None,
        "sharing": None,
        "clustered": clusters
        and {
            "variance": _of_contrasts(clusters["coef_variance"], schema, arrays),
            "n_clusters": clusters["count"],
        },
        "reliability": outcome.get("reliability"),
        "nonnegative": old["nonnegative"] > 0 if "nonnegative" in old else None,
        "intercepts": levels and {"sizes": np.array(sizes), **levels},
        "line_variance": old.get("lines", {}).get("added_variance"),
        "row_variance": outcome.get("doubt"),
    }
    for name, tree in singles.items():
        arrays |= columns(name, [tree])
    for key in header.keys() - {"schema", "arguments"}:
        del header[key]
    header["straight"] = False


def _one_tree(header: Tree, arrays: dict[str, NDArray[Any]]) -> Tree:
    """The header, with each array put into its section."""
    for name, array in arrays.items():
        *sections, key = name.split("/")
        place = header
        for section in sections:
            place = place[section]
        place[key] = array
    return header


def _of_contrasts(variance: Any, schema: Tree, arrays: dict[str, NDArray[Any]]) -> Any:
    """Cluster-robust variances were those of single labels, which only bound their contrasts'."""
    deviation, start = np.sqrt(variance), 1
    for position, feature in enumerate(schema["features"]):
        width = 3 if feature["kind"] == "date" else 1
        if feature["kind"] == "category":
            width = len(rows := arrays[f"schema/labels{position}.weights"])
            base = start + (rows.argmax() if width > 2 else 0)
            deviation[:, [0, *range(start, start + width)]] += deviation[:, [base]]
            deviation[:, base] = 0
        start += width
    return np.square(deviation)


def _group(old: Tree, group: int) -> Tree:
    parts = [old[f"part{group}"]]
    while (key := f"part{group}.{len(parts)}") in old:
        parts.append(old[key])
    first, schema = parts[0], old["schema"]
    has_terms = schema["curves"] or schema["random_intercepts"]
    kind = "working" if "outcome" in old else "residuals" if has_terms else "data"
    train, test, squares = (
        np.concatenate([part[key] for part in parts], axis=-1)
        for key in ("train_error", "test_error", "scored_squares")
    )
    return {
        "family": _family(old, group),
        "lines": [_lines(part, kind) for part in parts],
        "outlier_rows": first["wild_rows"],
        "shift": None,
        "least_variance": None,
        "train": train,
        "test": test,
        "method": first["risk_method"],
        "errors": {
            "count": first["scored_rows"],
            "squares": squares,
            "covariance": first["scored_covariance"],
        },
        "notes": first["notes"],
        "pilot": None,
    }


def _family(old: Tree, group: int) -> Tree:
    part, name = old[f"part{group}"], old["schema"]["arguments"].get("family", "gaussian")
    if name == "binomial":
        n_classes = max(len(old["outcome"]["reliability"]), 2)
        share = np.full(n_classes, 1 / n_classes)
        return {"kind": name, "averaged": old["outcome"]["averaged"], "share": share}
    if name == "poisson":
        outcome = old["outcome"]
        own = {key: outcome[key][group] for key in ("scale", "excess", "calibration")}
        return {"kind": name, "averaged": outcome["averaged"], "whole": outcome["whole"] > 0, **own}
    count, scored = part["statistics"]["count"], part["scored_rows"] > 0
    # Format 1 has one histogram for all bands and both sides.
    sizes = part.get("residual_sizes")
    return {
        "kind": name,
        "logged": np.array(old["schema"]["log_targets"], bool),
        "dof": count[scored if scored.any() else ~scored].sum() - 2,
        "widths": {
            "centres": part["width_predictions"],
            "factors": part["width_factors"],
            "counts": part["residual_counts"] if sizes is None else sizes[:, None, None],
        },
    }


def _renamed(old: Tree, *same: str, **others: str) -> Tree:
    return {key: old[key] for key in same} | {new: old[key] for new, key in others.items()}


def _lines(part: Tree, kind: str) -> Tree:
    return {
        "kind": kind,
        **_renamed(part, "coef", "population", "noise"),
        "statistics": _renamed(
            part["statistics"],
            *("count", "weight", "mean"),
            tall="tall_tasks",
            products="cross_products",
            squares="target_squares",
            owner="row_tasks",
            values="rows",
            row_weight="row_weights",
        )
        | {"kind": "whole"},
        "outline": None,
        "task_results": [],
        "scaling": _renamed(part, "centre", "gain", "intercept")
        | {"known_noise": kind == "working"},
        "weights": _renamed(part, weight="task_weight", freedom="task_freedom")
        | {"power": float(part["noise_weighting"])},
        "reference": _solution(part["reference"]),
        "other_rule": _rule(part["rule"]) if "rule" in part else None,
        "noise_prior": _renamed(part, level="noise_level", strength="noise_strength"),
        "scored": part["scored_rows"] > 0,
        "chosen_error": part.get("new_task_error"),
    }


def _solution(old: Tree) -> Tree:
    if "covariance" in old:
        prior = {"kind": "covariance", "matrix": old["covariance"]}
    else:
        variances = _renamed(old, slope="slope_variance", intercept="intercept_variance")
        prior = {"kind": "isotropic", **variances}
    shared = _renamed(old, "coef", "noise", spread="posterior_root", variance="shared_variance")
    return {"prior": prior, "shared": shared}


def _rule(old: Tree) -> Tree:
    if "weights" in old:
        weights = old["weights"].items()
        return {
            "kind": "blend",
            "weights": [{"name": name, "value": float(weight)} for name, weight in weights],
            "rules": [{"name": name, "value": _rule(old[name])} for name, w in weights if w > 0],
            "population": old["population"],
        }
    if "prior" in old:
        return {"kind": "solution", **_solution(old)}
    if "published" not in old:
        return {"kind": "subspace", **_subspace(old)}
    steps = _steps(old["published"]) | _renamed(old["published"], "basis", "mean")
    return {"kind": "published", "steps": steps, "robust": _subspace(old["robust"])}


def _steps(old: Tree) -> Tree:
    penalties = _renamed(old, "complexity", subspace="subspace_penalty")
    penalties["task"] = old.get("task_penalty")
    return {"penalties": penalties, **_renamed(old, "objective", "converged")}


def _subspace(old: Tree) -> Tree:
    family = _renamed(old, "basis", "mean", "spread", uncertainty="basis_uncertainty")
    family["prior"] = _renamed(old, "noise", slacks="slack_grid", shares="slack_shares")
    levels = _renamed(old, "intercept", slopes="between_slopes", variance="intercept_variance")
    return {"family": family, "levels": levels, "unit": old["target_unit"], **_steps(old)}


def _curves(old: Tree) -> Tree:
    basis = "features", "knots", "ranks", "centres", "mixing", "own_mixing", "own_mean"
    same = "coef", "new_task_variance", "profile", "mean", "band", "line", "rows"
    trees = [old.get(f"trees{j}") for j in range(len(old["mean"]))]
    return {
        "basis": _renamed(old, *basis, starts="knot_starts"),
        **_renamed(old, *same, task_coef="own_coef", task_variance="own_variance"),
        "trees": [tree and _trees(tree) for tree in trees],
        "trees_see_prediction": old["trees_see_prediction"],
    }


def _trees(old: Tree) -> Tree:
    forest = _renamed(old, "roots", "left", "feature", "value")
    return {"forest": forest, **{key: float(old[key]) for key in ("share", "low", "high")}}
