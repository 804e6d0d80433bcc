"""The peer for step 1: Adam on the original objective, with a basis for every task."""

import numpy as np
import torch


def objective(X, y, bases, thetas, central, strength):
    """Σ (n_t/N) [‖y − X A_t θ_t‖²/(2 n_t) + (λ/√n_t) ‖P(A_t) − P(Ā)‖₂], a task at a time."""
    total, rows = 0, sum(map(len, y))
    centre = _projector(central)
    for features, target, basis, theta in zip(X, y, bases, thetas, strict=True):
        errors = target - features @ (basis @ theta)
        distance = torch.linalg.svdvals(_projector(basis) - centre)[0]
        total = total + (errors @ errors / 2 + strength * len(target) ** 0.5 * distance) / rows
    return total


def _projector(basis):
    return basis @ torch.linalg.solve(basis.T @ basis, basis.T)


def adam_step_one(X, y, rank, *, steps=2000, rate=0.01):
    """The lowest objective that Adam visits, for X (T, n, p), y (T, n) and C1 = 1."""
    n_tasks, _, p = X.shape
    strength = np.sqrt(rank * (p + np.log(n_tasks)))
    generator = torch.Generator().manual_seed(0)
    central = torch.eye(p, rank, dtype=torch.float64)
    # Equal bases would start on the norm's kink, where its gradient is arbitrary.
    jitter = 1e-3 * torch.randn(n_tasks, p, rank, generator=generator, dtype=torch.float64)
    free = [central + jitter, torch.zeros(n_tasks, rank, dtype=torch.float64), central]
    optimizer = torch.optim.Adam([tensor.requires_grad_() for tensor in free], lr=rate)
    features, targets, lowest = torch.tensor(X), torch.tensor(y), np.inf
    for _ in range(steps):
        optimizer.zero_grad()
        value = objective(features, targets, *free, strength)
        value.backward()
        optimizer.step()
        lowest = min(lowest, value.item())
    return lowest
