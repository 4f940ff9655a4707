"""What every kind of problem offers to the bounds, to `tighten` and to `compare`.

A new kind overrides the hooks whose defaults do not suit it. They are called in this order:

1. `_for_certificate`, first of all in `tighten` and `compare`, on a concrete problem. What it
   returns is searched on, reported on and saved. A second call must change nothing.
2. `_valid`, when a form is built on a concrete problem, where it raises ValueError; and again in
   the compiled bound, where it returns a traced flag and a false one makes the value +inf.
3. `_without_truth`, whose result is all that a form is given.
4. `_refuse_fit_from`, where parameters come from a search on another problem.
5. `_scenarios` and `_sharded`, only if the caller gave a mesh.
6. `_least_gap`, when the value of one of the library's bounds is reported.
7. `_truth`, by `compare`, once for each target of its rows. A ValueError leaves that truth out.

`compare` lists the per-sample rows for a kind that overrides `per_sample`.
"""

import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np

from .._core import Flag


class Problem(eqx.Module):
    """A learner together with the law of its data. All array leaves are floating.

    This is the base of every kind of problem. Each is a pytree, which `jit` and `grad` take.

    >>> isinstance(jb.examples.circle(), jb.Problem)
    True
    """

    # Whether a function of the problem is a mean over draws, which a search may have seen.
    _monte_carlo: ClassVar[bool] = False
    # Whether `compare` lists only the rows that name this kind in their `only`.
    _own_rows: ClassVar[bool] = False

    @property
    def _threaded(self) -> bool:
        """Whether `compare` may run its rows in threads of its own."""
        return True

    # What `per_sample` advises, for a kind that has no such view.
    _per_sample_hint: ClassVar[str] = ""

    @property
    def _meaning(self) -> str:
        """Which gap the bounds are about, if the kind leaves a doubt, to follow a claim."""
        return ""

    @property
    def _loss_width(self) -> float:
        """The length of the loss's range, or inf if the concrete problem does not know one."""
        return math.inf

    def _from_range(self, target: str) -> float:
        """The bound on `target` that the loss's range alone gives."""
        return self._loss_width if target in ("E gen", "E|gen|") else math.inf

    def true_gap(self, *, absolute: bool = False) -> Any:
        """The exact E gen, or with `absolute` the exact E abs(gen)."""
        raise ValueError(f"a {type(self).__name__} does not know its true gap")

    def per_sample(self) -> "Problem":
        """The same gap seen through one sample: a problem with n = 1."""
        raise ValueError(f"a {type(self).__name__} has no per-sample view{self._per_sample_hint}")

    def _truth(self, target: str, key: Any) -> tuple[float, float | None]:
        """What a bound on `target` is set beside, and its standard error if it is an estimate."""
        if target not in ("E gen", "E|gen|"):
            raise ValueError(f"a {type(self).__name__} does not know its {target}")
        return float(self.true_gap(absolute=target == "E|gen|")), None

    def _least_gap(self) -> float:
        """What E gen is at least, by gaps that the user gave and that nothing else has checked."""
        return -math.inf

    def _risks(self, key: Any) -> tuple[Any, Any] | None:
        """Estimates of the training risk and of the test risk, if the problem can give them."""
        return None

    def _for_estimates(self) -> Self:
        """The problem with estimates asked for, if its bounds are confidence bounds on a mean."""
        return self

    def _entries(self) -> float:
        """The size by which a device is chosen. Runs of a user's code may cost any amount."""
        return math.inf if self._monte_carlo else sum(map(np.size, jax.tree.leaves(self)))

    def _scenarios(self) -> int:
        """The length of the leading axis that a mesh divides, or 0 if there is none."""
        return 0

    def _padded(self, scenarios: int) -> Self:
        """The same problem, filled to so many scenarios with ones of no weight."""
        return self

    def _sharded(self, mesh: Any) -> Self:
        """The same problem, made ready to be spread over the mesh."""
        return self

    def _valid(self) -> Flag:
        """Checks the leaves again, since a transform or `tree_at` bypasses the constructor."""
        return True

    def _for_certificate(self) -> Self:
        """The concrete problem in NumPy float64, with any float32 rounding paid for."""
        return self

    def _refuse_fit_from(self, other: Any, name: str) -> None:
        """Raise if a search on `other`, from the argument `name`, saw the rows that report."""

    def _without_truth(self) -> Self:
        """The problem as a bound sees it."""
        return self


def check_problem(problem: Any) -> None:
    if not isinstance(problem, Problem):
        raise ValueError(f"problem must be a jaxbounds problem, but is {problem!r:.60}")
