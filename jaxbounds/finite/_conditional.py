"""Bounds that condition on a supersample: n pairs, from each of which a mask picks one sample."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core import (
    Values,
    cast,
    compiled,
    is_floating,
    or_inf,
    refuse_above,
    round_up,
    storable,
    working_dtype,
)
from ..bounds import (
    ABSOLUTE_GAP,
    EXPECTED_GAP,
    INDEPENDENT_SAMPLES,
    B_co,
    BuiltIn,
    Decorrelation,
    Params,
    Settings,
    bind,
    form_of,
)
from ..measures import (
    absolute_divergence,
    logits_of,
    normalize,
    psi_terms,
    safe_divide,
    safe_sqrt,
    unit_of,
)
from ._enumeration import count_types
from ._form import FiniteForm
from ._information import best_prior
from ._problem import FiniteProblem
from ._supersamples import Layer, Supersamples, enumerate_supersamples

MAX_SUPERSAMPLES = 5_000_000
# Types of supersamples times hypotheses.
MAX_ENTRIES = 50_000_000
# Types of supersamples with their masks, times hypotheses.
MAX_MASKED_ENTRIES = 20_000_000


@storable("ConditionalMutualInformation")
class ConditionalMutualInformation(BuiltIn):
    """The bound of Steinke and Zakynthinou (2020).

    A supersample is n pairs of independent samples, and a fair mask picks the learner's sample
    from each pair. With Delta(z, z') the largest ``abs(loss[w, z] - loss[w, z'])`` over w::

        |E gen|  <=  sqrt(2 E[Delta^2] I(W; mask | supersample) / n)

    It has no parameters, and needs a problem from :meth:`FiniteProblem.from_learner`. Supersamples
    are enumerated by type: at most 5 million types, and 5e7 types times hypotheses. On
    ``problem.per_sample()`` a supersample is one pair, so there are only Z (Z + 1) / 2 types.

    >>> print(f"{jb.ConditionalMutualInformation()(jb.examples.finite('mode-erm')):.3f}")
    0.299
    """

    assumptions: ClassVar = INDEPENDENT_SAMPLES

    def information(self, problem: FiniteProblem) -> Float[Array, ""]:
        """I(W; mask | supersample) in nats, from above. It is at most n log 2."""
        form: Any = bind(self, problem)
        return _information(cast(form, working_dtype(form)))


@storable("ConditionalHypothesisInformation")
class ConditionalHypothesisInformation(BuiltIn):
    """Conditional information with each hypothesis' own losses and divergence in each supersample.

    With D = D(P(mask | W, supersample) || uniform)::

        |E gen|  <=  E sqrt(2 D sum_i (loss(W, Z'_i) - loss(W, Z_i))^2) / n

    This sharpens Chu and Raginsky (2023), Corollary 2. It is never above
    :class:`ConditionalMutualInformation`, has the same limits on size, and has no parameters.

    Args:
        absolute: bound E|gen|, with 2 D replaced as in :class:`HypothesisInformation`.

    >>> print(f"{jb.ConditionalHypothesisInformation()(jb.examples.finite('mode-erm')):.3f}")
    0.209
    """

    absolute: bool = eqx.field(default=False, static=True, kw_only=True)

    assumptions: ClassVar = INDEPENDENT_SAMPLES

    @property
    def target(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return ABSOLUTE_GAP if self.absolute else EXPECTED_GAP


@storable("ConditionalDecorrelation")
class ConditionalDecorrelation(BuiltIn):
    """Decorrelation given a supersample: Chu and Raginsky (2023), Theorem 2.

    The prior Q may see the supersample, but not the mask that picks the sample.
    With r = dP(W | S) / dQ(W | supersample), and Delta as in
    :class:`ConditionalMutualInformation`::

        E|gen|  <=  sqrt(8/3) / n  E[sqrt(sum_i Delta(Z_i, Z'_i)^2) (sqrt(log(1 + r)) + 1)]

    `init` is the best prior: the bound is convex in it. Masks are enumerated too, so the types of n
    ordered pairs, times the hypotheses, may number 2e7 at most.

    Args:
        sharp: False gives the paper's constants: 12 for 8/3, and
            sqrt(24 E[Delta^2] (I + 4) / n) if `relaxed`.
        relaxed: their Corollary 2, sqrt(8 E[Delta^2] / (3 n)) (sqrt(I + log 2) + 1), where I is the
            conditional mutual information. It has no parameters, and the wider limits of
            :class:`ConditionalMutualInformation`.

    Parameters: ``prior_logits`` [T, W], a row for each of :meth:`supersamples`.

    >>> problem = jb.examples.finite("mode-erm").per_sample()
    >>> print(f"{jb.ConditionalDecorrelation()(problem):.3f}")
    2.241
    """

    sharp: bool = eqx.field(default=True, static=True, kw_only=True)
    relaxed: bool = eqx.field(default=False, static=True, kw_only=True)

    target: ClassVar = ABSOLUTE_GAP
    assumptions: ClassVar = INDEPENDENT_SAMPLES

    def supersamples(self, problem: FiniteProblem) -> np.ndarray:
        """The symbols of one supersample of each type, [T, n, 2], in the order of the prior."""
        return enumerate_supersamples(*_within_limit(problem)).members()


def _sizes_of(problem: FiniteProblem) -> tuple[int, int, int]:
    """The sample size, and the numbers of hypotheses and of symbols."""
    hypotheses, symbols = problem._need("loss").shape
    return problem._need("sample_size"), hypotheses, symbols


def _hint_for(n: int) -> str:
    return "use per_sample(), a smaller n or fewer symbols" if n > 1 else "use fewer symbols"


def _in_dtype_of(problem: FiniteProblem, tables: Any) -> Any:
    # Tables in float64 would widen the working dtype of a float32 problem.
    dtype = problem.posterior.dtype
    return jax.tree.map(lambda x: x.astype(dtype) if is_floating(x) else x, tables)


class _SupersampleForm(FiniteForm[B_co]):
    tables: Supersamples
    # Each split's differences of losses [M, W].
    differences: Values

    allows_padding: ClassVar = False

    def __init__(self, bound: B_co, problem: FiniteProblem) -> None:
        n, hypotheses, symbols = _sizes_of(problem)
        refuse_above(
            count_types(n, math.comb(symbols + 1, 2)),
            min(MAX_SUPERSAMPLES, MAX_ENTRIES // hypotheses),
            f"the types of supersamples of {n} pairs over {symbols} symbols",
            _hint_for(n),
        )
        self.bound, self.problem = bound, problem
        self.tables = _in_dtype_of(problem, enumerate_supersamples(n, symbols))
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
        """`visit` of each layer that has a split, stacked."""
        return self.tables.walk(self.symbol_law(), self.laws()[1], costs, visit)

    def information(self) -> Array:
        """I(W; mask | supersample)."""
        no_costs = self.differences[:, :0]
        layers = self.walk(no_costs, lambda layer: jnp.sum(layer.weights * layer.entropy.sum(-1)))
        return layers.sum()

    def rounded(self, value: Array) -> Array:
        return round_up(value) * (1 + self.tables.margin(value))


@compiled
def _information(form: _SupersampleForm) -> Array:
    return or_inf(form.problem._valid(), form.rounded(form.information()))


@form_of(ConditionalMutualInformation, FiniteProblem)
class _Mutual(_SupersampleForm[ConditionalMutualInformation]):
    def __call__(self, params: Params) -> Array:
        return self.rounded(self.spread() * safe_sqrt(2 * self.information() / self.tables.n))


@form_of(ConditionalHypothesisInformation, FiniteProblem)
class _PerHypothesis(_SupersampleForm[ConditionalHypothesisInformation]):
    def __call__(self, params: Params) -> Array:
        def share(layer: Layer) -> Array:
            divergence = safe_divide(layer.entropy, layer.mass)
            if self.bound.absolute:
                divergence = absolute_divergence(divergence)
            terms = layer.mass * safe_sqrt(2 * layer.totals * divergence)
            return jnp.sum(layer.weights * terms.sum(-1))

        unit, squares = self.squares()
        return self.rounded(unit * (self.walk(squares, share).sum() / self.tables.n))


def _within_limit(problem: FiniteProblem) -> tuple[int, int]:
    n, hypotheses, symbols = _sizes_of(problem)
    refuse_above(
        count_types(n, symbols**2),
        MAX_MASKED_ENTRIES // max(hypotheses, 4),
        f"the types of masked supersamples of {n} pairs over {symbols} symbols",
        f"pass relaxed=True, or {_hint_for(n)}",
    )
    return n, symbols


class _Masks(eqx.Module):
    """Each type of supersample with each type of sample that a mask can pick from it."""

    supersamples: Values
    samples: Values
    probabilities: Values
    # Where each type of supersample lies among the padded layers from 1; those without a split
    # lie past the end.
    places: Values


@lru_cache(maxsize=2)
def _enumerate_masks(n: int, symbols: int) -> _Masks:
    tables = enumerate_supersamples(n, symbols)
    law, sizes = tables.selections(), tables.splits * tables.ties
    places = [np.full(sizes[0], n * tables.width)]
    places += [k * tables.width + np.arange(size) for k, size in enumerate(sizes[1:])]
    row, column, place = (x.astype(np.int32) for x in (law.row, law.col, np.concatenate(places)))
    return _Masks(row, column, law.data, place)


class _Decorrelation(_SupersampleForm[ConditionalDecorrelation]):
    masks: _Masks

    def __init__(self, bound: ConditionalDecorrelation, problem: FiniteProblem) -> None:
        self.masks = _in_dtype_of(problem, _enumerate_masks(*_within_limit(problem)))
        super().__init__(bound, problem)

    def settings(self) -> Settings:
        return super().settings()._replace(solved=True)

    def _coefficients(self) -> Array:
        """Each type's probability times the norm of its Deltas."""
        unit, squares = self.squares()
        layers = self.walk(
            squares.max(-1, keepdims=True),
            lambda layer: layer.weights * safe_sqrt(layer.totals[:, 0]),
        )
        return unit * jnp.append(layers, 0)[self.masks.places]

    def init(self) -> Params:
        masks = self.masks
        posterior = self.laws()[1][masks.samples]
        best = best_prior(masks.probabilities, posterior, masks.supersamples, len(masks.places))
        return {"prior_logits": logits_of(best[0])}

    def __call__(self, params: Params) -> Array:
        masks, coefficients = self.masks, self._coefficients()
        log_prior = jax.nn.log_softmax(params["prior_logits"])[masks.supersamples]
        terms = masks.probabilities * psi_terms(self.laws()[1][masks.samples], log_prior).sum(-1)
        means = jax.ops.segment_sum(terms, masks.supersamples, len(masks.places))
        # Where the coefficient is 0 any prior will do, even one that misses the posterior.
        means = jnp.where((coefficients == 0) & jnp.isinf(means), 0, means)
        constant = math.sqrt(8 / 3 if self.bound.sharp else 12)
        return self.rounded(constant / self.tables.n * jnp.sum(coefficients * (means + 1)))


class _RelaxedDecorrelation(_SupersampleForm[ConditionalDecorrelation]):
    def __call__(self, params: Params) -> Array:
        # The relaxed `Decorrelation`, with the spread for the scale and the mask for the sample.
        corollary = Decorrelation(sharp=self.bound.sharp, relaxed=True)
        n = jnp.asarray(self.tables.n, self.differences.dtype)
        return self.rounded(corollary._combine(self.spread(), n, self.information()))


@form_of(ConditionalDecorrelation, FiniteProblem)
def _decorrelation(bound: ConditionalDecorrelation, problem: FiniteProblem) -> _SupersampleForm:
    form: Any = _RelaxedDecorrelation if bound.relaxed else _Decorrelation
    return form(bound, problem)
