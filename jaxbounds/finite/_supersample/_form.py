"""What the supersample forms share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._core import Values, is_floating, refuse_above, round_up
from ...bounds import B_co
from ...measures import normalize, safe_sqrt, unit_of
from .._form import FiniteForm
from .._problem import FiniteProblem
from ._types import Layer, Supersamples, count_supersamples, enumerate_supersamples

MAX_SUPERSAMPLES = 5_000_000
# Types of supersamples times hypotheses.
MAX_ENTRIES = 50_000_000


def shape_of(problem: FiniteProblem) -> tuple[int, int, int]:
    """The sample size, and the numbers of hypotheses and of symbols."""
    hypotheses, symbols = problem._need("loss").shape
    return problem._need("sample_size"), hypotheses, symbols


def hint_for(n: int) -> str:
    return "use per_sample(), a smaller n or fewer symbols" if n > 1 else "use fewer symbols"


def in_dtype_of(problem: FiniteProblem, tables: Any) -> Any:
    # Tables in float64 would widen the working dtype of a float32 problem.
    dtype = problem.posterior.dtype
    return jax.tree.map(lambda x: x.astype(dtype) if is_floating(x) else x, tables)


class SupersampleForm(FiniteForm[B_co]):
    tables: Supersamples
    # Each split's differences of losses [M, W].
    differences: Values

    def __init__(self, bound: B_co, problem: FiniteProblem) -> None:
        n, hypotheses, symbols = shape_of(problem)
        refuse_above(
            count_supersamples(n, symbols),
            min(MAX_SUPERSAMPLES, MAX_ENTRIES // hypotheses),
            f"the types of supersamples of {n} pairs over {symbols} symbols",
            hint_for(n),
        )
        self.bound, self.problem = bound, problem
        self.tables = in_dtype_of(problem, enumerate_supersamples(n, symbols))
        (first, second), loss = self.tables.pairs.T, problem._loss_contrasts().over_symbols.T
        self.differences = loss[first] - loss[second]

    def symbol_law(self) -> Array:
        return normalize(self.problem._need("p_z"))

    def squares(self) -> tuple[Array, Array]:
        """A unit, and in it each split's squared difference of losses, [M, W]."""
        # In this unit no square overflows or underflows, whatever the unit of the loss.
        unit = jax.lax.stop_gradient(unit_of(jnp.abs(self.differences)))
        return unit, jnp.square(self.differences / unit)

    def spread(self) -> Array:
        """sqrt(E Delta^2), for Delta(z, z') the largest difference of losses."""
        unit, squares = self.squares()
        masses = self.tables.pair_masses(self.symbol_law())
        return unit * safe_sqrt(jnp.sum(masses * squares.max(-1)))

    def walk(self, costs: Array, visit: Callable[[Layer], Any]) -> Any:
        """`visit` of each layer that has a split, its entropies raised by their margin."""

        def with_margin(layer: Layer) -> Any:
            margin = self.tables.margin(layer.mass[0]) * (layer.entropy + layer.mass)
            return visit(layer._replace(entropy=layer.entropy + margin))

        return self.tables.walk(self.symbol_law(), self.laws()[1], costs, with_margin)

    def information(self) -> Array:
        """I(W; mask | supersample)."""
        no_costs = self.differences[:, :0]
        return self.walk(
            no_costs, lambda layer: jnp.sum(layer.weights * layer.entropy.sum(-1))
        ).sum()

    def rounded(self, value: Array) -> Array:
        return round_up(value) * (1 + self.tables.margin(value))
