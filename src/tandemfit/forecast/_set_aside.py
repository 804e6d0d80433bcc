"""What a fit set aside, and what it was given and did not use."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tandemfit._columns.labels import Labels
from tandemfit._engine.arrays import Bools, Ints
from tandemfit._io.model_file import ModelFile, Section
from tandemfit._sources.shards import Shards
from tandemfit._text import Table, counted, listing
from tandemfit.forecast._data import Data
from tandemfit.forecast._effects.adjustment import Prepared
from tandemfit.forecast._series.calendar import Calendar

REASONS = ("before launch", "excluded", "unfinished", "spike", "stock-out", "dead", "new level")


@dataclass(frozen=True)
class SetAside:
    stretches: Ints
    """(n, 4) the series, the first and the last tick, and the place among the ``REASONS``."""
    unused: Mapping[str, str]
    """Why each column or event had no bearing on the forecast."""

    @classmethod
    def of(cls, data: Data, prepared: Shards[Prepared], unused: Mapping[str, str]) -> "SetAside":
        tasks = data.census.labels.codes([own.label for own in data.left_out])
        rows = [
            (task, own.first, own.last, REASONS.index(own.reason))
            for task, own in zip(tasks, data.left_out, strict=True)
            if task >= 0
        ]
        step = data.calendar.step
        found = prepared.collect(lambda own: _stretches(own, step))
        table = np.concatenate([np.array(rows, np.int64).reshape(-1, 4), *found])
        return cls(table[np.lexsort(table.T[::-1])], unused)

    def table(self, labels: Labels, calendar: Calendar) -> Table:
        task, first, last, reason = self.stretches.T
        blank = [None] * len(self.unused)
        columns = {
            "what": [*labels.values[task].tolist(), *self.unused],
            "reason": [*(REASONS[own] for own in reason), *self.unused.values()],
            "start": [*map(calendar.show, calendar.stamps(first).tolist()), *blank],
            "end": [*map(calendar.show, calendar.stamps(last).tolist()), *blank],
            "steps": [*((last - first) // calendar.step + 1).tolist(), *blank],
        }
        return Table(columns, title="Set aside or unused")

    def note(self, step: int) -> str:
        """A line on each of the two, if there is anything to say."""
        task, first, last, reason = self.stretches.T
        told, lines = [], []
        for number in np.unique(reason):
            own = reason == number
            series = counted(len(np.unique(task[own])), "series", "series")
            steps = counted(int(((last - first)[own] // step + 1).sum()), "step")
            told.append(f"{REASONS[number]}, {steps} of {series}")
        if told:
            lines.append(f"Set aside: {'; '.join(told)}.")
        if self.unused:
            lines.append(f"Unused: {listing(self.unused)}.")
        return "\n".join([*lines, "set_aside() (--set-aside) lists them all."]) if lines else ""

    def state(self) -> Section:
        return {"unused": dict(self.unused)}, {"stretches": self.stretches}

    @classmethod
    def from_file(cls, file: ModelFile, n_series: int) -> "SetAside":
        stretches = file.array("stretches", (None, 4), kinds="i")
        if ((stretches[:, [0, 3]] < 0) | (stretches[:, [0, 3]] >= [n_series, len(REASONS)])).any():
            raise file.damaged("it sets aside what it does not hold")
        return cls(stretches, {str(k): str(v) for k, v in file.value("unused", dict).items()})


def _stretches(prepared: Prepared, step: int) -> Ints:
    panel = prepared.panel
    column, rows = np.arange(panel.values.shape[1]), np.arange(len(panel))
    inside, last = column < panel.length[:, None], panel.length - 1
    idle = ~(np.abs(prepared.genuine) > 0)
    dead = np.logical_and.accumulate(idle[:, ::-1], axis=1)[:, ::-1] & inside
    dead &= np.isinf(prepared.idle[rows, last])[:, None]
    assert panel.restarts is not None
    # The first values at a new level pass for spikes.
    steps = np.pad(prepared.steps, ((0, 0), (2, 2)), mode="edge")
    spikes = (prepared.spikes != 0) & ~dead & (steps[:, 4:] == steps[:, :-4])
    masks = {
        "spike": spikes,
        "stock-out": prepared.absent & ~dead,
        "dead": dead,
        "new level": panel.restarts,
    }

    def runs(reason: str, mask: Bools) -> Ints:
        edges = np.diff((mask & inside).astype(np.int8), prepend=0, append=0)
        (series, first), (_, end) = np.nonzero(edges > 0), np.nonzero(edges < 0)
        ticks = panel.first[series, None] + step * np.c_[first, end - 1]
        return np.c_[panel.task[series], ticks, np.full(len(series), REASONS.index(reason))]

    return np.concatenate([runs(reason, mask) for reason, mask in masks.items()])
