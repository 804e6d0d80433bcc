"""A ``MixedModel`` of format 2. Its estimates, tests and predictions stay as they were.

It was fitted with no correction, and its file lacks the covariates' means and ranges, and the mean
weight. What prediction intervals need is filled in on the wide side.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def upgrade(header: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> None:
    gaussian, weighted = header["family"] == "gaussian", header["weights"] is not None
    header |= {"correction": "auto" if gaussian else None, "thresholds": [], "structure": None}
    header["cautions"] = header.pop("doubts")
    habits = {name: own | {"censored": 0.0} for name, own in header.pop("habits").items()}
    header["inputs"] = {"memory": header.pop("memory"), "habits": habits}
    header["inputs"] |= {"missing_codes": {}, "ranges": {}, "typical": {}, "offsets": {}}
    header["observed"] = {
        **{name: header.pop(name) for name in ("success", "digest")},
        "has_trials": not gaussian and (weighted or len(header["response"]) == 2),
        "mean_weight": 1.0,
    }
    if gaussian and weighted:
        header["notes"].append(
            "This model was saved by an earlier release, so its ICC is that of a row of weight 1. "
            "Fit it again for that of a row of the mean weight."
        )

    covariance, shifts = arrays["fixed/covariance"], arrays.pop("fixed/wobble")
    arrays["fixed/uncorrected"] = covariance
    arrays["fixed/leverage"] = covariance / header["noise_var"]
    if gaussian:
        noise_df = header["n_rows"] - header["reml"] * len(covariance)
        header["fixed"]["reference"] = {"noise_df": noise_df}
        for name, array in ("covariance", covariance), ("shifts", shifts), ("shrunk", covariance):
            arrays[f"fixed/reference/{name}"] = array

    for place in range(header["n_codings"]):
        header[f"coding{place}"]["truth"] = False
    for place in range(header["n_groupings"]):
        mean_variance = header[name := f"grouping{place}"].pop("mean_variance")
        loading = arrays[f"{name}/loading"] = _root(arrays.pop(f"{name}/covariance"))
        arrays[f"{name}/parts"] = np.full(len(loading), mean_variance / len(loading))


def _root(covariance: NDArray[Any]) -> NDArray[Any]:
    """By way of the correlations, so that each variance keeps its digits."""
    std_dev = np.sqrt(covariance.diagonal())
    unit = np.where(std_dev > 0, std_dev, 1)
    sizes, axes = np.linalg.eigh(covariance / unit / unit[:, None])
    return std_dev[:, None] * axes * np.sqrt(np.maximum(sizes, 0))
