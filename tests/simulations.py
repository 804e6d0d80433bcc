"""Related regression tasks with a known truth. The task's number is column 0 of X."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Truth:
    coef: np.ndarray
    intercept: np.ndarray
    noise: np.ndarray
    rng: np.random.Generator

    def mean(self, X):
        task = X[:, 0].astype(int)
        return self.intercept[task] + np.einsum("nd,nd->n", X[:, 1:], self.coef[task])

    def draw(self, sizes):
        task = np.repeat(np.arange(len(self.coef)), sizes)
        X = np.column_stack([task, self.rng.normal(size=(len(task), self.coef.shape[1]))])
        return X, self.mean(X) + self.noise[task] * self.rng.normal(size=len(task))

    def excess(self, model, tasks=slice(None)):
        """Test error above the noise, averaged over the tasks."""
        slopes = np.square(model.coef_ - self.coef).sum(axis=1)
        return (slopes + np.square(model.intercept_ - self.intercept))[tasks].mean()


def truth(n_tasks=12, d=4, *, shared=1.0, spread=0.4, noise=1.0, seed=0):
    rng = np.random.default_rng(seed)
    coef = shared * rng.normal(size=d) + spread * rng.normal(size=(n_tasks, d))
    intercept = 3 + np.max(spread) * rng.normal(size=n_tasks)
    return Truth(coef, intercept, np.broadcast_to(noise, n_tasks), rng)
