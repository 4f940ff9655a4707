"""Telling which kind of learner a user has passed, and reading it with its data."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core import (
    is_pandas,
    is_torch_module,
    names_of,
    read_count,
    read_range,
    refuse_above,
    replace,
    tracing,
)
from ..descent import GradientDescent
from ..finite import RiskLearner
from ..fitting import check_fit, is_estimator, parameters_of, quietly, read_fit
from ..montecarlo import Law, Opaque, Range, check_function, entries
from ._descending import DescentSetup
from ._direct import FunctionSetup, TableSetup, read_loss_rows, table_range
from ._outside import FitSetup, OffsetFit
from ._setup import Setup, Sizes
from ._simulate import bytes_for
from ._stored import StoredSetup, origin_for, read_losses

# A run numbers its random words in 32 bits.
_LARGEST_N = 2**26
# A function with one of these in its parameters' names is a JAX learner.
_JAX_WORDS = ("key", "rng"), ("rows", "data", "sample", "batch")


class Reading(NamedTuple):
    setup: Setup
    law: Any
    # How many rows of data there are, and their labels. A sampler has neither.
    rows: int | None
    labels: Any


def kind_of(learner: Any, returns: str) -> type[Setup]:
    if isinstance(learner, GradientDescent | RiskLearner):
        return DescentSetup if isinstance(learner, GradientDescent) else TableSetup
    return {"predictor": FitSetup, "losses": StoredSetup}.get(returns, FunctionSetup)


def check_split(n: int, rows: int) -> None:
    if n >= rows:
        raise ValueError(
            f"n = {n} leaves none of the {rows} rows of data to test on: lower n. If the rows are "
            "all the outcomes of a law, pass replace=True. To certify a model that is trained on "
            "all your rows, see jb.pacbayes.certify_run"
        )


class Request(NamedTuple):
    """The arguments of a problem that every kind of learner reads."""

    n: int
    loss_range: Range | None
    loss: Any = None
    replace: bool = False
    returns: str | None = None
    pretrained: bool = False

    @classmethod
    def of(cls, n: Any, loss_range: Any, loss: Any = None, *rest: Any) -> "Request":
        n = read_count(n, "n")
        if loss is not None:
            check_function(loss, "loss", "loss(weights, example)")
        loss_range = None if loss_range is None else read_range(loss_range, bounded=False)
        return cls(n, loss_range, loss, *rest)

    def read(self, data: Any, learner: Any) -> Reading:
        """A function is told by its parameters' names, and failing that by how it can be called."""
        first, second, *_ = (*(name.lower() for name in parameters_of(learner)), "", "")
        is_pair = isinstance(data, tuple | list) and len(data) == 2
        says_fit = first.startswith("x") and second.startswith("y")
        says_jax = any(word in first for word in _JAX_WORDS[0]) or second in _JAX_WORDS[1]
        is_foreign = is_estimator(learner) or is_torch_module(learner)
        if is_foreign or self.returns == "predictor" or (says_fit and is_pair and not self.returns):
            return self._outside(data, learner)
        try:
            return self._in_jax(data, learner)
        except ValueError as error:
            if says_jax or not (says_fit or (is_pair and callable(learner) and not self.returns)):
                raise
            try:
                return self._outside(data, learner)
            except Exception as other:
                raise ValueError(
                    f"as a JAX function learner(key, rows): {error}\n"
                    f"As a function fit(x, y): {other}"
                ) from other

    def stored(self, table: Any, trained: Any) -> Reading:
        law, labels = read_losses(table, self.n, trained, self.loss_range)
        runs, rows = law.rows["losses"].shape
        return Reading(self._setup(None, "losses", Sizes(runs, 0, 1), True), law, rows, labels)

    def _in_jax(self, data: Any, learner: Any) -> Reading:
        built_in, loss_range = isinstance(learner, GradientDescent | RiskLearner), self.loss_range
        if built_in and self.returns is not None:
            raise ValueError("returns describes a learner that is a function: leave it out")
        if self.pretrained:
            raise ValueError("pretrained describes a learner outside JAX: leave it out")
        if is_table := isinstance(learner, RiskLearner):
            if self.loss is not None:
                raise ValueError("Gibbs and ERM read their losses from data: leave loss out")
            law, loss_range = read_loss_rows(data, loss_range)
            learner = learner._in_order_of(names_of(data, axis=1), "the columns of data")
        else:
            law = Law.of(data)
        rows = None if law.sampler else len(law)
        if rows and not self.replace:
            check_split(self.n, rows)
        request = self._replace(loss_range=loss_range, replace=self.replace or rows is None)
        sizes, wide = Sizes(0, 0, entries(law.example())), is_table and rows is not None
        setup = request._setup(learner if built_in else Opaque(learner), "weights", sizes, wide)
        bytes_for(setup, 1)
        refuse_above(self.n, _LARGEST_N, "the examples of a sample", "lower n")
        bytes_for(setup := setup.checked(law, self.returns), 2)
        if not built_in and setup.rows_are_losses and rows:
            setup = replace(setup, loss_range=table_range(law.rows, loss_range))
        parts = jax.tree.leaves(data, is_leaf=lambda x: isinstance(x, list) and len(x) > 16)
        return Reading(setup, law, rows, next((x.index for x in parts if is_pandas(x)), None))

    def _outside(self, data: Any, learner: Any) -> Reading:
        rows, fit = read_fit(data, learner, self.loss, self.returns, self.pretrained)
        if self.replace or self.n >= len(rows):
            raise ValueError(
                f"a learner outside JAX trains on n distinct rows of the {len(rows)}, and is "
                "tested on the rest: pass a lower n, and leave out replace=True"
            )
        loss_range = self.loss_range or ((0.0, 1.0) if self.loss is None else None)
        with tracing.eval_context(), quietly():
            origin = origin_for(loss_range, check_fit(fit, rows, self.n))
        learner, sizes = Opaque(OffsetFit(fit, origin)), Sizes(0, 0, math.prod(rows.x.shape[1:]))
        setup = self._replace(loss_range=loss_range)._setup(learner, "predictor", sizes)
        return Reading(setup, rows, len(rows), rows.index)

    def _setup(self, learner: Any, returns: str, sizes: Sizes, wide: bool = False) -> Setup:
        return kind_of(learner, returns)(
            learner,
            self.n,
            None if self.loss is None else Opaque(self.loss),
            self.loss_range,
            self.replace,
            wide or jnp.result_type(float) == np.float64,
            sizes,
            returns,
            rows_are_losses=False,
            convolves=False,
        )
