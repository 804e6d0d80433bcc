"""A mixed model's layout in a file.

The terms are stored expanded, as the text of their variables. On loading, that text passes the same
list of functions as a formula does, and like a formula it is never run.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tandemfit._columns.schema_file import read_habit, read_labels, write_labels
from tandemfit._errors import TandemfitError
from tandemfit._io.model_file import ModelFile, Section, nest
from tandemfit._mixed.design import Coding, Encoder
from tandemfit._mixed.expressions import Variable
from tandemfit._mixed.fitted import FAMILIES, FittedMixed, FixedEffects, Grouping, Settings
from tandemfit._mixed.formula import Formula, RandomTerm, Term


def mixed_to_file(model: FittedMixed) -> Section:
    formula, fixed = model.formula, model.fixed
    sections = {"fixed": (dict[str, Any](), dict(vars(fixed)))}
    for place, (variable, coding) in enumerate(model.encoder.codings.items()):
        arrays = {"order": coding.order.astype(np.int64)}
        header = {"variable": variable.source, "omitted": coding.omitted, "summed": coding.summed}
        labels = write_labels(coding.labels, "labels", arrays)
        sections[f"coding{place}"] = header | {"labels": labels}, arrays
    for place, own in enumerate(model.groupings):
        arrays = {name: getattr(own, name) for name in ("rows", "covariance", "effects", "errors")}
        header = {
            "variables": _sources(own.variables),
            "blocks": [list(map(_sources, terms)) for terms in own.blocks],
            "labels": write_labels(own.labels, "labels", arrays),
            "mean_variance": own.mean_variance,
        }
        sections[f"grouping{place}"] = header, arrays
    plain = "noise_var", "alpha", "log_likelihood", "n_rows", "digest", "success", "singular"
    return nest(
        sections,
        **vars(model.settings),
        **{name: getattr(model, name) for name in plain},
        response=_sources(formula.response),
        terms=list(map(_sources, formula.fixed)),
        offsets=_sources(formula.offsets),
        memory=model.memory,
        habits={name: vars(habit) for name, habit in model.habits.items()},
        n_codings=len(model.encoder.codings),
        n_groupings=len(model.groupings),
        maximum_likelihood=model.maximum_likelihood(),
        doubts=list(model.doubts),
        notes=list(model.notes),
    )


def mixed_from_file(file: ModelFile) -> FittedMixed:
    settings = Settings(
        *(file.value("formula", str), file.value("family", str), file.value("reml", bool)),
        *(file.optional("weights", str), file.value("quadrature", int)),
    )
    if settings.family not in FAMILIES:
        raise file.damaged("its family is unknown")
    codings = (file.section(f"coding{place}") for place in range(file.value("n_codings", int)))
    encoder = Encoder(dict(map(_coding, codings)))
    groupings = [
        _grouping(file.section(f"grouping{place}"), encoder)
        for place in range(file.value("n_groupings", int))
    ]
    formula = Formula(
        _term(file, file.value("response", list)),
        tuple(_term(file, term) for term in file.value("terms", list)),
        _term(file, file.value("offsets", list)),
        tuple(RandomTerm(terms, own.variables) for own in groupings for terms in own.blocks),
    )
    maximum = file.value("maximum_likelihood", float)
    memory = {key: list(map(float, own)) for key, own in file.value("memory", dict).items()}
    if not all(variable.is_remembered(memory) for variable in formula.predictors()):
        raise file.damaged("it lacks what a function of its formula learned")
    return FittedMixed(
        *(settings, formula, encoder, memory),
        {name: read_habit(file, own) for name, own in file.value("habits", dict).items()},
        *(_fixed(file.section("fixed"), encoder.width(formula.fixed)), groupings),
        noise_var=file.value("noise_var", float),
        alpha=file.value("alpha", float),
        log_likelihood=file.value("log_likelihood", float),
        maximum_likelihood=lambda: maximum,
        n_rows=file.value("n_rows", int),
        digest=file.value("digest", str),
        success=file.optional("success", str),
        singular=file.value("singular", bool),
        doubts=list(map(str, file.value("doubts", list))),
        notes=list(map(str, file.value("notes", list))),
    )


def _sources(variables: Sequence[Variable]) -> list[str]:
    return [variable.source for variable in variables]


def _term(file: ModelFile, sources: list[Any]) -> Term:
    try:
        variables = tuple(map(Variable.parse, sources))
        for variable in variables:
            variable.uses()
    except TandemfitError as error:
        raise file.damaged("its formula holds something that no formula may") from error
    return variables


def _coding(file: ModelFile) -> tuple[Variable, Coding]:
    labels = read_labels(file, file.value("labels", list), "labels", 1)
    order, omitted = file.codes("order", len(labels), len(labels)), file.value("omitted", int)
    if len(set(order.tolist())) < len(order) or not 0 <= omitted < len(order):
        raise file.damaged("its levels are out of order")
    (variable,) = _term(file, [file.value("variable", str)])
    return variable, Coding(labels, order, omitted, file.value("summed", bool))


def _grouping(file: ModelFile, encoder: Encoder) -> Grouping:
    variables = _term(file, file.value("variables", list))
    blocks = [tuple(_term(file, term) for term in own) for own in file.value("blocks", list)]
    labels = read_labels(file, file.value("labels", list), "labels", len(variables))
    n_levels, width = len(labels), sum(map(encoder.width, blocks))
    return Grouping(
        *(variables, blocks, labels, file.array("rows", [n_levels], kinds="i")),
        file.numbers("covariance", width, width),
        file.numbers("effects", n_levels, width),
        file.numbers("errors", n_levels, width, low=0),
        file.value("mean_variance", float),
    )


def _fixed(file: ModelFile, width: int) -> FixedEffects:
    kept = file.array("kept", [width], kinds="b")
    p = int(kept.sum())
    return FixedEffects(
        *(kept, file.numbers("aliases", p, width - p), file.numbers("coef", p)),
        *(file.numbers("covariance", p, p), file.numbers("wobble", None, p, p)),
    )
