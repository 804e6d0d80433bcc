"""SubspaceRegressor beside Adam on the original objective, in CPU seconds on one thread."""

import time
from functools import partial

from threadpoolctl import threadpool_limits

from benchmarks import subspace_designs as designs
from benchmarks.speed import Figure
from tandemfit import SubspaceRegressor


def cpu_seconds(function, *arguments, repeats=1):
    """The mean, as for Adam, whose one long run cannot pick its best moment."""
    start = time.process_time()
    for _ in range(repeats):
        result = function(*arguments)
    return (time.process_time() - start) / repeats, result


def whole_fit(data):
    """Also five refits for the error estimate, both baselines, intervals and outlier flags."""
    fixed = {"rank": len(data.components), "subspace_penalty": 1, "task_penalty": 1}
    return SubspaceRegressor(task=0, **fixed, **designs.AS_PUBLISHED).fit(data.X, data.y)


def against_adam(options):
    """Known rank, C1 = C2 = 1 and h = 0.2. Adam's 2,000 steps take minutes; all cost the same."""
    import torch

    from benchmarks.subspace_adam import adam_step_one

    torch.set_num_threads(1)
    steps = round(2000 * options.scale)
    for design in designs.poster, designs.large:
        data = design(0, distance=0.2)
        problem = *designs.by_task(data), len(data.components)
        with threadpool_limits(1):
            adam_step_one(*problem, steps=2)
            whole_fit(data)
            peer, reached = cpu_seconds(partial(adam_step_one, steps=steps), *problem)
            both, (_, objective) = cpu_seconds(designs.two_steps, data, problem[2], repeats=10)
            whole, _ = cpu_seconds(whole_fit, data, repeats=10)
        peer *= 2000 / steps
        behind = f"{whole:.3f} s, or {both:.3f} s for the two steps, and {peer:.1f} s; "
        behind += f"objectives {objective:.5f} and {reached:.5f}"
        work = f"A whole subspace fit, times as fast as Adam: {design.__name__}"
        yield Figure(work, peer / whole, at_least=200, behind=behind)
