"""The risk theory's speed beside the paper's iteration on dense Td × Td matrices, on one thread.

python -m benchmarks.theory_speed
"""

import time

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness import hardware, print_table
from benchmarks.theory_reference import dense_risk, random_covariances
from tandemfit.datasets import make_related_tasks
from tandemfit.theory import expected_curve, optimal_penalties

D, POINTS = 200, 50
DENSE_POINTS = (16, 30, 44)
DENSE_TOLERANCE = 1e-4  # far looser than ours, to the dense iteration's advantage


def cpu_time(function):
    """CPU seconds on one thread, and the result."""
    with threadpool_limits(1):
        start = time.process_time()
        result = function()
        return time.process_time() - start, result


def population(n_tasks):
    coef = make_related_tasks(n_tasks=n_tasks, n_samples=1, n_features=D).coef
    return coef, np.linspace(D / 2, 2.5 * D, n_tasks).round(), np.full(n_tasks, 0.25)


def against_dense(n_tasks=20):
    truth, covariance = population(n_tasks), random_covariances(n_tasks, D)
    values = np.geomspace(0.1 * D, 100 * D, POINTS)
    seconds, curve = cpu_time(
        lambda: expected_curve(*truth, alpha_shared=D, covariance=covariance, values=values)
    )
    rows = []
    for point in DENSE_POINTS:
        penalties = D, np.full(n_tasks, values[point])
        dense, (_, signal, noise, iterations) = cpu_time(
            lambda p=penalties: dense_risk(*truth, *p, covariance, DENSE_TOLERANCE)
        )
        gap = np.abs((signal + noise) / curve.task_test[point] - 1).max()
        rows.append(
            {"alpha_task": values[point], "seconds": dense, "iterations": iterations, "gap": gap}
        )
    print_table(rows, f"Dense iteration, T = {n_tasks}, d = {D}, distinct covariances")
    whole = POINTS * np.mean([row["seconds"] for row in rows])
    print(f"{POINTS} points: ours {seconds:.2f} s, dense {whole:.0f} s: {whole / seconds:.0f}×\n")


def many_tasks(n_tasks=1000):
    truth, common = population(n_tasks), random_covariances(1, D)[0]
    jobs = {
        f"{POINTS}-point curve": lambda: expected_curve(*truth, alpha_shared=D, covariance=common),
        "best penalties": lambda: optimal_penalties(*truth, covariance=common),
    }
    rows = [{"job": name, "seconds": cpu_time(job)[0]} for name, job in jobs.items()]
    print_table(rows, f"T = {n_tasks:,}, d = {D}, common covariance")


if __name__ == "__main__":
    print(hardware("scipy"), end="\n\n")
    many_tasks()
    against_dense()
