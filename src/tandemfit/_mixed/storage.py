"""A mixed model's layout in a file.

The terms are stored expanded, as the text of their variables. On loading, that text passes the same
list of functions as a formula does, and like a formula it is never run.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import numpy as np

from tandemfit._columns.labels import Labels
from tandemfit._columns.schema_file import read_habit, read_labels, write_labels
from tandemfit._errors import TandemfitError
from tandemfit._io.model_file import ModelFile, Section, nest
from tandemfit._mixed.design import Coding, Encoder
from tandemfit._mixed.expressions import Variable
from tandemfit._mixed.families import FAMILIES
from tandemfit._mixed.fitted import (
    FittedMixed,
    FixedEffects,
    Grouping,
    Inputs,
    Overdispersion,
    Reference,
    ResidualCovariance,
    Response,
    Settings,
)
from tandemfit._mixed.formula import Formula, RandomTerm, ResidualTerm, Term
from tandemfit._mixed.functions import STRUCTURES

T = TypeVar("T")


def mixed_to_file(model: FittedMixed) -> Section:
    formula, inputs = model.formula, model.inputs
    habits = {name: vars(habit) for name, habit in inputs.habits.items()}
    sections = {
        "fixed": _section(model.fixed),
        "inputs": (vars(inputs) | {"habits": habits}, {}),
        "observed": _section(model.response),
        "overdispersion": _section(model.overdispersion),
        "residual": _section(model.residual),
    }
    for place, (variable, coding) in enumerate(model.encoder.codings.items()):
        sections[f"coding{place}"] = _section(coding, variable=variable.source)
    for place, own in enumerate(model.groupings):
        blocks = [list(map(_sources, terms)) for terms in own.blocks]
        sections[f"grouping{place}"] = _section(
            own, variables=_sources(own.variables), blocks=blocks
        )
    term = formula.residual
    plain = "noise_var", "log_likelihood", "n_rows", "singular", "cautions", "notes"
    return nest(
        sections,
        **vars(model.settings),
        **vars(model.family),
        **{name: getattr(model, name) for name in plain},
        response=_sources(formula.response),
        terms=list(map(_sources, formula.fixed)),
        offsets=_sources(formula.offsets),
        structure=term and [term.kind, *_sources((term.time, term.subject))],
        n_codings=len(model.encoder.codings),
        n_groupings=len(model.groupings),
        maximum_likelihood=model.maximum_likelihood(),
    )


def _section(record: Any, **header: Any) -> Section:
    """A record's fields, apart from those given. An absent record is an empty section."""
    sections, arrays = {}, dict[str, Any]()
    for name in (own.name for own in fields(record) if own.name not in header) if record else ():
        if isinstance(value := getattr(record, name), np.ndarray):
            arrays[name] = value.astype(np.int64) if value.dtype.kind == "i" else value
        elif isinstance(value, Labels):
            header[name] = write_labels(value, name, arrays)
        elif is_dataclass(value):
            sections[name] = _section(value)
        else:
            header[name] = value
    header, nested = nest(sections, **header)
    return header, arrays | nested


def mixed_from_file(file: ModelFile) -> FittedMixed:
    settings = Settings(
        *(file.value("formula", str), file.value("family", str), file.value("reml", bool)),
        *(file.optional("weights", str), file.value("quadrature", int)),
        file.optional("correction", str),
    )
    if settings.family not in FAMILIES:
        raise file.damaged("its family is unknown")
    sections = [file.section(f"coding{place}") for place in _count(file, "n_codings")]
    codings = {_term(own, [own.value("variable", str)])[0]: _coding(own) for own in sections}
    encoder = Encoder(codings)
    groupings = [
        _grouping(file.section(f"grouping{place}"), encoder)
        for place in _count(file, "n_groupings")
    ]
    formula = Formula(
        _term(file, file.value("response", list)),
        tuple(_term(file, term) for term in file.value("terms", list)),
        _term(file, file.value("offsets", list)),
        tuple(RandomTerm(terms, own.variables) for own in groupings for terms in own.blocks),
        _residual_term(file),
    )
    inputs, response = _inputs(file.section("inputs")), _response(file.section("observed"))
    if not all(variable.is_remembered(inputs.memory) for variable in formula.predictors()):
        raise file.damaged("it lacks what a function of its formula learned")
    thresholds = tuple(map(float, file.value("thresholds", list)))
    if len(thresholds) != (len(response.categories.order) - 1 if response.categories else 0):
        raise file.damaged("its thresholds do not suit its categories")
    family = FAMILIES[settings.family](file.value("alpha", float), thresholds)
    maximum = file.optional("maximum_likelihood", float)
    return FittedMixed(
        *(settings, formula, family, encoder, inputs, response),
        _fixed(file.section("fixed"), encoder.width(formula.fixed), len(thresholds)),
        groupings,
        residual=_residual(file.section("residual")) if formula.residual else None,
        overdispersion=_if_present(file.section("overdispersion"), _overdispersion),
        noise_var=file.value("noise_var", float),
        log_likelihood=file.value("log_likelihood", float),
        maximum_likelihood=lambda: maximum,
        n_rows=file.value("n_rows", int),
        singular=file.value("singular", bool),
        cautions=list(map(str, file.value("cautions", list))),
        notes=list(map(str, file.value("notes", list))),
    )


def _count(file: ModelFile, key: str) -> range:
    if (count := file.value(key, int)) > len(file.header):
        raise file.damaged("it lacks some of its parts")
    return range(count)


def _if_present(file: ModelFile, read: Callable[[ModelFile], T]) -> T | None:
    return read(file) if file.header else None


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


def _coding(file: ModelFile) -> Coding:
    labels = read_labels(file, file.value("labels", list), "labels", 1)
    order, omitted = file.codes("order", len(labels), len(labels)), file.value("omitted", int)
    if len(set(order.tolist())) < len(order) or not 0 <= omitted < len(order):
        raise file.damaged("its levels are out of order")
    return Coding(labels, order, omitted, file.value("summed", bool), file.value("truth", bool))


def _grouping(file: ModelFile, encoder: Encoder) -> Grouping:
    variables = _term(file, file.value("variables", list))
    blocks = [tuple(_term(file, term) for term in own) for own in file.value("blocks", list)]
    labels = read_labels(file, file.value("labels", list), "labels", len(variables))
    n_levels, width = len(labels), sum(map(encoder.width, blocks))
    return Grouping(
        *(variables, blocks, labels, file.array("rows", [n_levels], kinds="i")),
        *(file.numbers("loading", width, width), file.numbers("parts", width, low=0)),
        file.numbers("effects", n_levels, width),
        file.numbers("errors", n_levels, width, low=0),
    )


def _fixed(file: ModelFile, width: int, n_thresholds: int) -> FixedEffects:
    kept = file.array("kept", [width], kinds="b")
    p = (free := int(kept.sum())) + max(n_thresholds - 1, 0)

    def reference(own: ModelFile) -> Reference:
        return Reference(
            *(own.numbers("covariance", p, p), own.numbers("shifts", None, p, p)),
            *(own.value("noise_df", float), own.numbers("shrunk", p, p)),
        )

    return FixedEffects(
        *(kept, file.numbers("aliases", free, width - free), file.numbers("coef", p)),
        *(file.numbers("covariance", p, p), file.numbers("uncorrected", p, p)),
        *(file.numbers("leverage", p, p), _if_present(file.section("reference"), reference)),
        n_thresholds,
    )


def _inputs(file: ModelFile) -> Inputs:
    def numbers(key: str) -> dict[str, list[float]]:
        return {name: list(map(float, own)) for name, own in file.value(key, dict).items()}

    habits = {name: read_habit(file, own) for name, own in file.value("habits", dict).items()}
    typical = {name: list(own) for name, own in file.value("typical", dict).items()}
    offsets = {name: float(mean) for name, mean in file.value("offsets", dict).items()}
    learned = numbers("memory"), habits, numbers("missing_codes"), numbers("ranges")
    return Inputs(*learned, typical, offsets)


def _response(file: ModelFile) -> Response:
    return Response(
        *(file.optional("success", str), _if_present(file.section("categories"), _coding)),
        *(file.value("has_trials", bool), file.value("mean_weight", float)),
        file.value("digest", str),
    )


def _overdispersion(file: ModelFile) -> Overdispersion:
    return Overdispersion(*(file.value(name, float) for name in ("pearson", "a", "b")))


def _residual_term(file: ModelFile) -> ResidualTerm | None:
    if (structure := file.optional("structure", list)) is None:
        return None
    if len(structure) != 3 or structure[0] not in STRUCTURES:
        raise file.damaged("its residual structure is unknown")
    return ResidualTerm(structure[0], *_term(file, structure[1:]))


def _residual(file: ModelFile) -> ResidualCovariance:
    visits, step = _if_present(file.section("visits"), _coding), file.value("step", float)
    size = len(visits.order) if visits and not step else 2
    covariance = file.numbers("covariance", size, size)
    return ResidualCovariance(covariance, visits, step, file.value("n_subjects", int))
