"""What `tighten` returns: a value with its witness."""

import dataclasses
import os
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._core import cast, float64, shown_above, storage, to_numpy
from ..bounds import Bound, Form, Params, Problem, bind, read_params


@storage.storable("Result")
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """A tightened bound, with the parameters that witness it.

    Attributes:
        value: a Python float, computed in float64.
        kind: ``"bound"``, ``"confidence bound"`` (it holds with probability 1 - `delta`) or
            ``"estimate"`` (a Monte Carlo estimate of a bound, with its `standard_error`).
        target: what is bounded, such as ``"E gen"``.
        assumptions: when that holds, in words.
        bound, problem: what was tightened.
        params: the witness, in NumPy float64.
        status: ``"solved"`` (no search was needed), ``"completed"``, ``"stalled"`` (it stopped
            gaining before its last step) or ``"interrupted"``.
        steps: the steps that were taken.
        history: the search's best value so far, at up to 256 evenly spaced steps. On a sampled
            problem these are single minibatches.

    >>> result = jb.tighten(jb.Chain(), jb.examples.finite("mode-erm").per_sample())
    >>> result.couplings().shape, result.verify() == result.value
    ((5, 4, 4, 4), True)
    """

    value: float
    kind: str
    standard_error: float | None
    delta: float | None
    target: str
    assumptions: str
    bound: Bound
    problem: Problem
    params: Params
    status: str
    steps: int
    history: np.ndarray
    # The key of the draws that were reported on.
    _key: Any

    @property
    def prior(self) -> Any:
        """The law that ignores the data, at which the bound ends; None if it has none."""
        return self._ask("prior")

    def couplings(self) -> np.ndarray:
        """The couplings [K, S, W, W] that lead from the posterior to the prior.

        Only finite problems have them. They are built on request, up to 5e8 entries.
        """
        return self._ask("couplings")

    def shares(self) -> np.ndarray:
        """Each level's part of the value, from the posterior to the prior."""
        return self._ask("shares")

    def verify(self) -> float:
        """The value, computed again from the problem and the witness.

        Raises ValueError if `value` claims more than the witness shows.
        """
        with float64():
            value = self._form().certify(self._params(), self._key).value
        # Another machine rounds differently, and roots magnify that.
        if not value <= self.value + 1e-6 * abs(self.value):
            raise ValueError(f"value is {self.value!r}, but its witness gives {value!r}")
        return value

    def save(self, path: str | os.PathLike) -> None:
        """Write the problem, the witness and the value to one .npz, for :func:`load`."""
        storage.write(path, self)

    def __repr__(self) -> str:
        claim = f"{self.target} <= {shown_above(self.value, 6):.6g}"
        if self.kind == "estimate":
            error = "" if self.standard_error is None else f" +/- {self.standard_error:.2g}"
            claim = f"{self.value:.6g}{error}, an estimate of a bound on {self.target}"
        elif self.delta is not None:
            claim += f" with probability {1 - self.delta:.10g}"
        name = self.bound.name if isinstance(self.bound, storage.Foreign) else None
        search = f"{self.status} after {self.steps} steps" if self.steps else self.status
        return f"<Result of {name or type(self.bound).__name__}: {claim} ({search})>"

    def _form(self) -> Form:
        for part in (self.bound, self.problem):
            if isinstance(part, storage.Foreign):
                raise ValueError(f"a file cannot hold your {part.name}: load it with like=")
        return cast(bind(self.bound, self.problem), np.float64)

    def _params(self) -> Params:
        return cast(read_params(self.params), np.float64)

    def _ask(self, name: str) -> Any:
        with float64():
            return to_numpy(_call(self._form(), name, self._params()))

    @staticmethod
    def _restore(fields: dict[str, Any], like: Any) -> dict[str, Any]:
        for name, kind in (("bound", Bound), ("problem", Problem)):
            template = getattr(like, name) if isinstance(like, Result) else like
            if isinstance(fields[name], storage.Foreign) and isinstance(template, kind):
                fields[name] = fields[name].fill(template)
        # Parameters in a user's own container take its structure from the bound's init.
        stored = jax.tree.leaves(fields["params"])
        foreign = [isinstance(leaf, storage.Foreign) for leaf in stored]
        if any(foreign) and isinstance(fields["bound"], Bound):
            arrays = [x.arrays if own else x for x, own in zip(stored, foreign, strict=True)]
            structure = jax.tree.structure(fields["bound"].init(fields["problem"]))
            fields["params"] = jax.tree.unflatten(structure, jax.tree.leaves(arrays))
        return fields


@eqx.filter_jit
def _call(form: Form, name: str, params: Params) -> Any:
    return getattr(form, name)(params)
