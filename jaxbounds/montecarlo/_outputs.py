"""The three kinds of law that a learner may return, and the terms of a pair of them."""

import itertools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array

from .._core import matmul
from ..measures import kl_terms, normalize
from ._running import (
    NO_COVARIANCE,
    NO_ROOT,
    NOT_FINITE,
    correlations_of,
    law_faults,
    zero_if_finite,
)

# Draws from a Gaussian for each swap.
GAUSSIAN_DRAWS = 16
# The epsilons at which the hockey stick's term is taken. Neighbours differ by a fifth, so the best
# of them is within about half a percent of the best of all.
EPSILONS = np.r_[0, 2 ** (np.arange(-28, 10) / 4)]

Terms = dict[str, Array]


def density_terms(log_ratio: Array, divergence: Array, loss: Array | None) -> Terms:
    """The terms of draws from P, at which log(dP / dQ), or a path's L, is `log_ratio` [draws]."""
    epsilons = EPSILONS.astype(log_ratio.dtype)[:, None]
    variation = -jnp.expm1(-jnp.maximum(log_ratio, 0))
    terms = {
        "variation": variation,
        "stick": -jnp.expm1(-jnp.maximum(log_ratio - epsilons, 0)),
        "divergence": divergence,
    }
    return terms if loss is None else terms | {"weighted": variation * jnp.maximum(loss, 0)}


class Probabilities(eqx.Module):
    """A law on finitely many hypotheses. A loss gives a number for each of them."""

    law: Array

    @staticmethod
    def read(output: Any) -> tuple["Probabilities", Terms]:
        law = jnp.asarray(output, float)
        if law.ndim != 1:
            raise ValueError(f"the learner's probabilities must be a vector, not {law.shape}")
        return Probabilities(normalize(law)), law_faults(law)

    def risk(self, loss: Callable, key: Array) -> tuple[Array, Array]:
        """The mean loss under this law, and all the losses that were read."""
        losses = loss(len(self.law))
        return matmul(self.law, losses), losses

    def draw(self, key: Array) -> None:
        """The weights whose loss `risk` gives for this key, if there are any."""

    def pair(self, twin: Any, loss: Any, key: Array, thorough: bool) -> tuple[Terms, Array | None]:
        """The terms of one swap, the costly ones only if `thorough`, and the losses read."""
        surplus = self.law - twin.law
        terms = {
            "variation": jnp.abs(surplus).sum() / 2,
            "divergence": kl_terms(self.law, twin.law).sum(),
        }
        if loss is None:
            return terms, None
        losses = loss(len(surplus))
        terms["weighted"] = (jnp.maximum(surplus, 0) * jnp.maximum(losses, 0)).sum()
        if thorough:
            factors = np.exp(EPSILONS).astype(surplus.dtype)[:, None]
            terms["stick"] = jnp.maximum(self.law - factors * twin.law, 0).sum(1)
            # Matching the quantiles of the loss is the best coupling. Its term is the integral of
            # (P(loss > t) - Q(loss > t))_+ over t.
            levels, surplus = jax.lax.sort((losses, surplus), num_keys=1, is_stable=False)
            terms["coupled"] = (jnp.diff(levels) * jnp.maximum(-jnp.cumsum(surplus)[:-1], 0)).sum()
        return terms, losses


class Gaussian(eqx.Module):
    """A mean, which may be any pytree, and standard deviations [D] or a Cholesky factor [D, D]."""

    mean: Any
    root: Array

    @staticmethod
    def read(output: Any) -> tuple["Gaussian", Terms]:
        if not (isinstance(output, tuple) and len(output) == 2):
            raise ValueError("the learner's Gaussian must be a pair (mean, covariance)")
        mean, spread = jax.tree.map(lambda x: jnp.asarray(x, float), output)
        flat = ravel_pytree(mean)[0]
        shapes = [jax.tree.map(jnp.shape, x) for x in (mean, spread)]
        checks = {NOT_FINITE: jnp.isnan(zero_if_finite((mean, spread)))}
        if shapes[1] in ((), shapes[0]):
            variances = jnp.broadcast_to(ravel_pytree(spread)[0], flat.shape)
            checks |= {NO_COVARIANCE: (variances < 0).any(), "singular": (variances == 0).any()}
            root = jnp.where(variances > 0, jnp.sqrt(jnp.where(variances > 0, variances, 1)), 0)
            return Gaussian(mean, root), checks
        if shapes[1] != (len(flat), len(flat)):
            raise ValueError(
                f"the learner's covariance must be one variance, variances like the mean "
                f"{shapes[0]}, or a matrix {(len(flat),) * 2}, but has the shape {shapes[1]}"
            )
        _refuse_unordered(mean)
        root, skew = jnp.linalg.cholesky(spread), correlations_of(spread)[1]
        return Gaussian(mean, root), checks | {NO_COVARIANCE: skew, NO_ROOT: jnp.isnan(root).any()}

    def risk(self, loss: Callable, key: Array) -> tuple[Array, Array]:
        losses = self._losses(loss, jax.random.normal(key, (1, len(self.root))))
        return losses.mean(), losses

    def draw(self, key: Array) -> Any:
        return _first(self._losses(lambda x: x, jax.random.normal(key, (1, len(self.root)))))

    def pair(self, twin: Any, loss: Any, key: Array, thorough: bool) -> tuple[Terms, Array | None]:
        normal = jax.random.normal(key, (GAUSSIAN_DRAWS, len(self.root)))
        apart = ravel_pytree(self.mean)[0] - ravel_pytree(twin.mean)[0]
        # In the twin's standard coordinates, a draw from P is normal + shift + stretch @ normal.
        if self.root.ndim == 1:
            unit = jnp.where(twin.root > 0, twin.root, 1)
            shift, stretch = apart / unit, (self.root - twin.root) / unit
            growth, moves = stretch, shift + stretch * normal
        else:
            shift = solve_triangular(twin.root, apart, lower=True)
            stretch = solve_triangular(twin.root, self.root - twin.root, lower=True)
            growth, moves = jnp.diagonal(stretch), shift + matmul(normal, stretch.T)
        log_ratio = (moves * (normal + moves / 2)).sum(1) - jnp.log1p(growth).sum()
        volume = jnp.maximum(growth - jnp.log1p(growth), 0).sum()
        divergence = ((shift**2).sum() + (stretch**2).sum()) / 2 + volume
        if loss is None:
            return _averaged(density_terms(log_ratio, divergence[None], None)), None
        both = jax.tree.map(lambda *x: jnp.stack(x), self, twin)
        losses = jax.vmap(lambda law: law._losses(loss, normal))(both)
        terms = density_terms(log_ratio, divergence[None], losses[0])
        terms["coupled"] = jnp.maximum(losses[0] - losses[1], 0)
        return _averaged(terms), losses

    def _losses(self, loss: Callable, normal: Array) -> Array:
        flat, unravel = ravel_pytree(self.mean)
        spread = self.root * normal if self.root.ndim == 1 else matmul(normal, self.root.T)
        return jax.vmap(lambda point: loss(unravel(point)))(flat + spread)


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)


def _averaged(terms: Terms) -> Terms:
    return {name: draws.mean(-1) for name, draws in terms.items()}


def _refuse_unordered(mean: Any) -> None:
    """JAX sorts a dict's keys, also within the learner, so the order that was meant is lost."""
    paths = [path for path, _ in jax.tree.leaves_with_path(mean)]
    for first, second in itertools.pairwise(paths):
        fork = next((x for x, y in zip(first, second, strict=False) if x != y), None)
        if isinstance(fork, jax.tree_util.DictKey):
            raise ValueError(
                "the learner's mean holds a dict, which does not say in what order its entries "
                "stand in a full covariance: return the mean as one vector, or as a tuple in the "
                "covariance's order"
            )


class Weights(eqx.Module):
    """Fixed weights: a law with one atom."""

    weights: Any

    @staticmethod
    def read(output: Any) -> tuple["Weights", Terms]:
        floats = eqx.filter(output, eqx.is_inexact_array)
        return Weights(output), {NOT_FINITE: jnp.isnan(zero_if_finite(floats))}

    def risk(self, loss: Callable, key: Array) -> tuple[Array, Array]:
        value = loss(self.weights)
        return value, value

    def draw(self, key: Array) -> Any:
        return self.weights

    def pair(self, twin: Any, loss: Any, key: Array, thorough: bool) -> tuple[Terms, Array | None]:
        arrays = (jax.tree.leaves(eqx.filter(x.weights, eqx.is_array)) for x in (self, twin))
        differs = jnp.array([(x != y).any() for x, y in zip(*arrays, strict=True)]).any()
        terms = {"variation": differs.astype(float), "divergence": jnp.where(differs, jnp.inf, 0)}
        if loss is None:
            return terms, None
        terms["stick"] = jnp.full(len(EPSILONS), terms["variation"])
        unseen, seen = loss(self.weights), loss(twin.weights)
        terms["weighted"] = jnp.where(differs, jnp.maximum(unseen, 0), 0)
        terms["coupled"] = jnp.where(differs, jnp.maximum(unseen - seen, 0), 0)
        return terms, jnp.stack([unseen, seen])


OUTPUTS: dict[str, Any] = {"probabilities": Probabilities, "gaussian": Gaussian, "weights": Weights}
