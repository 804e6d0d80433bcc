"""Passes that read each row once, beside a vector of its task's."""

from tandemfit._engine.compiled import Codes, Matrix, Out, Stack, Strided, Vector, kernel


@kernel
def subtract_lines(x: Strided, task: Codes, coef: Stack, values: Out[Matrix]) -> None:
    """Take from ``values`` (n, q) what coefficients (T, q, 1 + d) predict."""
    for i in range(len(task)):
        for target in range(values.shape[1]):
            fitted = coef[task[i], target, 0]
            for j in range(x.shape[1]):
                fitted += x[i, j] * coef[task[i], target, 1 + j]
            values[i, target] -= fitted


@kernel
def squared_distances(
    x: Strided, task: Codes, gain: Vector, mean: Matrix, result: Out[Vector]
) -> None:
    """‖gain · x − its task's ``mean``‖² for each row."""
    for i in range(len(task)):
        total = 0.0
        for j in range(x.shape[1]):
            gap = gain[j] * x[i, j] - mean[task[i], j]
            total += gap * gap
        result[i] = total


@kernel
def add_rows(codes: Codes, values: Strided, weight: Vector, sums: Out[Matrix]) -> bool:
    """Add each row, times its weight if there are any, to its code's; false at a code past them."""
    for i in range(len(codes)):
        code, own = codes[i], weight[i] if len(weight) else 1.0
        if not 0 <= code < len(sums):
            return False
        for j in range(values.shape[1]):
            sums[code, j] += own * values[i, j]
    return True


@kernel
def add_squared_gaps(
    codes: Codes, values: Strided, weight: Vector, mean: Strided, sums: Out[Matrix]
) -> None:
    """Add each row's weighted squared gaps from its code's ``mean`` to that code's sums."""
    for i in range(len(codes)):
        for j in range(values.shape[1]):
            gap = values[i, j] - mean[codes[i], j]
            sums[codes[i], j] += weight[i] * gap * gap
