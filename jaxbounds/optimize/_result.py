"""What `tighten` returns: a value with its witness."""

import contextlib
import dataclasses
import math
import numbers
import os
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._core import (
    Figure,
    Foreign,
    compiled,
    float64,
    is_floating,
    names_of,
    number,
    one_trace,
    outside_mesh,
    statement,
    storage,
    to_numpy,
)
from ..bounds import (
    ABSOLUTE_GAP,
    EXPECTED_GAP,
    Bound,
    Form,
    MonteCarloForm,
    Params,
    Problem,
    WithPrior,
    bind,
    read_params,
)
from ._placement import Placement, suitable_device

# The fraction by which a value may differ on another machine. Roots magnify float64's rounding.
_ROUNDING = 1e-6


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
        one_sided, reads_loss: on a :class:`TrainingProblem`, whether only E gen is bounded and not
            its size, and whether the bound uses the loss itself and not only its range. Else None.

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
    one_sided: bool | None = None
    reads_loss: bool | None = None
    # The term of each of those draws, from which the value follows on any machine.
    _terms: np.ndarray | str | None = None
    # As in `Figure`.
    _parts: dict | None = None

    @property
    def prior(self) -> Any:
        """The law that ignores the data, at which the bound ends; None if it has none."""
        return self._from_form("prior")

    def couplings(self) -> np.ndarray:
        """The couplings [K, S, W, W] that lead from the posterior to the prior.

        Only finite problems have them. They are built on request, up to 5e8 entries.
        """
        return self._from_form("couplings")

    def shares(self) -> Any:
        """Each level's part of the value, from the posterior to the prior.

        On a :class:`TrainingProblem` they are means over the runs that report, and a confidence
        bound lies above their sum. A chain's first entry is then the step from the weights to the
        finest level. :class:`Wasserstein` has a part for each row of the data, in a pandas Series
        if the rows have labels.
        """
        if self._parts is None:
            return self._from_form("shares")
        if (labels := self._parts.get("labels")) is None:
            return self._parts["shares"].copy()
        import pandas as pd

        if isinstance(index := labels, tuple):
            # A file keeps dates as text, and no names. A problem from `like` has the index itself.
            own = getattr(self.problem, "_index", None)
            same = own and names_of(pd.Series(0, own.value)) == labels
            index = own.value if own and same else pd.Index(list(labels))
        return pd.Series(self._parts["shares"], index, name="share", copy=True)

    def nats(self) -> np.ndarray:
        """The information that each level of a chain on weights holds, from the finest on."""
        if self._parts is None or "nats" not in self._parts:
            raise ValueError("only a bound on the weights of a TrainingProblem has nats")
        return self._parts["nats"].copy()

    def verify(self) -> float:
        """The value, computed again from the problem and the witness.

        Raises ValueError if the result claims more than the witness shows: in its value, kind,
        delta, standard error, target, sides or assumptions. A value from random draws must follow
        from the terms that it keeps, and the draws must give those again, within the rounding of
        another machine.
        """
        with self._computing():
            form, params = self._form(), read_params(self.params)
            form.check(params)

            def certify(pad: bool) -> Figure:
                placement = Placement(form, pad=pad)
                placed = placement.params(to_numpy(params), np.float64)
                if not isinstance(exact := placement.form(np.float64), MonteCarloForm):
                    return exact.certify(placed, self._key)
                claimed = Figure(self.value, self.kind, self.standard_error, terms=self._terms)
                return exact.recheck(placed, self._key, claimed)

            figure = certify(padded := bool(form.settings().padded))
            # Padding adds to the rounding margin, so a value found without it is checked without.
            if padded and not _covers(self.value, figure.value):
                figure = certify(False)
        value = math.inf if math.isnan(figure.value) else figure.value
        shown = dataclasses.asdict(figure) | {"value": value} | form.scope()._asdict()
        del shown["terms"], shown["parts"]
        for name in shown:
            if not _follows(
                name, getattr(self, name), shown[name], drawn=isinstance(form, MonteCarloForm)
            ):
                raise ValueError(
                    f"{name} is {getattr(self, name)!r}, but its witness gives {shown[name]!r}"
                )
        return value

    def save(self, path: str | os.PathLike) -> None:
        """Write the problem, the witness and the value to one .npz, for :func:`load`."""
        storage.write(path, self._for_saving())

    def _for_saving(self) -> "Result":
        parts = self._parts
        if parts and hasattr(parts.get("labels"), "to_series"):
            parts = parts | {"labels": names_of(parts["labels"].to_series())}
        bound = (
            self.bound if isinstance(self.bound, Foreign) else self.bound._for_saving(self.params)
        )
        return dataclasses.replace(self, bound=bound, _parts=parts)

    @property
    def _from_range(self) -> float:
        known = isinstance(self.problem, Problem)
        return self.problem._from_range(self.target) if known else math.inf

    @property
    def _vacuous(self) -> bool:
        """Whether the loss's range alone gives as much."""
        return self._from_range < math.inf and self.value >= self._from_range

    def __repr__(self) -> str:
        meaning = getattr(self.problem, "_meaning", "")
        claim = statement(self, self.target, of_bound=True) + (meaning and f", {meaning}")
        name = self.bound.name if isinstance(self.bound, Foreign) else self.bound._name()
        sides = {True: "one-sided", False: "two-sided", None: ""}[self.one_sided]
        loss = {True: "reads the loss", False: "any loss in the range", None: ""}[self.reads_loss]
        search = f"{self.status} after {self.steps} steps" if self.steps else self.status
        trivial = number(Figure(self._from_range))
        vacuous = f"vacuous: the loss's range gives {trivial}" * self._vacuous
        notes = filter(None, (vacuous, ", ".join(filter(None, (sides, loss))), search))
        return f"<Result of {name}: {claim} ({'; '.join(notes)})>"

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        problems = [self.problem] if isinstance(self.problem, Problem) else []
        with suitable_device([self.bound], problems, None), one_trace(), outside_mesh(), float64():
            yield

    def _form(self) -> Form:
        for part in (self.bound, self.problem, *jax.tree.leaves(self.params)):
            if isinstance(part, Foreign):
                raise ValueError(f"a file cannot hold your {part.name}: load it with like=")
        return bind(self.bound, self.problem)

    def _from_form(self, method: str) -> Any:
        with self._computing():
            placement = Placement(self._form(), pad=False)
            params = placement.params(read_params(self.params), np.float64)
            return to_numpy(_call(placement.form(np.float64), method, params))

    @staticmethod
    def _restore(fields: dict[str, Any], like: Any) -> dict[str, Any]:
        for name, kind in (("bound", Bound), ("problem", Problem)):
            template = getattr(like, name) if isinstance(like, Result) else like
            template = template.bound if isinstance(template, WithPrior) else template
            if isinstance(fields[name], Foreign) and isinstance(template, kind):
                fields[name] = fields[name].fill(template)
        fields["params"] = _restored(fields["params"], fields["bound"], fields["problem"])
        return fields


def _restored(params: Params, bound: Any, problem: Any) -> Params:
    """Parameters in a user's own containers, which take their structure from the bound."""
    if isinstance(bound, WithPrior) and isinstance(params, dict) and "prior" in params:
        # The learnt arrays are stored in the order of the family's.
        family = jax.tree.structure(eqx.filter(bound.family, is_floating))
        stored = (getattr(x, "arrays", x) for x in jax.tree.leaves(params["prior"]))
        params = params | {"prior": jax.tree.unflatten(family, jax.tree.leaves([*stored]))}
    if not any(isinstance(leaf, Foreign) for leaf in jax.tree.leaves(params)):
        return params
    if any(isinstance(x, Foreign) for x in (bound, getattr(bound, "bound", None), problem)):
        return params

    def fill(stored: Any, template: Any) -> Any:
        return stored.fill(template) if isinstance(stored, Foreign) else stored

    with float64():
        return jax.tree.map(fill, params, to_numpy(read_params(bound.init(problem))))


def _follows(name: str, claimed: Any, shown: Any, *, drawn: bool) -> bool:
    """Whether one part of a claim is what the witness shows, or is weaker."""
    match name:
        case "value":
            # A lower value from other draws than the stated ones supports nothing.
            repeats = not drawn or _covers(shown, claimed)
            return _covers(claimed, shown) and repeats
        case "standard_error":
            return shown is None or math.isnan(shown) or _covers(claimed, shown)
        case "delta" if shown is not None and isinstance(claimed, numbers.Real):
            return shown <= claimed < 1
        case "target" if shown == ABSOLUTE_GAP:
            return claimed in (ABSOLUTE_GAP, EXPECTED_GAP)
        case "assumptions" if isinstance(claimed, str) and isinstance(shown, str):
            return set(shown.split("; ")) - {""} <= set(claimed.split("; "))
    return claimed == shown


def _covers(claimed: Any, shown: Any) -> bool:
    if not (isinstance(claimed, numbers.Real) and isinstance(shown, numbers.Real)):
        return False
    return float(shown) <= float(claimed) + _ROUNDING * abs(float(claimed))


@compiled
def _call(form: Form, method: str, params: Params) -> Any:
    return getattr(form, method)(params)
