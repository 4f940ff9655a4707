"""Numbers reported in float64, with what they mean."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from .._core import float64, is_traced, read, shown_above
from ._deviation import choose, solve
from ._source import Source

# Methods this close are the same bound but for their rounding margins.
_TIE = 1e-10


def shown(value: float) -> str:
    """Four digits, rounded up, so that a printed bound is still one."""
    return f"{shown_above(value, 4):g}"


def refuse_traces(function: str, instead: str, *arguments: Any) -> None:
    if is_traced(arguments):
        raise ValueError(f"{function} returns Python floats: under jit, vmap or grad use {instead}")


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

    def __repr__(self) -> str:
        def text(quantity: str, value: float) -> str:
            if quantity == "n":
                return f"{value:.0f}"
            return shown(value) if quantity == self.quantity else repr(value)

        deviation, delta, n = (text(q, getattr(self, q)) for q in ("deviation", "delta", "n"))
        event = "|f - E f|" if self.two_sided else "f - E f"
        rows = (f"  {name:<12} {text(self.quantity, v)}" for name, v in self.by_method.items())
        headline = f"P({event} > {deviation}) <= {delta} at n = {n} ({self.kind}, by {self.method})"
        return "\n".join([headline, f"  {'method':<12} {self.quantity}", *rows])


def best_bound(
    source: Source,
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
    alone, n is 1. Choosing costs no confidence, because no method looks at the data.

    Example:
        >>> c = jb.concentration
        >>> best = c.best_bound(c.Laplace(), n=100, delta=0.05)
        >>> print(best.method, f"{best.value:.3f}", best.by_method["subgaussian"])
        chernoff 0.546 inf
    """
    choose(source, None)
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
    with float64():
        options = float(read(lipschitz, "lipschitz", ndim=0)), two_sided, p
        exact = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), source)
        values = solve(
            exact,
            source._methods,
            given.get("n"),
            given.get("delta"),
            given.get("deviation"),
            *options,
        ).tolist()
    by_method = dict(zip(source._methods, values, strict=True))
    method = next(name for name, v in by_method.items() if v <= min(values) * (1 + _TIE))
    return TailBound(
        value=by_method[method],
        quantity=quantity,
        kind="confidence bound" if quantity == "deviation" or source._spent() else "bound",
        method=method,
        by_method=by_method,
        two_sided=two_sided,
        **given | {quantity: by_method[method]},
    )
