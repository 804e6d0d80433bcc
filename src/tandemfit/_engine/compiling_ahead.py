"""The first fit ever has its kernels compiled on the other cores too.

Numba compiles under the interpreter's lock, so that takes processes. They fill the cache on disk,
from the kernel that a fit needs last, while the fit starts from the first and waits for nobody. A
process that fails or is slow therefore costs nothing.
"""

import atexit
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from tandemfit._engine.compiled import Kernel
from tandemfit._engine.kernels import (
    arrows,
    curves,
    growing,
    leverages,
    lines,
    moments,
    search,
    spectra,
    trees,
    triangles,
)
from tandemfit._engine.parallel import one_blas_thread

USUAL: tuple[Kernel[..., Any], ...] = (
    *(moments.summarize_tasks, arrows.whiten_arrows, search.choose_variances, arrows.arrow_scores),
    *(search.scoring_moves, leverages.sum_in_sample, leverages.leave_rows_out),
    *(triangles.invert_factors, triangles.multiply_lower, triangles.score_sums),
    *(leverages.remove_seen, lines.subtract_lines, curves.interpolate, curves.matern_in_place),
    growing.grow_tree,
)
"""What nearly every fit needs, in that order."""
_OFTEN: tuple[Kernel[..., Any], ...] = (trees.add_leaves, spectra.decompose)
_MOST_PROCESSES = 4


@cache
def compile_ahead() -> list["subprocess.Popen[bytes]"]:
    """Start the processes, if the cache is empty and there are threads to spare."""
    # Embedded or frozen, the executable is some other program.
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    if not is_python or hasattr(sys, "frozen") or not USUAL[0].would_be_stored:
        return []
    with one_blas_thread() as threads:
        n = min(threads - 1, _MOST_PROCESSES)
    import numba

    given = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "NUMBA_CACHE_DIR": numba.config.CACHE_DIR,  # type: ignore[attr-defined]
        "OPENBLAS_NUM_THREADS": "1",
    }
    quiet: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    started = []
    with suppress(OSError):
        for i in range(n):
            command = [sys.executable, "-P", "-m", __name__, str(i), str(n)]
            started.append(subprocess.Popen(command, env=os.environ | given, **quiet))
            atexit.register(_stop, started[-1])
    return started


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()


if __name__ == "__main__":
    first, step = map(int, sys.argv[1:])
    for kernel in (*USUAL[::-1], *_OFTEN)[first::step]:
        if kernel.would_be_stored:
            kernel.load()
