"""The README's and the manual's examples run, page by page, beside a copy of examples/.

A page's `python` blocks share one namespace. In its `console` blocks, the lines that start with
`$ tandemfit` run, as do those that cut up a file with gzip or awk. Blocks marked `sh` or `text`
do not.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.harness import find_data_dir

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)")
NEEDS = {
    "torch": r"tandemfit\.neural|import torch|--model (dlinear|transformer|patchtst|\w+former)",
    "hierarchicalforecast": "from hierarchicalforecast",
    "distributed": r"(import|from) (dask|distributed)|--scheduler",
}


def page_name(page):
    return page.relative_to(ROOT).as_posix()


def skip_unless_runnable(code):
    for module, pattern in NEEDS.items():
        if re.search(pattern, code) and find_spec(module) is None:
            pytest.skip(f"the rest of the page needs {module}")
    if "TANDEMFIT_DATA" in code and find_data_dir() is None:
        pytest.skip("the rest of the page needs the public data sets in $TANDEMFIT_DATA")


def run_line(line, cli):
    """Run a command, with what follows a pipe dropped and a redirection honoured."""
    if not line.startswith("tandemfit"):
        if not all(map(shutil.which, ["sh", "gzip", "awk"])):
            pytest.skip("the rest of the page needs sh, gzip and awk")
        subprocess.run(["sh", "-c", line], check=True)
        return
    words = shlex.split(os.path.expandvars(line), comments=True)
    end = next((index for index, word in enumerate(words) if word in ("|", ">")), len(words))
    result = cli(*words[1:end])
    if words[end : end + 1] == [">"]:
        Path(words[end + 1]).write_bytes(result.stdout_bytes)


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=page_name
)
def test_examples_run(page, cli, examples_dir, tmp_path, monkeypatch):
    shutil.copytree(examples_dir, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TANDEMFIT_DATA", str(find_data_dir() or ""))
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language == "python":
            skip_unless_runnable(code)
            padding = "\n" * text.count("\n", 0, block.start(2))  # so tracebacks name the line
            exec(compile(padding + code, str(page), "exec"), namespace)
        else:
            for line in re.findall(
                r"^\$ ((?:tandemfit|gzip|awk) .*)", code.replace("\\\n", " "), re.MULTILINE
            ):
                skip_unless_runnable(line)
                run_line(line, cli)
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    assert [link for link in LINK.findall(prose) if not (page.parent / link).exists()] == []
