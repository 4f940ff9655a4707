"""Diagonal Gaussian laws over any pytree of parameters."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._core import (
    Flag,
    Foreign,
    Values,
    check_finite,
    check_positive,
    eps,
    is_floating,
    namespace,
    or_inf,
    read,
    require,
    round_up,
    storable,
)

_RANDOM, _FIXED = object(), object()


@dataclasses.dataclass(frozen=True)
class Layout:
    """A pytree less its arrays. Being static, it lets plain `jax.jit` take any module."""

    structure: Any
    slots: tuple[Any, ...]

    def build(self, random: Sequence[Any], fixed: Sequence[Any]) -> Any:
        drawn, kept = iter(random), iter(fixed)
        leaves = [
            next(drawn) if slot is _RANDOM else next(kept) if slot is _FIXED else slot
            for slot in self.slots
        ]
        return jax.tree.unflatten(self.structure, leaves)


def take_apart(tree: Any) -> tuple[tuple[Values, ...], tuple[Values, ...], Layout]:
    """The floating arrays, the other arrays, and the rest."""
    leaves, structure = jax.tree.flatten(tree)
    if not any(is_floating(leaf) for leaf in leaves):
        # Beside arrays a Python float is a setting, such as a dropout rate. Alone it is a weight.
        leaves = [np.asarray(leaf) if isinstance(leaf, float) else leaf for leaf in leaves]
    slots = [_RANDOM if is_floating(x) else _FIXED if eqx.is_array(x) else x for x in leaves]
    random = tuple(x for x, slot in zip(leaves, slots, strict=True) if slot is _RANDOM)
    fixed = tuple(x for x, slot in zip(leaves, slots, strict=True) if slot is _FIXED)
    if not random:
        raise ValueError("the parameters must hold at least one floating-point array")
    return random, fixed, Layout(structure, tuple(slots))


@storable("pacbayes.Gaussian")
class Gaussian(eqx.Module):
    """Independent Gaussians, one for each floating-point entry of a pytree of parameters.

    It serves as a posterior and as a prior. It is itself a pytree, whose leaves are the means and
    the log standard deviations, so ``jax.grad`` and optax train it as it is. Other leaves of
    ``mean``, such as a module's activation function, are kept and never drawn.

    Args:
        mean: The parameters: an array, a dict, an Equinox module, Flax variables, ...
        std: The standard deviation: one number, or a pytree like ``mean`` whose leaves broadcast.
        log_std: Its logarithm, given in place of ``std``.

    Example:
        >>> prior = jb.pacbayes.Gaussian({"w": jnp.zeros(4)}, std=1.0)
        >>> posterior = jb.pacbayes.Gaussian({"w": jnp.ones(4)}, std=1.0)
        >>> print(f"{posterior.kl(prior):.3f}")
        2.000
        >>> posterior.sample(jax.random.key(0))["w"].shape
        (4,)
    """

    _means: tuple[Values, ...]
    _log_stds: tuple[Values, ...]
    _fixed: tuple[Values, ...]
    _layout: Layout = eqx.field(static=True)

    def __init__(self, mean: Any, *, std: Any = None, log_std: Any = None):
        if (std is None) == (log_std is None):
            raise ValueError("give exactly one of std and log_std")
        self._means, self._fixed, self._layout = take_apart(mean)
        name, spread = ("log_std", log_std) if std is None else ("std", std)
        if eqx.is_array_like(spread):
            spreads = [spread] * len(self._means)
        else:
            spreads = self._random_parts(spread, name)
        log_stds = []
        for centre, width in zip(self._means, spreads, strict=True):
            check_finite(centre, "mean")
            width = read(width, name)
            xp = namespace(width)
            if std is None:
                check_finite(width, name)
            else:
                check_positive(width, name)
                width = xp.log(width)
            dtype = centre.dtype if xp is np else jax.dtypes.canonicalize_dtype(centre.dtype)
            try:
                log_stds.append(xp.broadcast_to(width, centre.shape).astype(dtype))
            except ValueError:
                raise ValueError(
                    f"{name} has a leaf of shape {width.shape} where mean has {centre.shape}"
                ) from None
        self._log_stds = tuple(log_stds)

    def _known_layout(self) -> Layout:
        if isinstance(self._layout, Foreign):
            raise ValueError("a file cannot hold your own model: load it with like=model")
        return self._layout

    def _random_parts(self, tree: Any, name: str) -> list[Any]:
        layout = self._known_layout()
        try:
            parts = layout.structure.flatten_up_to(tree)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must have the structure of the mean: {error}") from None
        return [x for x, slot in zip(parts, layout.slots, strict=True) if slot is _RANDOM]

    @property
    def mean(self) -> Any:
        """The means, as parameters that the model takes."""
        return self._known_layout().build(self._means, self._fixed)

    @property
    def log_std(self) -> Any:
        """The log standard deviations, in the structure of the mean."""
        return self._known_layout().build(self._log_stds, self._fixed)

    def sample(self, key: PRNGKeyArray) -> Any:
        """One draw of the parameters, differentiable in the means and the deviations."""
        keys = jax.random.split(key, len(self._means))
        drawn = [draw(*each) for each in zip(keys, self._means, self._log_stds, strict=True)]
        return self._known_layout().build(drawn, self._fixed)

    def kl(self, prior: "Gaussian") -> Array:
        """KL(self || prior) in nats, rounded up. Under a trace, bad parameters give +inf."""
        valid = check_comparable(self, prior)
        return or_inf(valid, divergence(self, prior, jnp))

    def log_density(self, params: Any) -> Array:
        """The log density at ``params``, computed from logs throughout."""
        points = self._random_parts(params, "params")
        total = jnp.zeros(())
        for x, mean, log_std in zip(points, self._means, self._log_stds, strict=True):
            if np.shape(x) != mean.shape:
                raise ValueError(f"params has shape {np.shape(x)} where mean has {mean.shape}")
            distance = _standardize(jnp.asarray(x) - mean, jnp.asarray(log_std), jnp)
            total -= jnp.sum(distance**2 / 2 + log_std + math.log(2 * math.pi) / 2)
        return total


def rebuild(like: Gaussian, **fields: Any) -> Gaussian:
    """`like` with some of means, log_stds, fixed and layout replaced, unchecked."""
    law = object.__new__(Gaussian)
    for name in ("means", "log_stds", "fixed", "layout"):
        value = fields.get(name, getattr(like, f"_{name}"))
        object.__setattr__(law, f"_{name}", value if name == "layout" else tuple(value))
    return law


def draw(key: PRNGKeyArray, mean: Values, log_std: Values) -> Array:
    mean = jnp.asarray(mean)
    return mean + jnp.exp(log_std) * jax.random.normal(key, mean.shape, mean.dtype)


def check_comparable(posterior: Gaussian, prior: Gaussian) -> Flag:
    """Whether both are finite and differ in nothing that the KL would fail to charge for."""
    for law, name in ((prior, "prior"), (posterior, "posterior")):
        if not isinstance(law, Gaussian):
            raise ValueError(f"{name} must be a pacbayes.Gaussian, but is a {type(law).__name__}")
    shapes = [[x.shape for x in law._means + law._fixed] for law in (posterior, prior)]
    if posterior._layout != prior._layout or shapes[0] != shapes[1]:
        raise ValueError(
            "the posterior and the prior must have the same structure, shapes and settings"
        )
    valid = True
    for ours, theirs in zip(posterior._fixed, prior._fixed, strict=True):
        message = "the posterior and the prior differ in an integer array, so their KL is infinite"
        valid &= require(ours == theirs, message)
    for law, name in ((prior, "prior"), (posterior, "posterior")):
        for leaf in law._means + law._log_stds:
            valid &= check_finite(leaf, name)
    return valid


def divergence(posterior: Gaussian, prior: Gaussian, xp: Any) -> Values:
    """The KL, unchecked, by NumPy or by jax.numpy."""
    total: Values = 0.0
    laws = (posterior._means, posterior._log_stds, prior._means, prior._log_stds)
    for leaves in zip(*laws, strict=True):
        mean, log_std, centre, log_scale = (xp.asarray(leaf) for leaf in leaves)
        ratio = 2 * (log_std - log_scale)
        # expm1(ratio) and ratio cancel when the deviations are close.
        spread = xp.expm1(ratio) - ratio + 8 * eps(ratio) * xp.abs(ratio)
        total += xp.sum(spread + _standardize(mean - centre, log_scale, xp) ** 2) / 2
    return round_up(jnp.asarray(total)) if xp is jnp else total * (1 + 1e-13)


def _standardize(difference: Values, log_std: Values, xp: Any) -> Values:
    # In two halves, because exp(-log_std) can overflow where the product does not.
    half = xp.exp(-log_std / 2)
    distance = difference * half * half
    # With a constant prior, XLA would square the factors one by one, which overflows again.
    return jax.lax.optimization_barrier(distance) if xp is jnp else distance
