"""The families of posteriors and priors: Gaussian laws over any pytree of parameters."""

from collections.abc import Collection
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._core import (
    Flag,
    Values,
    check_finite,
    check_positive,
    check_untied,
    is_traced,
    namespace,
    or_inf,
    read,
    read_key,
    require,
    statistics_positions,
    storable,
)
from ._coordinates import Axes, Coordinates, Frame, divergence, log_density
from ._layout import Fixed, Layout, as_numbers, known, named_positions, take_apart


@storable("pacbayes.Gaussian")
class Gaussian(eqx.Module):
    """Independent Gaussians, one for each floating-point entry of a pytree of parameters.

    It serves as a posterior and as a prior. It is itself a pytree, whose leaves are the means and
    the log standard deviations, so ``jax.grad`` and optax train it as it is. Other leaves of
    ``mean``, such as batch statistics or a module's activation function, are kept and never drawn.

    Args:
        mean: The parameters: an array, a dict, an Equinox module, Flax variables, ...
        std: The standard deviation: one number, or a pytree like ``mean`` whose leaves broadcast.
        log_std: Its logarithm, given in place of ``std``.
        fixed: Further arrays that are never drawn, named as for `Model`. A posterior and its prior
            must agree on them.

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

    def __init__(self, mean: Any, *, std: Any = None, log_std: Any = None, fixed: Fixed = None):
        if (std is None) == (log_std is None):
            raise ValueError("give exactly one of std and log_std")
        check_untied(mean, "mean")
        positions = named_positions(mean, fixed) | statistics_positions(mean)
        self._means, self._fixed, self._layout = take_apart(mean, positions)
        name, spread = ("log_std", log_std) if std is None else ("std", std)
        if eqx.is_array_like(spread):
            spreads = [spread] * len(self._means)
        else:
            spreads = self._layout.random_parts(spread, name)
        pairs = zip(self._means, spreads, strict=True)
        self._log_stds = tuple(_read_log_std(*pair, name) for pair in pairs)

    def _axes(self) -> tuple[Axes | None, ...]:
        """How each array's coordinates give its weights. A family differs in this alone."""
        return (None,) * len(self._means)

    @property
    def mean(self) -> Any:
        """The means, as parameters that the model takes."""
        law = coordinates_of(self)
        return law.parameters(law.weights(law.means, namespace(law.means)))

    @property
    def log_std(self) -> Any:
        """The log standard deviations, in the structure of the mean."""
        return coordinates_of(self).parameters(self._log_stds)

    def sample(self, key: PRNGKeyArray) -> Any:
        """One draw of the parameters, differentiable in the means and the deviations."""
        law = coordinates_of(self)
        keys = jax.random.split(read_key(key), len(law.means))
        drawn = [_draw(*each) for each in zip(keys, law.means, law.log_stds, strict=True)]
        fixed = [jax.lax.stop_gradient(x) if is_traced(x) else x for x in law.fixed]
        return law.replace(fixed=fixed).parameters(law.weights(drawn, jnp))

    def kl(self, prior: "Gaussian") -> Array:
        """KL(self || prior) in nats, rounded up. Under a trace, bad parameters give +inf."""
        laws = read_law(self, "posterior"), read_law(prior, "prior")
        return or_inf(check_comparable(*laws), divergence(*laws, jnp))

    def log_density(self, params: Any) -> Array:
        """The log density at ``params``, computed from logs throughout."""
        law, points, inside = coordinates_of(self), [], True
        arrays = known(law.layout).random_parts(params, "params")
        for x, shape, axes in zip(arrays, law.shapes, law.axes, strict=True):
            if np.shape(x) != shape:
                raise ValueError(f"params has shape {np.shape(x)} where mean has {shape}")
            point, held = (x, True) if axes is None else axes.project(jnp.asarray(x), jnp)
            points, inside = [*points, point], inside & held
        return jnp.where(inside, log_density(law, points, jnp), -jnp.inf)


@storable("pacbayes.CorrelatedGaussian")
class CorrelatedGaussian(Gaussian):
    """A `Gaussian` in which each dense layer is independent along axes of its own.

    A layer's matrix is ``U C R^T``, with independent Gaussians in C. `correlate` makes one, and so
    does `certify`, for a model with a dense layer. It has the methods of `Gaussian`.
    Its leaves are the means and the log deviations of C, so an optimizer never moves the axes.

    Under a structured prior the matrix is ``A V`` for a fixed A, which may have fewer columns than
    rows. The KL and the log density are then those of V, and the density is 0 off that subspace.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(50, 1)) + np.zeros(3)
        >>> linear = jb.pacbayes.Model(lambda key: jnp.zeros(3), lambda w, x: x @ w)
        >>> prior = jb.pacbayes.Gaussian(np.zeros(3), std=1.0)
        >>> posterior = jb.pacbayes.correlate(linear, prior, x, x[:, 0] > 0, key=0)
        >>> isinstance(posterior, jb.pacbayes.CorrelatedGaussian), posterior.mean.shape
        (True, (3,))
    """

    _frame: Frame = eqx.field(static=True)

    def __init__(self) -> None:
        raise ValueError("a CorrelatedGaussian is made by pacbayes.correlate or pacbayes.certify")

    def _axes(self) -> tuple[Axes | None, ...]:
        return self._frame.axes

    @property
    def log_std(self) -> Any:
        """The log of each weight's own deviation. It says nothing of their correlations."""
        law, xp = coordinates_of(self), namespace(self._log_stds)
        pairs = zip(law.log_stds, law.axes, strict=True)
        return law.parameters([x if a is None else a.log_stds(x, xp) for x, a in pairs])


def coordinates_of(law: Gaussian) -> Coordinates:
    return Coordinates(law._means, law._log_stds, law._fixed, law._axes(), law._layout)


def law_of(law: Coordinates) -> Gaussian:
    """The member of the simplest family that has these coordinates, unchecked."""
    fields = {"_means": law.means, "_log_stds": law.log_stds, "_fixed": law.fixed}
    has_axes = any(axes is not None for axes in law.axes)
    made = object.__new__(CorrelatedGaussian if has_axes else Gaussian)
    vars(made).update(fields, _layout=law.layout, **{"_frame": Frame(law.axes)} if has_axes else {})
    return made


def read_law(law: Any, name: str) -> Coordinates:
    if not isinstance(law, Gaussian):
        raise ValueError(f"{name} must be a pacbayes.Gaussian, but is a {type(law).__name__}")
    return coordinates_of(law)


def around(weights: Any, fixed: Collection[int]) -> Coordinates:
    """Unit deviations around some parameters, with the arrays at these positions fixed."""
    means, kept, layout = take_apart(weights, fixed)
    log_stds = tuple(np.zeros(x.shape, np.float32) for x in means)
    return Coordinates(means, log_stds, kept, (None,) * len(means), layout)


def check_comparable(posterior: Coordinates, prior: Coordinates) -> Flag:
    """Whether both are finite and differ in nothing that the KL would miss."""
    shapes = [[*law.shapes, *(x.shape for x in law.fixed)] for law in (posterior, prior)]
    saved = not (isinstance(posterior.layout, Layout) or isinstance(prior.layout, Layout))
    if not (saved or posterior.layout == prior.layout) or shapes[0] != shapes[1]:
        raise ValueError(
            "the posterior and the prior must have the same structure, shapes and settings, and "
            "the same arrays fixed"
        )
    if not all(map(_same_support, posterior.axes, prior.axes)):
        raise ValueError("the posterior and the prior must come from the same structured prior")
    valid = True
    for ours, theirs in zip(posterior.fixed, prior.fixed, strict=True):
        valid &= require(
            as_numbers(ours) == as_numbers(theirs),
            "the posterior and the prior differ in a fixed array, such as an integer array or "
            "batch statistics, so their KL is infinite",
        )
    for law, name in ((prior, "prior"), (posterior, "posterior")):
        for leaf in law.means + law.log_stds:
            valid &= check_finite(leaf, name)
    return valid


def _same_support(ours: Axes | None, theirs: Axes | None) -> bool:
    if ours is not None and theirs is not None and ours.arrangement != theirs.arrangement:
        return False
    parts: Any = [
        [getattr(x, part, None) for x in (ours, theirs)] for part in ("origin", "subspace")
    ]
    return all(np.array_equal(*pair) for pair in parts)


def _read_log_std(mean: Values, spread: Any, name: str) -> Values:
    check_finite(mean, "mean")
    width = read(spread, name)
    xp = namespace(width)
    if name == "log_std":
        check_finite(width, name)
    else:
        check_positive(width, name)
        width = xp.log(width)
    dtype = mean.dtype if xp is np else jax.dtypes.canonicalize_dtype(mean.dtype)
    try:
        return xp.broadcast_to(width, mean.shape).astype(dtype)
    except ValueError:
        raise ValueError(
            f"{name} has a leaf of shape {width.shape} where mean has {mean.shape}"
        ) from None


def _draw(key: PRNGKeyArray, mean: Values, log_std: Values) -> Array:
    mean = jnp.asarray(mean)
    return mean + jnp.exp(log_std) * jax.random.normal(key, mean.shape, mean.dtype)
