"""`Wasserstein` on finite problems."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import Values, eps, namespace
from ..bounds import Bound, Params, Wasserstein, form_of, steps_within
from ..transport import optimal_coupling
from ._dense import DenseForm
from ._form import loss_differences
from ._problem import FiniteProblem


class OptimalPlans(DenseForm):
    """One coupling, of nearly least `cost`, from the posterior to the marginal."""

    solved: ClassVar = True

    def cost(self) -> Array:
        raise NotImplementedError

    def levels(self) -> int:
        return 1

    def init(self) -> Params:
        return {}

    def starts(self) -> list[Params]:
        return []

    def couplings(self, params: Params) -> Array:
        if "couplings" in params:
            return super().couplings(params)
        marginal, cost = self.marginal(), self.cost()
        iterations = steps_within(12 * self.problem.posterior.size * len(cost), 400, 3e8, 30)
        plan = jax.vmap(lambda row: optimal_coupling(row, marginal, cost, iterations=iterations))
        return plan(self.laws()[1])[None]


@form_of(Wasserstein, FiniteProblem)
class _Finite(OptimalPlans):
    distances: Values

    def __init__(self, bound: Bound, problem: FiniteProblem) -> None:
        self.bound, self.problem = bound, problem
        self.refuse_dense(1)
        self.distances = namespace(problem).abs(loss_differences(problem)).max(0)

    def cost(self) -> Array:
        return self.distances

    def level_costs(self, plans: Array, params: Params) -> Array:
        return jnp.sum(self.mean(plans) * self.distances, (1, 2))

    def leak(self) -> Array:
        return 16 * eps(self.distances) * self.distances.max()
