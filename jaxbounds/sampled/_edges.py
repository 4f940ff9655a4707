"""The bound on an edge among finitely many hypotheses, as a plain expectation.

An edge of scale d that carries the mass F(S) adds at most, in units of 1 / sqrt(n)::

    E d (kl(F, rho) / t + t F / 2),     kl(x, y) = x log(x / y) - x + y

to the gap, for any reference mass rho and slope t that ignore the data. The best are rho = E F and
t = sqrt(2 D), with D the edge's divergence, and they give the finite problems' d E F sqrt(2 D).
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core import refuse_above, replace, round_up, working_dtype
from ..bounds import B_co, Params, check_logits
from ..finite import MAX_DENSE
from ..gaussian import DONSKER_VARADHAN, EdgeBound
from ..measures import kl_terms, normalize, summation_margin
from ._form import SampledForm, need
from ._tangents import tangent

# The mass that a reference spreads evenly, so that every divergence is finite.
_SPREAD = 1e-7
# A bound on the chance that any hypothesis' gap is past the ceiling.
_RARE = 1e-4


class Edges(NamedTuple):
    """Arrays that broadcast against each other."""

    scales: Array
    references: Array
    slopes: Array

    def terms(
        self, masses: Float[Array, "B ..."], edge: EdgeBound = DONSKER_VARADHAN
    ) -> Float[Array, " B"]:
        entropy = entropies(masses, self.references)
        terms = self.scales * tangent(edge, entropy, masses, masses, self.slopes)
        return terms.reshape(len(masses), -1).sum(1)


class EdgeForm(SampledForm[B_co]):
    """A form for posteriors over finitely many hypotheses."""

    def refuse(self) -> None:
        if self.problem._layout.gaussian:
            name = type(self.bound).__name__
            raise ValueError(f"{name} needs finitely many hypotheses: use Chain() on Gaussians")

    def refuse_kernels(self, count: int) -> None:
        hint = "use fewer levels, or HypothesisInformation(), which needs no kernel"
        refuse_above(count * self.problem._layout.size**2, MAX_DENSE, "the kernels' entries", hint)

    def pilot_statistics(self) -> tuple[Array, Array]:
        """The pilot's marginal, with a little mass spread evenly, and each mass's entropy."""
        rows, size = self.pilot.shape
        marginal = normalize(self.pilot.sum(0) + 1 / size / rows**0.5)
        return marginal, kl_terms(self.pilot, marginal).mean(0)

    def given(self, logits: Any, normal: Any) -> Self:
        size = self.problem._layout.size
        dtype = working_dtype(self.problem.n)
        law = jax.nn.softmax(check_logits(logits, size).astype(dtype))
        return replace(self, fixed=normalize(jnp.maximum(law, _SPREAD / size)))

    def free_prior(self, marginal: Array) -> Params:
        """The prior's parameters, if it has any."""
        return {"prior_logits": jnp.log(marginal)} if self.fixed is None else {}

    def prior(self, params: Params) -> Array:
        return law_of(params["prior_logits"]) if self.fixed is None else self.fixed

    def metric(self) -> Array:
        if self.problem.metric is not None:
            return self.problem.metric
        scales = need(self.problem, "scales")
        return (scales[:, None] + scales) * (1 - jnp.eye(len(scales), dtype=scales.dtype))

    def cut(self, reach: Array, levels: Iterable[Edges]) -> tuple[Array, Array]:
        """The ceiling and the remainder of a chain whose end is within `reach` of each hypothesis.

        On a draw whose term is large, the largest of the hypotheses' gaps can take its place,
        with what the edges' references would have added there.
        """
        deviations = math.sqrt(2 * math.log(2 * len(reach) / _RARE))
        total = deviations * reach.max()
        for scales, references, slopes in levels:
            total += jnp.sum(scales * references * jnp.minimum(1 / slopes, deviations + slopes / 2))
        ceiling = round_up(total / jnp.sqrt(self.problem.n), 1024)
        return ceiling, ceiling * _RARE / deviations**2


def law_of(logits: Array) -> Array:
    return (1 - _SPREAD) * jax.nn.softmax(logits) + _SPREAD / len(logits)


def entropies(masses: Float[Array, "B ..."], references: Array) -> Array:
    """Each kl(mass, reference), with the margin for rounding it and summing it."""
    entropy = kl_terms(masses, references)
    return entropy + summation_margin(masses[0].ravel()) * (entropy + masses)
