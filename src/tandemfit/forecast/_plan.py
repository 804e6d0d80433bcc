"""Which candidates to try, from the series' lengths, the season and the horizon."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tandemfit._errors import TandemfitError
from tandemfit.forecast._candidate import Form

EffectsKind = Literal["season", "week", "calendar"] | None
"""What the effects know: the season, the week around a daily season, or more than windows show."""

_LONGEST = 720
_FEWEST_WINDOWS = 16
_SHORT_SEASON = 12
_TREES = 2.0
"""Their prior weight beside a long look-back's: they alone are unlike the rest."""
_MANY_INTERMITTENT = 0.2

# Look-backs in seasons, with whether each takes logarithms and whether it removes the profile.
# Unlike candidates average better than many alike, so no two share both.
_RECURSIVE = (
    (0.5, False, True),
    (0.5, True, True),
    (1, False, False),
    (1, True, True),
    (2, False, False),
    (2, True, True),
    (4, False, False),
)
# Look-backs as shares of the longest.
_DIRECT = ((1 / 15, False, True), (1 / 5, False, False), (1 / 2.1, True, True), (1, False, False))


@dataclass(frozen=True)
class TrainingShape:
    """What the training parts look like."""

    length: int
    """The points in the series that a typical point belongs to."""
    unbroken: float
    """The share of origins that are followed by a horizon without gaps."""
    positive: float
    """The share of series that are always above zero."""
    intermittent: float
    """The share of series that are often zero."""
    effects: EffectsKind


@dataclass(frozen=True)
class Planner:
    """What the user fixed. ``None`` leaves a choice to validation."""

    season: int
    horizon: int
    strategy: str
    lookbacks: Sequence[int] | None
    log: bool | None

    @property
    def is_free(self) -> bool:
        """Whether candidates that regress no window may join."""
        return self.strategy == "auto" and self.lookbacks is None

    def forms(self, shape: TrainingShape) -> list[Form]:
        """The forms to fit, shortest look-back first."""
        if self.log and not shape.positive:
            raise TandemfitError("log=True needs positive values, and no series has only those.")
        forms = self._windows(shape)
        if self.lookbacks is not None:
            kinds = dict.fromkeys(
                replace(form, lookback=0)
                for form in forms[:4]
                if form.strategy == forms[0].strategy
            )
            forms = [replace(kind, lookback=n) for n in self.lookbacks for kind in kinds]
        else:
            # Series that end together have the same few windows, however many they are.
            forms = [
                f for f in forms if f.lookback + min(f.lookback, _FEWEST_WINDOWS) <= shape.length
            ]
        if self.is_free:
            forms += self._levels(forms, shape)

        def settled(form: Form, *, seasons: bool = True) -> Form:
            logged = form.log and shape.positive >= 0.5 if self.log is None else self.log
            effects = seasons and self._takes_effects(form, shape)
            return replace(
                form, log=logged, profile=form.profile and self.season > 1, effects=effects
            )

        forms = [settled(form) for form in forms]
        if shape.effects == "calendar":
            forms += [settled(form, seasons=False) for form in self._without_seasons(forms)]
        return sorted(dict.fromkeys(forms), key=lambda form: form.lookback)

    def _levels(self, windows: Sequence[Form], shape: TrainingShape) -> list[Form]:
        """The forms that follow a level."""
        memory, forms = min(max(8 * self.horizon, 100), _LONGEST), []
        if shape.intermittent >= _MANY_INTERMITTENT:
            # Rare sales show their rate only over a long time.
            memory = min(max(2 * shape.length, memory), 2 * _LONGEST)
            forms.append(Form("level", memory))
        if long_preference(windows) is None:
            return forms + [Form("smoothing", memory, log, True) for log in (False, True)]
        # The noise of long series persists, so their one-step errors would set too fast a pace.
        return [*forms, Form("level", memory, profile=True), Form("level", memory // 3, True, True)]

    def _without_seasons(self, forms: Sequence[Form]) -> list[Form]:
        """Forms to try without the calendar's seasons, which one odd year may have made."""
        regressed = [form for form in forms if form.regressed]
        plain = regressed[len(regressed) // 2 :][:1]
        smoothing = [form for form in forms if form.strategy == "smoothing"]
        if plain and smoothing:
            lookback = min(self.season, _SHORT_SEASON) + 1
            plain += [Form("recursive", lookback, True, self.season <= _SHORT_SEASON)]
        return plain + smoothing[-1:]

    def _takes_effects(self, form: Form, shape: TrainingShape) -> bool:
        """Where windows can show what the effects know, some forms go without, to be unlike."""
        if shape.effects == "week" and form.regressed:
            return not form.profile and form.lookback < _LONGEST / 3
        if shape.effects == "season" and form.regressed:
            return form.profile and form.lookback < self.season
        return shape.effects is not None

    def _windows(self, shape: TrainingShape) -> list[Form]:
        length, season, horizon = shape.length, self.season, self.horizon
        # The direct strategy needs many windows of look-back plus horizon.
        # It has no constant, so from a window of zeros it could forecast only zero.
        ample = shape.unbroken * length >= max(4 * horizon, 200) and shape.intermittent < 0.5
        forms: list[Form] = []
        if self.strategy == "direct" or (self.strategy == "auto" and ample):
            reach = min(max(_LONGEST, 2 * season), 2 * _LONGEST, 30 * max(season, horizon))
            longest = max(min(reach, (length - horizon) // 7), 2)
            forms += [
                Form("direct", _whole_seasons(s * longest, season), *rest) for s, *rest in _DIRECT
            ]
        if self.strategy != "direct":
            fits = 2 <= season <= max(12, min(length // 3, _LONGEST // 4))
            unit = season if fits else min(max(length // 8, 2), 12)
            ladder = [Form("recursive", int(s * unit) + 1, *rest) for s, *rest in _RECURSIVE]
            if not fits and 1 < season < min(length - 2, _LONGEST):
                ladder.append(Form("recursive", season + 1))
            # Beside direct candidates on long series, or after a calendar, these mainly serve
            # the short series among them.
            forms += (
                ladder[:1] if forms and (length >= 1000 or shape.effects == "calendar") else ladder
            )
        return forms

    def require_some(
        self, fitted: Sequence[object], forms: Sequence[Form], shape: TrainingShape
    ) -> None:
        """Refuse a look-back or strategy of the user's that nothing could be fitted with."""
        if not fitted and (self.lookbacks or self.strategy == "direct"):
            lookback = min(self.lookbacks or [2])
            targets = self.horizon if forms and forms[0].direct else 1
            raise TandemfitError(
                f"A look-back of {lookback:,} needs varying series with about "
                f"{lookback + targets + max(lookback // 2, 3):,} unbroken rows before the "
                f"validation part, and they have {shape.length:,}. Leave lookback and strategy "
                "at 'auto'."
            )


def long_preference(forms: Sequence[Form]) -> list[float] | None:
    """Prior weights for the forms of long series, or None if the series are not long.

    A short look-back wins while the level wanders, and loses more when it reverts. One stretch of
    validation shows only one of the two, so the long look-backs start ahead.
    """
    longest = max((form.lookback for form in forms if form.direct), default=0)
    if longest < _LONGEST / 3:
        return None
    shares = [min(2.2 * form.lookback / longest, 1) ** 2 * form.direct for form in forms]
    return [
        _TREES if form.strategy == "trees" else float(max(share, 0.02))
        for form, share in zip(forms, shares, strict=True)
    ]


def _whole_seasons(lookback: float, season: int) -> int:
    """The mean of a window is a clean level only if the window covers whole seasons."""
    return (
        max(round(lookback), 2) if lookback < 0.75 * season else round(lookback / season) * season
    )
