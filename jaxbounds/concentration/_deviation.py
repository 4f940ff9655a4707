"""Tail probability, radius and sample size: each from the other two, by one method or the best."""

import dataclasses
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from .._core import (
    Figure,
    Flag,
    Foreign,
    bisect,
    check_nonnegative,
    compiled,
    float64,
    html_table,
    namespace,
    number,
    one_trace,
    or_inf,
    read,
    require,
    round_up,
    storable,
    storage,
)
from ..measures import in_one_order, safe_divide
from ._scipy import read_source
from ._sizes import (
    cast_sizes,
    common_dtype,
    pad_factor,
    read_budget,
    read_n,
    read_order,
    refuse_traces,
    times,
    underflow_limit,
)
from ._source import Independent, Source, check_method, probability

# Methods this close are the same bound but for their rounding margins.
_TIE = 1e-10
# The share by which a value may differ when another machine computes it.
_ROUNDING = 1e-9
# A dependent source's sample size is sought up to 2 to this power.
_DOUBLINGS = 50


def tail_probability(
    source: Any,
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

    For independent draws, with metric diameter D and subgaussian diameter a, the methods are
    these. The theorems are those of Kontorovich (2014).

    * "mcdiarmid": 2 exp(-2 n t**2 / D**2).
    * "subgaussian": 2 exp(-n t**2 / (2 a**2)), Theorem 1.
    * "minimum": the same with min(a, D / 2), taken in each coordinate of a `Product`.
    * "orlicz": 2 exp(-n (t / a_p)**q / q) with q = p / (p - 1), Theorem 4.
    * "chernoff": 2 exp(-n (s t - k(s))) at the best s, where k(s) is the smaller of
      log E cosh(s distance) and (s D)**2 / 8. It also covers sub-exponential laws.
    * "gaussian", for Gaussian data only: 2 exp(-n t**2 / (2 v)), where v is the covariance's
      largest eigenvalue. In a `Product` it is "chernoff" with k(s) = v s**2 / 2 for each Gaussian.

    Args:
        source: A space, a frozen scipy.stats law, a `Product`, or a dependent process, which lists
            its own methods.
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
    return _least(source, method, {"n": n, "deviation": deviation}, lipschitz, two_sided, p)


def radius(
    source: Any,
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
    return _least(source, method, {"n": n, "delta": delta}, lipschitz, two_sided, p)


def sample_size(
    source: Any,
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
        738.0
    """
    return _least(source, method, {"delta": delta, "deviation": deviation}, lipschitz, two_sided, p)


@storable("TailBound")
@dataclasses.dataclass(frozen=True, repr=False)
class TailBound:
    """The statement that f strays from E f by more than `deviation` with probability <= `delta`.

    Attributes:
        value: The quantity that was asked for.
        quantity: Which that is: "deviation", "delta" or "n".
        kind: "confidence bound" for a deviation or on a space from samples, and otherwise "bound".
        method: The method that gave `value`; of several that tie, the simplest.
        by_method: What each method gives; +inf, or a probability of 1, where it says nothing.
        deviation: The distance from the mean.
        delta: The probability of straying farther.
        n: The number of draws.
        two_sided: Whether both directions count, or only f above E f.
        standard_error: Always None, since nothing is simulated.

    >>> best = jb.concentration.best_bound(jb.concentration.Laplace(), n=100, delta=0.05)
    >>> best.quantity, best.kind
    ('deviation', 'confidence bound')
    """

    value: float
    quantity: str
    kind: str
    method: str
    by_method: dict[str, float]
    deviation: float
    delta: float
    n: float
    two_sided: bool
    standard_error: float | None = None
    # The witness: the other arguments of `best_bound`. Files of formats 1 and 2 have none.
    _source: Source | Foreign | None = dataclasses.field(default=None, compare=False)
    _lipschitz: float | None = None
    _p: float | None = None

    def verify(self, source: Any = None) -> float:
        """The value, computed again from the source. Raises ValueError if the record claims more.

        Args:
            source: As `best_bound` took it. It is needed only after loading, and only if it holds
                a `CumulantLaw` or a SciPy law, which a file may not have kept.

        >>> best = jb.concentration.best_bound(jb.concentration.Laplace(), n=100, delta=0.05)
        >>> best.verify() == best.value
        True
        """
        if self._lipschitz is None or self._p is None:
            raise ValueError(
                "this bound holds no witness, as in a file of an earlier release: call best_bound "
                "again"
            )
        source = self._source if source is None else source
        if any(isinstance(leaf, Foreign) for leaf in jax.tree.leaves(source)):
            raise ValueError("a file cannot hold this bound's source: pass it, as verify(source)")
        again = partial(
            best_bound, source, lipschitz=self._lipschitz, two_sided=self.two_sided, p=self._p
        )
        given: dict[str, Any] = {"n": self.n, "delta": self.delta, "deviation": self.deviation}
        require(self.quantity in given, f"quantity must be one of {[*given]}")
        stated = given.pop(self.quantity)
        found = again(**given)
        claims = [("value", self.value, found.value), (self.quantity, stated, found.value)]
        methods = [*self.by_method.items(), (self.method, self.value)]
        claims += [(name, x, found.by_method.get(name, np.inf)) for name, x in methods]
        if self.quantity == "n" and stated > found.value:
            # A chain's bound need not fall with n, so a larger n is a claim of its own.
            claims.append(("delta", self.delta, again(n=stated, deviation=self.deviation).value))
        for name, claimed, shown in claims:
            if not shown <= claimed * (1 + _ROUNDING):
                raise ValueError(f"{name} is {claimed!r}, but its witness gives {shown!r}")
        if self.kind != found.kind:
            raise ValueError(f"kind is {self.kind!r}, but its witness gives {found.kind!r}")
        return found.value

    def save(self, path: str | os.PathLike) -> None:
        """Write the bound and its source to one .npz, which :func:`jaxbounds.load` opens.

        The source of a finite space is all its distances, so the file is as large as they are.
        """
        storage.write(path, self)

    @staticmethod
    def _restore(fields: dict[str, Any], like: Any) -> dict[str, Any]:
        copies = fields[fields["quantity"]], fields["by_method"][fields["method"]]
        if any(copy != fields["value"] for copy in copies):
            raise ValueError("the file is damaged: its value is not that of its method")
        if fields["quantity"] == "deviation" and fields["kind"] != "confidence bound":
            raise ValueError("the file is damaged: a deviation holds only with its confidence")
        return fields if like is None else fields | {"_source": _read_any_source(like)}

    def _lines(self) -> tuple[str, list[tuple[str, str]]]:
        """The statement, and a row for each method."""

        def text(quantity: str, value: float) -> str:
            if quantity == "n":
                return f"{value:.0f}"
            return number(Figure(value), 4) if quantity == self.quantity else repr(value)

        deviation, delta, n = (text(q, getattr(self, q)) for q in ("deviation", "delta", "n"))
        event = "|f - E f|" if self.two_sided else "f - E f"
        headline = f"P({event} > {deviation}) <= {delta} at n = {n} ({self.kind}, by {self.method})"
        return headline, [(name, text(self.quantity, x)) for name, x in self.by_method.items()]

    def __repr__(self) -> str:
        headline, rows = self._lines()
        rows = [("method", self.quantity), *rows]
        return "\n".join([headline, *(f"  {name:<12} {value}" for name, value in rows)])

    def _repr_html_(self) -> str:
        headline, rows = self._lines()
        return html_table(rows, header=("method", self.quantity), caption=headline, right=[1])


def best_bound(
    source: Any,
    *,
    n: ArrayLike | None = None,
    delta: ArrayLike | None = None,
    deviation: ArrayLike | None = None,
    lipschitz: ArrayLike = 1.0,
    two_sided: bool = True,
    p: ArrayLike = 1.5,
) -> TailBound:
    """Every method in float64, and which is best. Give two of `n`, `delta` and `deviation`.

    It finds the third, under the assumptions of `tail_probability`. With `delta` or `deviation`
    alone, n is 1. Choosing needs no union bound, because no method looks at the data.

    Example:
        >>> c = jb.concentration
        >>> best = c.best_bound(c.Laplace(), n=100, delta=0.05)
        >>> print(best.method, f"{best.value:.3f}", best.by_method["subgaussian"])
        chernoff 0.546 inf
    """
    source = _read_any_source(source)
    refuse_traces(
        "best_bound", "radius or tail_probability", source, n, delta, deviation, lipschitz, p
    )
    if n is None and (delta is None) != (deviation is None):
        n = 1
    named = {"n": n, "delta": delta, "deviation": deviation}
    given = {name: float(read(x, name, ndim=0)) for name, x in named.items() if x is not None}
    if len(given) != 2:
        raise ValueError("give two of n, delta and deviation: best_bound finds the third")
    (quantity,) = set(named) - set(given)
    methods = source._methods + ("gaussian",) * source._has_gaussian()
    with float64():
        lipschitz, p = float(read(lipschitz, "lipschitz", ndim=0)), float(read(p, "p", ndim=0))
        exact = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), source)
        values = _by_method(exact, methods, given, lipschitz, two_sided, p)
        refuse_traces("best_bound", "radius or tail_probability", values)
        values = values.tolist()
    by_method = dict(zip(methods, values, strict=True))
    method = next(name for name, v in by_method.items() if v <= min(values) * (1 + _TIE))
    return TailBound(
        value=by_method[method],
        quantity=quantity,
        kind="confidence bound" if quantity == "deviation" or source._spent() else "bound",
        method=method,
        by_method=by_method,
        two_sided=two_sided,
        _source=exact,
        _lipschitz=lipschitz,
        _p=p,
        **given | {quantity: by_method[method]},
    )


def _read_any_source(source: Any) -> Source:
    source = read_source(source)
    if not isinstance(source, Source):
        raise ValueError(
            "source must be a space, a process or a frozen scipy.stats law, such as "
            f"FiniteSpace(distances), but is a {type(source).__name__}"
        )
    return source


def _least(source: Any, method: str | None, given: dict[str, Any], *options: Any) -> Array:
    """What `_by_method` finds with the one method, or else with the best."""
    source = _read_any_source(source)
    check_method(method, source, source._methods)
    strongest = ("gaussian",) if source._has_gaussian() else source._strongest
    return _by_method(source, strongest if method is None else (method,), given, *options).min(0)


@one_trace()
def _by_method(
    source: Source,
    methods: tuple[str, ...],
    named: dict[str, Any],
    lipschitz: Any,
    two_sided: bool,
    p: Any,
) -> Array:
    """Whichever of n, delta and deviation is not `named`, for each method along the first axis."""
    named = named | {"lipschitz": lipschitz}
    ordered = in_one_order(**{name: (x, 0) for name, x in named.items()})
    given = {name: read(x, name) for name, x in zip(named, ordered, strict=True)}
    sides, dtype = 2 if two_sided else 1, common_dtype(source, given)
    lipschitz, underflow = given.pop("lipschitz"), underflow_limit(source, dtype)
    valid = check_nonnegative(lipschitz, "lipschitz")
    if "deviation" in given:
        valid &= check_nonnegative(given["deviation"], "deviation")
    if "n" in given:
        valid &= read_n(given["n"])[0]
        # A smaller n is safe, and an n that the cast made infinite would give a radius of 0.
        most = given["n"].dtype.type(min(jnp.finfo(x).max for x in (dtype, given["n"].dtype)) / 8)
        given["n"] = namespace(given["n"]).minimum(given["n"], most)
    if "delta" in given:
        flag, given["budget"] = read_budget(given.pop("delta"), sides, source._spent())
        valid &= flag
    raised = source._with_padded_factors(), pad_factor(lipschitz)
    source, given["lipschitz"] = cast_sizes(raised, dtype)
    try:
        np.broadcast_shapes(*(x.shape for x in given.values()))
    except ValueError:
        shapes = {name.replace("budget", "delta"): x.shape for name, x in given.items()}
        raise ValueError(f"these shapes must broadcast together: {shapes}") from None
    flag, order = read_order(p, dtype)
    given = {name: jnp.asarray(x, dtype) for name, x in given.items()}
    order = order if "orlicz" in methods else None
    return _solve(source, given, order, valid & flag, methods, sides, underflow)


@compiled
def _solve(
    source: Source,
    given: dict[str, Array],
    p: Array | None,
    valid: Flag,
    methods: tuple[str, ...],
    sides: int,
    underflow: float,
) -> Array:
    tails = source._tails(2 if p is None else p)
    lost = times(jax.lax.stop_gradient(source._magnification()), jnp.asarray(underflow))

    def one(method: str, given: dict[str, Array]) -> Array:
        lipschitz = given["lipschitz"]
        if "deviation" not in given:
            return times(lipschitz, tails(given["n"])[method].radius(given["budget"]) + lost)

        def exponent(n: Array) -> Array:
            found = tails(n)[method].exponent(safe_divide(given["deviation"], lipschitz) - lost)
            return jnp.where(lipschitz == 0, jnp.inf, found)

        if "n" in given:
            return probability(exponent(given["n"]), sides, source._spent())
        budget = round_up(given["budget"], 8)
        if isinstance(source, Independent):
            return jnp.maximum(jnp.ceil(budget / exponent(jnp.ones_like(budget))), 1)
        return _least_n(lambda n: exponent(n) >= budget, budget.dtype)

    shape = jnp.broadcast_shapes(*(x.shape for x in given.values()))
    flat = {name: jnp.broadcast_to(x, shape).ravel() for name, x in given.items()}
    values = jnp.stack([jax.vmap(partial(one, method))(flat) for method in methods])
    return or_inf(valid & source._valid(), values.reshape(len(methods), *shape))


def _least_n(enough: Callable[[Array], Array], dtype: Any) -> Array:
    """An n that is enough while n - 1 is not: doubling, then bisection."""

    def middle(low: Array, high: Array) -> Array:
        doubled = jnp.clip(2 * low, 1, 2.0**_DOUBLINGS)
        return jnp.where(high < jnp.inf, jnp.ceil((low + high) / 2), doubled)

    start = jnp.zeros((), dtype)
    return bisect(enough, unsafe=start, safe=start + jnp.inf, steps=2 * _DOUBLINGS, middle=middle)
