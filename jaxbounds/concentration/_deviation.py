"""Tail probability, radius and sample size: each from the other two."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from .._core import (
    Flag,
    Values,
    check_delta,
    check_finite,
    check_nonnegative,
    namespace,
    or_inf,
    read,
    read64,
    require,
    round_up,
)
from ..measures import safe_divide
from ._diameters import read_order
from ._sizes import cast_sizes, common_dtype, times
from ._source import Independent, Source
from ._tails import probability

# A dependent source's sample size is sought up to 2 to this power.
_DOUBLINGS = 50


def tail_probability(
    source: Source,
    deviation: ArrayLike,
    *,
    n: ArrayLike = 1,
    lipschitz: ArrayLike = 1.0,
    two_sided: bool = True,
    method: str | None = None,
    p: ArrayLike = 1.5,
) -> Array:
    """A bound on P(abs(f - E f) > deviation), for a statistic f of n draws.

    Moving one draw by a distance d must move f by at most lipschitz d / n, as it moves the mean of
    a Lipschitz function. For a sum, multiply `lipschitz` by n. The statistic and the source are
    fixed before the data; the method need not be, since no bound looks at the data.

    For independent draws, with metric diameter D and subgaussian diameter a, the methods are:

    * "mcdiarmid": 2 exp(-2 n t**2 / D**2), equation 17.
    * "subgaussian": 2 exp(-n t**2 / (2 a**2)), Theorem 1.
    * "minimum": the same with min(a, D / 2), taken in each coordinate of a `Product`.
    * "orlicz": 2 exp(-n (t / a_p)**q / q) with q = p / (p - 1), Theorem 4.
    * "chernoff": 2 exp(-n (s t - k(s))) at the best s, where k(s) is the smaller of
      log E cosh(s distance) and (s D)**2 / 8. It also covers sub-exponential laws.

    Args:
        source: A space, a `Product`, or a dependent process, which lists its own methods.
        deviation: How far from the mean. Arrays broadcast with `n` and `lipschitz`.
        n: The number of draws, or of steps of a chain.
        lipschitz: n times the statistic's Lipschitz constant in one draw.
        two_sided: If false, bound P(f - E f > deviation) alone, which drops the factor 2.
        method: One method's name. The default is the best of them.
        p: The order for "orlicz".

    Example:
        >>> c = jb.concentration
        >>> print(f"{c.tail_probability(c.Gaussian(), 0.4, n=100, method='subgaussian'):.3f}")
        0.037
    """
    methods = choose(source, method)
    return solve(source, methods, n, None, deviation, lipschitz, two_sided, p).min(0)


def radius(
    source: Source,
    *,
    delta: ArrayLike,
    n: ArrayLike = 1,
    lipschitz: ArrayLike = 1.0,
    two_sided: bool = True,
    method: str | None = None,
    p: ArrayLike = 1.5,
) -> Array:
    """A deviation that the statistic exceeds with probability at most `delta`.

    This inverts `tail_probability`, and has its assumptions and options. It is +inf where the
    method does not apply. `delta` may be an array.

    Example:
        >>> c = jb.concentration
        >>> print(f"{c.radius(c.Bernoulli(0.001), n=1000, delta=0.05, two_sided=False):.4f}")
        0.0038
    """
    methods, n = choose(source, method), read(n, "n")
    return solve(source, methods, n, read(delta, "delta"), None, lipschitz, two_sided, p).min(0)


def sample_size(
    source: Source,
    deviation: ArrayLike,
    *,
    delta: ArrayLike,
    lipschitz: ArrayLike = 1.0,
    two_sided: bool = True,
    method: str | None = None,
    p: ArrayLike = 1.5,
) -> Array:
    """The least n at which `tail_probability` is at most `delta`, as a float: +inf if none is.

    The assumptions and options are those of `tail_probability`. For a chain the bound holds at the
    n returned, which is the least if the bound falls with n.

    Example:
        >>> c = jb.concentration
        >>> print(c.sample_size(c.Gaussian(), 0.1, delta=0.05))
        1476.0
    """
    methods, delta = choose(source, method), read(delta, "delta")
    return solve(source, methods, None, delta, deviation, lipschitz, two_sided, p).min(0)


def choose(source: Source, method: str | None) -> tuple[str, ...]:
    if not isinstance(source, Source):
        raise ValueError(
            f"source must be a space or a process, such as FiniteSpace(distances), but is a "
            f"{type(source).__name__}"
        )
    if method is not None and method not in source._methods:
        raise ValueError(f"method must be one of {source._methods}, but is {method!r}")
    return source._strongest if method is None else (method,)


def read_n(n: Any) -> tuple[Flag, Values]:
    count = read(n, "n")
    valid = check_finite(count, "n") & require(count >= 1, "n must be at least 1")
    if namespace(count) is np:
        require(count % 1 == 0, "n must be a whole number")
    return valid, count


def read_budget(delta: Any, sides: int, spent: float) -> tuple[Flag, Values]:
    """The exponent that a tail must reach. Logs come first: a cast would lose 1e-60."""
    delta = read64(delta, "delta")
    message = f"delta must exceed the {spent:g} that the space's own confidence bound has spent"
    valid = check_delta(delta) & require(delta > spent, message)
    return valid, math.log(sides) - namespace(delta).log(delta - spent)


def solve(
    source: Source,
    methods: tuple[str, ...],
    n: Any,
    delta: Any,
    deviation: Any,
    lipschitz: Any,
    two_sided: bool,
    p: Any,
) -> Array:
    """Whichever of n, delta and deviation is None, for each method along the first axis."""
    sides, lipschitz = 2 if two_sided else 1, read(lipschitz, "lipschitz")
    valid, given = check_nonnegative(lipschitz, "lipschitz"), {}
    if delta is None or n is None:
        given["deviation"] = read(deviation, "deviation")
        valid &= check_nonnegative(given["deviation"], "deviation")
    if n is not None or delta is None or deviation is None:
        flag, given["n"] = read_n(n)
        valid &= flag
    dtype = common_dtype(source, given, delta, lipschitz)
    if delta is not None:
        flag, given["budget"] = read_budget(delta, sides, source._spent())
        valid &= flag
    source, given["lipschitz"] = cast_sizes((source, lipschitz), dtype)
    try:
        np.broadcast_shapes(*(x.shape for x in given.values()))
    except ValueError:
        shapes = {name.replace("budget", "delta"): x.shape for name, x in given.items()}
        raise ValueError(f"these shapes must broadcast together: {shapes}") from None
    flag, order = read_order(p, dtype)
    given = {name: jnp.asarray(x, dtype) for name, x in given.items()}
    return _solve(
        source, given, order if "orlicz" in methods else None, valid & flag, methods, sides
    )


@partial(jax.jit, static_argnames=("methods", "sides"))
def _solve(
    source: Source,
    given: dict[str, Array],
    p: Array | None,
    valid: Flag,
    methods: tuple[str, ...],
    sides: int,
) -> Array:
    tails = source._tails(2 if p is None else p)

    def one(method: str, given: dict[str, Array]) -> Array:
        lipschitz = given["lipschitz"]
        if "deviation" not in given:
            return times(lipschitz, tails(given["n"])[method].radius(given["budget"]))

        def exponent(n: Array) -> Array:
            found = tails(n)[method].exponent(safe_divide(given["deviation"], lipschitz))
            return jnp.where(lipschitz == 0, jnp.inf, found)

        if "n" in given:
            return probability(exponent(given["n"]), sides, source._spent())
        budget = round_up(given["budget"], 8)
        if isinstance(source, Independent):
            return jnp.maximum(jnp.ceil(budget / exponent(jnp.ones_like(budget))), 1)
        return _first(lambda n: exponent(n) >= budget, budget.dtype)

    shape = jnp.broadcast_shapes(*(x.shape for x in given.values()))
    flat = {name: jnp.broadcast_to(x, shape).ravel() for name, x in given.items()}
    values = jnp.stack([jax.vmap(partial(one, method))(flat) for method in methods])
    return or_inf(valid & source._valid(), values.reshape(len(methods), *shape))


def _first(enough: Callable[[Array], Array], dtype: Any) -> Array:
    """An n that is enough while n - 1 is not: doubling, then bisection."""

    def narrow(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        n = jnp.where(
            high < jnp.inf, jnp.ceil((low + high) / 2), jnp.clip(2 * low, 1, 2.0**_DOUBLINGS)
        )
        passed = enough(n)
        return jnp.where(passed, low, n), jnp.where(passed, n, high)

    start = jnp.zeros((), dtype), jnp.full((), jnp.inf, dtype)
    return jax.lax.fori_loop(0, 2 * _DOUBLINGS, narrow, start)[1]
