"""A Gaussian process on the unit circle, and the bounds on it."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from .._core import Flag, Values, eps, read64, replace, require, round_up, storable, to_numpy
from ..bounds import (
    B_co,
    BuiltIn,
    Chain,
    Chained,
    Decorrelation,
    Form,
    MutualInformation,
    Params,
    PartitionChain,
    Problem,
    Scope,
    form_of,
)
from ..measures import donsker_varadhan, kl_terms, mass_and_entropy, safe_sqrt

ARCS = 64
# Each level of the tail cuts its arc into this many. The bound is flat from about 9 to 50.
_CUTS = 15
# JAX keeps a constant's first conversion, so an int64 one would break once x64 is switched.
_TURNS = np.arange(ARCS, dtype=np.int32)
_CHORDS = 2 * np.sin(np.pi * _TURNS / ARCS)
# A series is summed until its arcs are this short, and the rest is enclosed.
_FINEST = 2.0**-40


@storable("CircleProblem")
class CircleProblem(Problem):
    """X_t = <t, G> for unit vectors t, with G standard normal in the plane, and gen(w, G) = X_w.

    W is the maximizer with probability `epsilon`, and otherwise is uniform.
    """

    epsilon: Values

    def __init__(self, epsilon: ArrayLike) -> None:
        self.epsilon = read64(epsilon, "epsilon", 0)
        self._valid()

    def true_gap(self, *, absolute: bool = False) -> Any:
        """The exact E X_W, or with `absolute` the exact E abs(X_W)."""
        blind = math.sqrt(2 / math.pi) if absolute else 0
        return self.epsilon * math.sqrt(math.pi / 2) + (1 - self.epsilon) * blind

    def _valid(self) -> Flag:
        return require((self.epsilon >= 0) & (self.epsilon <= 1), "epsilon must lie in [0, 1]")

    def _for_certificate(self) -> Self:
        return replace(self, epsilon=np.asarray(to_numpy(self.epsilon), np.float64))


@storable("DyadicArcs")
class DyadicArcs(BuiltIn):
    """Dyadic chaining on the circle, with the constants of Asadi, Abbe and Verdu::

        E X_W  <=  3 sqrt(2) sum_(k >= -1) 2^-k sqrt(J(2^(k + 2)))

    J(m) is the information about the maximizer in an arc of 1 / m of the circle that holds W.
    The bound is proved in the manual. That the constants are theirs is recalled, not checked.
    """


@storable("RandomArcs")
class RandomArcs(BuiltIn):
    """Stochastic chaining on the circle, with the constants of Zhou, Tian and Liu::

        E X_W  <=  sqrt(2) pi sum_(k >= 0) 3.75^-k sqrt(J(3.75^(k + 1)))

    J is as in :class:`DyadicArcs`. The bound is proved in the manual. That the constants are theirs
    is recalled, not checked.
    """


@storable("CircleFlow")
class CircleFlow(BuiltIn):
    """The least bound on the circle that the increments' scales allow::

        E X_W  <=  epsilon pi / sqrt(3)

    The mass at the maximizer flows along the circle until it is uniform, and each point adds the
    standard deviation of the flow through it.
    """


class _CircleForm(Form[B_co, CircleProblem]):
    assumptions: ClassVar = "each increment's MGF scale is its chord; the process is continuous"

    def scope(self) -> Scope:
        return super().scope()._replace(assumptions=self.assumptions)


def _tail_term() -> float:
    """The bound for spreading a unit mass from the maximizer evenly over its arc.

    Level i = 0, 1, ... spreads it from one cut of an arc of width w = 2 pi / (ARCS _CUTS^i) over
    that arc. It moves under w / 4 on average, and its edges have divergence log(2 pi _CUTS / w).
    The root is concave, so the mean i may stand for all.
    """
    series = _CUTS / (_CUTS - 1)
    return series * math.pi / (2 * ARCS) * math.sqrt(2 * math.log(ARCS * _CUTS**series))


@form_of(Chain, CircleProblem)
class _Chain(Chained, _CircleForm[Chain]):
    """A chain on the real circle that rotates with the maximizer.

    Seen from the maximizer, each level has a density that is constant on each of some equal arcs,
    and each coupling moves mass by whole arcs. The maximizer is uniform, so the divergence of an
    edge is that of a finite table, exactly. The step from the maximizer itself to its arc is an
    infinite chain, the tail.
    """

    def init(self) -> Params:
        dtype, moves = self.problem.epsilon.dtype, self.bound.levels - 1
        logits = -_CHORDS / np.geomspace(0.2, 1, moves)[:, None, None]
        return {
            "log_background": jnp.full((), 2, dtype),
            "log_moves": jnp.broadcast_to(jnp.asarray(logits, dtype), (moves, ARCS, ARCS)),
        }

    def shares(self, params: Params) -> Array:
        epsilon = self.problem.epsilon
        one, even = jnp.ones_like(epsilon), jnp.full(ARCS, 1 / ARCS, epsilon.dtype)
        chords = jnp.asarray(_CHORDS, epsilon.dtype)

        def term(lengths: Array | float, masses: Array) -> Array:
            edges = mass_and_entropy(even, ARCS * masses)
            return donsker_varadhan(lengths * one, *edges, one).sum()

        def move(law: Array, logits: Array) -> tuple[Array, Array]:
            # masses[x, j] leaves arc x for arc x + j.
            masses = law[:, None] * jax.nn.softmax(logits)
            return masses[_TURNS[:, None] - _TURNS, _TURNS].sum(1), term(chords, masses)

        # Masses are in units of epsilon. Part of the uniform mass moves too, which lowers the
        # divergences. What stays in place adds nothing.
        wanted = jnp.exp(jnp.clip(params["log_background"], -20, 20))
        background = wanted * (1 - epsilon) / (1 - epsilon + epsilon * wanted)
        law, costs = jax.lax.scan(move, (background * even).at[0].add(1), params["log_moves"])
        # The last level draws a uniform point, at a mean distance of 4 / pi.
        closing = term(4 / math.pi, law[:, None])
        return round_up(epsilon * jnp.concatenate([_tail_term() * one[None], costs, closing[None]]))


def _arc_information(epsilon: Array, arcs: Array) -> Array:
    """J(arcs), with its rounding margin."""
    one = jnp.ones_like(arcs)
    # Without the barrier XLA folds (1 + d) - 1 into d, while the log still sees the rounded sum.
    densities = jax.lax.optimization_barrier((1 + epsilon * (arcs - 1), one - epsilon))
    inside, outside = (kl_terms(density, one) for density in densities)
    information = (inside + (arcs - 1) * outside) / arcs
    return information + 256 * eps(epsilon) * (information + epsilon)


def _series(epsilon: Array, ratio: float, links: np.ndarray, first: float) -> Array:
    """The terms link_k sqrt(2 J(ratio^k)) for k = 1, 2, ..., finest first.

    The first entry encloses all that follow `links`, from link_k <= `first` ratio^(1 - k),
    J(m) <= epsilon log m, and the concavity of the root.
    """
    count, series = len(links), ratio / (ratio - 1)
    arcs = jnp.asarray(ratio ** np.arange(1.0, count + 1), epsilon.dtype)
    terms = jnp.asarray(links, epsilon.dtype) * safe_sqrt(2 * _arc_information(epsilon, arcs))
    root = safe_sqrt(2 * (count + series) * math.log(ratio) * epsilon)
    return round_up(jnp.append(terms, first * ratio**-count * series * root)[::-1])


def _depth(ratio: float) -> int:
    return math.ceil(-math.log(_FINEST, ratio))


@form_of(DyadicArcs, CircleProblem)
@form_of(RandomArcs, CircleProblem)
class _Arcs(Chained, _CircleForm[BuiltIn]):
    def shares(self, params: Params) -> Array:
        ratio, first_link = (2.0, 6.0) if isinstance(self.bound, DyadicArcs) else (3.75, math.pi)
        links = first_link / ratio ** np.arange(_depth(ratio))
        return _series(self.problem.epsilon, ratio, links, first_link)


@form_of(PartitionChain, CircleProblem)
class _Partition(Chained, _CircleForm[PartitionChain]):
    def shares(self, params: Params) -> Array:
        # The centre of one of 2^k arcs is at an angle of pi / 2^k from its parent's.
        angles = math.pi / 2.0 ** np.arange(1, 1 + min(self.bound.levels, _depth(2)))
        return _series(self.problem.epsilon, 2.0, 2 * np.sin(angles / 2), math.pi / 2)


@form_of(CircleFlow, CircleProblem)
class _Flow(_CircleForm[CircleFlow]):
    def __call__(self, params: Params) -> Array:
        return round_up(self.problem.epsilon * (math.pi / math.sqrt(3)))


@form_of(MutualInformation, CircleProblem)
class _Mutual(_CircleForm[B_co]):
    """W has an atom at the maximizer, so any positive epsilon gives infinite information."""

    assumptions: ClassVar = "each X_t has MGF scale 1"

    def __call__(self, params: Params) -> Array:
        return jnp.where(self.problem.epsilon > 0, jnp.inf, 0 * self.problem.epsilon)


@form_of(Decorrelation, CircleProblem)
class _Decorrelation(_Mutual[Decorrelation]):
    def __call__(self, params: Params) -> Array:
        # No prior has an atom at every maximizer. Without the atom, the uniform prior gives r = 1.
        one = jnp.ones_like(self.problem.epsilon)
        information = one * (0 if self.bound.relaxed else math.sqrt(math.log(2)))
        return super().__call__(params) + round_up(self.bound._combine(one, one, information))
