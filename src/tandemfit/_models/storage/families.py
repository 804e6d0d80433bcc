"""The layout of a family in a model file. Every name here is part of the format."""

from tandemfit._columns.schema import Schema
from tandemfit._families.count_intervals import RANKS
from tandemfit._io.model_file import ModelFile, Section
from tandemfit._models.fitted.families import N_SHARES, Binomial, Family, Gaussian, Linked, Poisson


def n_predictors(schema: Schema) -> int:
    """The linear predictors of a row: one for each target, or for each of three or more classes."""
    classes = schema.layout.classes
    return len(classes) if classes is not None and len(classes) > 2 else len(schema.target_names)


def write_family(family: Linked) -> Section:
    header = {"averaged": family.averaged}
    arrays = {"reliability": family.reliability, "doubt": family.doubt}
    if not isinstance(family, Poisson):
        return header, arrays
    return header, arrays | {
        "whole": family.whole.astype(float),
        "scale": family.scale,
        "excess": family.excess,
        "calibration": family.calibration,
    }


def read_family(model: ModelFile, schema: Schema) -> Family:
    if schema.layout.family == "gaussian":
        return Gaussian(schema.log_targets)
    file, q, n_groups = model.section("outcome"), n_predictors(schema), schema.n_groups
    reliability = file.numbers("reliability", q, N_SHARES, 3)
    common = file.value("averaged", bool), reliability, file.numbers("doubt", q, low=0)
    if schema.layout.family == "binomial":
        return Binomial(*common)
    return Poisson(
        *common,
        file.numbers("whole", q) > 0,
        file.numbers("scale", n_groups, q, low=1e-300),
        file.numbers("excess", n_groups, q, low=0),
        file.numbers("calibration", n_groups, q, len(RANKS), low=0),
    )
