"""What a model learned: its features' effects, in the user's units and with their uncertainty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from matplotlib.axes import Axes

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.results.effects import Effects, main_effects
from tandemfit._models.results.explanation import FeatureCurve, feature_curves
from tandemfit._models.results.reading import both_slopes
from tandemfit._text import format_like, format_number, format_value
from tandemfit.plot._axes import plain_label
from tandemfit.report._figures import draw
from tandemfit.report._page import Section, Sentence
from tandemfit.report._tables import Column, fixed
from tandemfit.report._wording import names

_LEVEL = 95
_TOLD, _DRAWN, _LISTED, _TARGETS = 3, 10, 15, 3
_LABELS = 2
"""Of one category, so that it leaves room for other features."""
_BENT = 0.3
"""A curve that strays from a line by this share of its contribution has no one slope."""
_LOG_STEP = math.log(1.1)


@dataclass(frozen=True)
class EffectsText:
    """The opening's first sentences, and the section behind them."""

    model: FittedModel
    tuned: bool

    @cached_property
    def _effects(self) -> Effects:
        return main_effects(self.model, _LEVEL, tuned=self.tuned)

    @cached_property
    def _targets(self) -> list[str]:
        return list(map(format_value, self.model.schema.predictors))[:_TARGETS]

    def sentences(self) -> list[Sentence]:
        found, told = self._effects, list[Sentence]()
        for target in range(len(self._targets)):
            clear = np.abs(found.estimate[:, target]) > found.half[:, target]
            # Of a category's labels, the weightiest speaks for all, and a curve for its line.
            best = {found.column[e]: e for e in self._by_size(target)[::-1] if clear[e]}
            said = {name: self._sentence(e, target) for name, e in best.items()}
            said |= {} if target else self._of_curves()
            strongest = [said[name] for name in self._ranked(target) if name in said]
            told += strongest[: max(_TOLD // len(self._targets), 1)]
        if not told and np.isfinite(found.half).any() and not self.model.schema.layout.curved:
            detail = f"The {_LEVEL}% interval of each, in the average task, includes zero."
            return [Sentence("No single feature has a clear effect.", detail)]
        return [*self._most(), *told[:_TOLD]] if told else []

    def _ranked(self, target: int) -> list[str]:
        """The columns, by what they contribute."""
        sizes = self._effects.contribution
        return sorted(sizes, key=lambda name: -sizes[name][target])

    def _most(self) -> list[Sentence]:
        if len(self._targets) > 1 or len(ranked := self._ranked(0)) <= 2 * _TOLD:
            return []
        detail = f"Of the {len(ranked):,} columns, these move the predictions furthest."
        return [Sentence(f"What matters most: {names(ranked[:_TOLD])}.", detail)]

    @cached_property
    def _curves(self) -> list[FeatureCurve]:
        """Those of numbers on the first target. Beside a straight fit, only those that bend."""
        model, sizes = self.model, self._effects.contribution
        return [
            curve
            for curve in (feature_curves(model, 0, 0) if len(model.terms.curves) == 1 else ())
            if model.schema.layout.features[curve.name] == "number"
            and (model.straight is None or curve.size > _BENT * sizes[curve.name][0])
        ]

    def _of_curves(self) -> dict[str, Sentence]:
        """From the lowest point of a number's curve to its highest, apart from its ends."""
        found = {}
        for curve in self._curves:
            trim = int(len(curve.knots) > 4)
            inner = curve.values[trim : len(curve.values) - trim]
            start, end = sorted([trim + int(inner.argmin()), trim + int(inner.argmax())])
            size = float(curve.values[end] - curve.values[start])
            half = 1.96 * float(curve.deviations[[start, end]].sum())
            if abs(size) > half:
                here, there = (format_number(float(curve.knots[at]), 3) for at in (end, start))
                step = f"{format_value(curve.name)} {here} rather than {there}"
                change, lower, upper = self._shown(0, size, half, [0, -half, half])
                claim = f"With {step}: {change} in {self._subject(0)}."
                detail = f"The {_LEVEL}% band of its curve allows {lower} to {upper}."
                found[curve.name] = Sentence(claim, detail)
        return found

    def sections(self) -> list[Section]:
        found, schema = self._effects, self.model.schema
        pairs = [(e, t) for t in range(len(self._targets)) for e in self._by_size(t)[:_LISTED]]
        if not pairs:
            return []
        figures = [
            draw(
                "Which features matter most" + f": {name}" * (len(self._targets) > 1),
                partial(self._forest, target),
                height=1.0 + 0.28 * min(len(self._by_size(target)), _DRAWN),
            )
            for target, name in enumerate(self._targets)
        ]
        changes = [self._changes(*pair) for pair in pairs]
        columns = [Column("Feature", [self._step(e)[1] for e, _ in pairs], str, kind="text")]
        if len(self._targets) > 1:
            columns.append(Column("On", [self._targets[t] for _, t in pairs], kind="text"))
        columns += [
            Column("Effect", [own[0] for own in changes], str, kind="amount"),
            Column(f"{_LEVEL}% interval", [own[1] for own in changes], str, kind="amount"),
        ]
        if any(own[2] for own in changes):
            hint = "The mean effect ± one standard deviation between tasks"
            columns.append(
                Column("In most tasks", [own[2] for own in changes], str, hint, "amount")
            )
        average = " in the average task" * (schema.n_tasks > 1)
        text = (
            f"What goes with each feature{average}, the others held fixed. These are the model's "
            "associations, shrunk for prediction; they do not show what causes what."
        )
        notes = [
            f"Caution for {format_value(found.column[e])}: {both_slopes(found.opposed[e, t])}."
            for e, t in pairs
            if not np.isnan(found.opposed[e, t, 0])
        ]
        listed = {found.column[e] for e, _ in pairs} & {curve.name for curve in self._curves}
        if collinear := [
            *dict.fromkeys(found.column[e] for e, t in pairs if found.collinear[e, t])
        ]:
            notes.append(
                f"Collinear with other features: {names(collinear)}. The data show only what such "
                "features do together. The model shares that out, and its intervals allow for it."
            )
        if bent := [name for name in self._ranked(0) if name in listed]:
            notes.append(
                f"Not straight: {names(bent)}. The table gives the slope of a straight fit, and "
                "the section on curves gives the shape that predictions follow."
            )
        more = "The features are in the order of how far they move the predictions."
        if len(pairs) < len(found.column) * len(self._targets):
            more = (
                f"These are the {len(pairs)} effects of the features that move the predictions "
                "furthest. `tandemfit coef` lists every task's coefficients."
            )
        grid = fixed(columns, more)
        return [Section("Effects", "What was learned", [text], figures, notes[-_DRAWN:], [grid])]

    def _by_size(self, target: int) -> Ints:
        found = self._effects
        size = np.abs(found.estimate[:, target]) * found.scale
        by_column: dict[str, list[int]] = {name: [] for name in self._ranked(target)}
        for effect in np.argsort(-size, kind="stable").tolist():
            if found.half[effect, target] > 0:
                by_column[found.column[effect]].append(effect)
        most = max(_LABELS, _LISTED // len(by_column or [0]))
        return np.array([e for effects in by_column.values() for e in effects[:most]], np.intp)

    def _step(self, effect: int) -> tuple[float, str]:
        """A change in the feature that is easy to picture, and its words."""
        found, layout = self._effects, self.model.schema.layout
        column, name = found.column[effect], format_value(found.column[effect])
        if labels := found.label[effect]:
            return 1, f"{name} {format_value(labels[0])} rather than {format_value(labels[1])}"
        if layout.features[column] == "date":
            return 1, f"per year of {name}"
        if column in layout.log_features:
            return _LOG_STEP, f"per 10% increase in {name}"
        scale = found.scale[effect]
        step = 1 if 0.1 <= scale < 30 else 10.0 ** math.floor(math.log10(scale))
        units = "unit" if step == 1 else f"{format_number(step)} units"
        return step, f"per {units} of {name}"

    def _is_ratio(self, target: int) -> bool:
        return not self.model.family.squared_loss or bool(self.model.schema.log_targets[target])

    def _changes(self, effect: int, target: int) -> tuple[str, str, str]:
        """The effect of one step, its interval, and the range of most tasks."""
        found, step = self._effects, self._step(effect)[0]
        size, half, spread = (
            step * own[effect, target] for own in (found.estimate, found.half, found.spread)
        )
        change, *ends = self._shown(target, size, half, [0, -half, half, -spread, spread])
        return change, " to ".join(ends[:2]), " to ".join(ends[2:]) if spread > half / 10 else ""

    def _shown(self, target: int, size: float, half: float, shifts: Sequence[float]) -> list[str]:
        """An effect and values about it, all in one form and to the digits that ``half`` allows."""

        def show(value: float) -> str:
            if not self._is_ratio(target):
                text = format_like(value, half, 2)
            elif abs(size) + half > math.log(2):
                return f"×{format_number(math.exp(min(value, 700)), 3)}"
            else:
                text = f"{format_like(100 * math.expm1(min(value, 700)), 100 * half, 2)}%"
            return text if text.startswith("-") else f"+{text}"

        return [show(size + shift) for shift in shifts]

    def _subject(self, target: int) -> str:
        odds = self.model.family.takes_labels
        return f"the odds of {self._targets[target]}" if odds else self._targets[target]

    def _sentence(self, effect: int, target: int) -> Sentence:
        size, interval, most = self._changes(effect, target)
        detail = f"The {_LEVEL}% interval is {interval}" + f"; most tasks lie within {most}" * bool(
            most
        )
        if not np.isnan(self._effects.opposed[effect, target, 0]):
            detail += "; but its sign between tasks is not its sign within them"
        step = self._step(effect)[1]
        step = f"With {step}" if self._effects.label[effect] else step[0].upper() + step[1:]
        return Sentence(f"{step}: {size} in {self._subject(target)}.", f"{detail}.")

    def _forest(self, target: int, ax: Axes) -> str:
        found, shown = self._effects, self._by_size(target)[:_DRAWN]
        reach = np.array([1 if found.label[e] else found.scale[e] for e in shown])
        size, half = (reach * own[shown, target] for own in (found.estimate, found.half))
        _intervals(size, half, ax)
        labels = [" ".join([found.column[e], *(found.label[e] or ())[:1]]) for e in shown]
        ax.set_yticks(range(len(shown)), list(map(plain_label, labels)))
        logarithm = "the log of " * self._is_ratio(target)
        ax.set_xlabel(f"change in {logarithm}{plain_label(self._subject(target))}")
        return (
            "The effect of one standard deviation of a number, or of a label as in the table, "
            f"with its {_LEVEL}% interval. Grey ones could be zero. A rare label counts for less."
        )


def _intervals(size: Floats, half: Floats, ax: Axes) -> None:
    rows = np.arange(len(size))
    colours: Sequence[str] = ["C0" if clear else "0.6" for clear in np.abs(size) > half]
    ax.hlines(rows, size - half, size + half, colors=colours)
    ax.scatter(size, rows, s=22, c=colours, zorder=3)
    ax.axvline(0, color="0.4", linestyle=":", linewidth=1)
    # One wide interval must not squeeze the estimates into a point.
    limit = 2 * np.abs(size).max(initial=0) or np.inf
    ax.set_xlim(np.clip(ax.get_xlim(), -limit, limit).tolist())
    ax.set_ylim(max(len(size), 1) - 0.4, -0.6)
