import base64
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from tandemfit.report import _figures, write_report


class ParsedPage(HTMLParser):
    """A report as a browser without scripts would take it."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.images, self.grids, self._words = [], {}, [], []
        self._inside = None
        self.feed(source)
        self.text = " ".join(" ".join(self._words).split())
        self.sections = [attrs["id"] for tag, attrs in self.tags if tag == "section"]

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags.append((tag, attrs))
        self._inside = attrs.get("type", tag) if tag in ("script", "style") else None
        if tag == "img":
            svg = ElementTree.fromstring(base64.b64decode(attrs["src"].partition(",")[2]))
            texts = svg.iter("{http://www.w3.org/2000/svg}text")
            self.images[attrs["alt"].removeprefix("Chart: ")] = [text.text for text in texts]

    def handle_endtag(self, tag):
        self._inside = None

    def handle_data(self, data):
        if self._inside == "application/json":
            self.grids.append(json.loads(data))
        elif self._inside is None:
            self._words.append(data)


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Write a report and parse it. Plots always run, but only `images=True` lays them out."""

    def write(model, *, images=False, **arguments):
        def stand_in(_):
            return b"<svg/>"

        with monkeypatch.context() as patch:
            if not images:
                patch.setattr(_figures, "_as_svg", stand_in)
            write_report(model, tmp_path / "report.html", **arguments)
        return ParsedPage((tmp_path / "report.html").read_text(encoding="utf-8"))

    return write


@pytest.fixture(scope="session")
def make_rows():
    def make(labels, n_rows=12, spread=0.4):
        rng = np.random.default_rng(0)
        task = np.repeat(np.arange(len(labels)), n_rows)
        x = rng.normal(size=(len(task), 3))
        slopes = 1 + spread * rng.normal(size=(len(labels), 3))
        y = (x * slopes[task]).sum(axis=1) + rng.normal(size=len(task))
        return pd.DataFrame(x, columns=list("abc")).assign(store=np.array(labels)[task], sales=y)

    return make


@pytest.fixture(scope="session")
def make_series():
    def make(labels, length=60):
        rng = np.random.default_rng(0)
        days = pd.date_range("2024-01-01", periods=length)
        level = 10 * np.arange(1, len(labels) + 1)[:, None]
        weekly = 1 + 0.3 * np.sin(np.arange(length) * 2 * np.pi / 7)
        values = level * (weekly + 0.05 * rng.normal(size=(len(labels), length)))
        ids, times = np.repeat(labels, length), np.tile(days, len(labels))
        return pd.DataFrame({"unique_id": ids, "ds": times, "y": values.ravel()})

    return make
