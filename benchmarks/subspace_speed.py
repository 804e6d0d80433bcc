"""SubspaceRegressor beside Adam on the original objective, and its cost as tasks are added.

python -m benchmarks.subspace_speed [adam] [growth]

Times are CPU seconds on one thread. Adam takes a few minutes and needs torch.
"""

import sys
import time

from threadpoolctl import threadpool_limits

from benchmarks import subspace_designs as designs
from benchmarks.harness import hardware, print_table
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


def adam():
    import torch

    from benchmarks.subspace_adam import adam_step_one

    torch.set_num_threads(1)
    rows = []
    for design in designs.poster, designs.large:
        data = design(0, distance=0.2)
        problem = *designs.by_task(data), len(data.components)
        adam_step_one(*problem, steps=2)
        whole_fit(data)
        peer, reached = cpu_seconds(adam_step_one, *problem)
        steps, (_, objective) = cpu_seconds(designs.two_steps, data, problem[2], repeats=10)
        whole, _ = cpu_seconds(whole_fit, data, repeats=5)
        rows.append(
            {
                "design": design.__name__,
                "Adam, s": peer,
                "its objective": f"{reached:.5f}",
                "our objective": f"{objective:.5f}",
                "two steps, s": steps,
                "times faster": peer / steps,
                "whole fit, s": whole,
                "whole, times faster": peer / whole,
            }
        )
    print_table(rows, "Known rank, C1 = C2 = 1, h = 0.2")


def growth():
    rows, model = [], SubspaceRegressor(task=0)
    model.fit((small := designs.poster(0)).X, small.y)
    for n_tasks in 50, 500, 5000:
        data = designs.large(0, outliers=True, n_tasks=n_tasks)
        seconds, _ = cpu_seconds(model.fit, data.X, data.y)
        found = {"rank": model.rank_, "outliers": len(model.outlier_tasks_)}
        rows.append({"tasks": n_tasks, "s": seconds, "ms a task": 1e3 * seconds / n_tasks, **found})
    print_table(rows, "The whole default fit; 100 rows a task, 50 features, a tenth outliers")


if __name__ == "__main__":
    print(hardware("scipy"), end="\n\n")
    parts = {part.__name__: part for part in (adam, growth)}
    with threadpool_limits(1):
        for name in sys.argv[1:] or parts:
            parts[name]()
