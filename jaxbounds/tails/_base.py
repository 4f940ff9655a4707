"""What the tail bounds share: a delta, and the objects that are fixed before the data."""

import dataclasses
import math
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import Flag, Values, check_delta, check_law, check_shape, is_traced, or_inf, read64
from ..bounds import BuiltIn, Figure, Form, Params, evaluate
from ..measures import default_theta, kl_terms, normalize, summation_margin


class TailBound(BuiltIn):
    """A bound that holds with probability 1 - delta. Its fields are fixed before the data."""

    delta: Values = eqx.field(default=0.05, kw_only=True)

    # The fields that may be left out and fitted, each with its number of dimensions. All are laws
    # but theta. Each may be guessed from those before it.
    _fixed: ClassVar[dict[str, int | None]] = {}

    def __post_init__(self) -> None:
        self.delta = read64(self.delta, "delta", 0)
        for name, ndim in self._fixed.items():
            if getattr(self, name) is not None:
                setattr(self, name, read64(getattr(self, name), name, ndim))
        if getattr(self, "theta", None) is not None and not getattr(self, "sharp", True):
            raise ValueError("theta has no part in the printed bound: omit it, or pass sharp=True")
        self._valid()

    def _valid(self) -> Flag:
        valid = check_delta(self.delta)
        for name in self._fixed:
            if (value := getattr(self, name)) is None:
                continue
            if name == "theta":
                valid &= check_delta(value, name)
            else:
                valid &= check_law(as_rows(value), name)
        return valid

    def _left_out(self) -> list[str]:
        unused = () if getattr(self, "sharp", True) else ("theta",)
        return [name for name in self._fixed if getattr(self, name) is None and name not in unused]

    def __repr__(self) -> str:
        def show(value: Any) -> str:
            if is_traced(value) or np.ndim(value):
                return eqx.tree_pformat(value).removesuffix("(numpy)")
            return repr(np.asarray(value).item())

        shown = [
            f"{field.name}={show(value)}"
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) is not field.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


class TailForm(Form):
    shards: ClassVar = False

    def __check_init__(self) -> None:
        for name in ("prior", "reference"):
            if (law := getattr(self.bound, name, None)) is not None:
                check_shape(law, (self.size,), name, "an entry for each hypothesis")

    @property
    def size(self) -> int:
        return self.problem.posterior.shape[-1]

    def posterior(self) -> Array:
        return normalize(self.problem.posterior)

    def law(self, name: str, size: int) -> Array:
        """A law of the bound's, uniform if it was left out."""
        given = getattr(self.bound, name)
        return normalize(jnp.ones(size, self.bound.delta.dtype) if given is None else given)

    def prior(self, params: Params) -> Array:
        return self.law("prior", self.size)

    def theta(self, delta: Array) -> Array:
        """The bound's theta. The default looks at the number of hypotheses, not at the sample."""
        given = self.bound.theta
        return default_theta(delta, math.log(self.size)) if given is None else given + 0 * delta

    def value(self, params: Params) -> Array:
        raise NotImplementedError

    def __call__(self, params: Params) -> Array:
        return or_inf(self.bound._valid(), self.value(params))

    def certify(self, params: Params, key: Array) -> Figure:
        value, delta = float(evaluate(self, params)), float(self.bound.delta)
        return Figure(value, "confidence bound", delta=delta)

    def guess(self, name: str) -> Array:
        """A start for fitting a field, if this were the only sample."""
        return self.theta(self.bound.delta) if name == "theta" else self.posterior()

    def mean_value(self, params: Params) -> Array:
        """What a fit minimizes: the value, averaged over anything drawn after the sample."""
        return self.value(params)


def as_rows(law: Values) -> Values:
    """A law, or a stack of laws on pairs, with each law along the last axis."""
    return law.reshape(len(law), -1) if law.ndim == 3 else law


def relative_entropy(law: Array, reference: Array) -> Array:
    """D(law || reference), raised by the margin for its sum and for XLA's log1p."""
    divergence = kl_terms(law, reference).sum()
    return divergence + 8 * summation_margin(law) * (divergence + 1)
