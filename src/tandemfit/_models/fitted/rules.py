"""What a fit keeps in order to fit tasks that come later."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.factors import Factors
from tandemfit._subspace.paper import PaperRule
from tandemfit._subspace.rule import SubspaceRule


class Rule(Protocol):
    """What tasks share, frozen. Coefficients are (1 + d, q), intercept first, in scaled units."""

    @property
    def population(self) -> Floats:
        """The coefficients of a task without rows."""

    def transfer(self, factors: Factors) -> Floats:
        """(T, 1 + d, q) for tasks that had no part in the rule."""


@dataclass(frozen=True)
class Blend:
    """Weights for all candidates that were tried, and the rules of those that count."""

    weights: Mapping[str, float]
    rules: Mapping[str, Rule]
    population: Floats

    def transfer(self, factors: Factors) -> Floats:
        coefs = (self.weights[name] * rule.transfer(factors) for name, rule in self.rules.items())
        return sum(coefs, np.zeros(1))


@dataclass(frozen=True)
class PublishedRule:
    """The paper's estimator can spend a direction on an outlier, so a robust fit names those."""

    steps: PaperRule
    robust: SubspaceRule

    @property
    def population(self) -> Floats:
        return self.steps.population

    def transfer(self, factors: Factors) -> Floats:
        return self.steps.transfer(factors)
