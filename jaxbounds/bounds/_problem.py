"""What every kind of problem offers to the bounds, to `tighten` and to `compare`."""

from typing import Any, ClassVar, Self

import equinox as eqx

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

    def true_gap(self, *, absolute: bool = False) -> Any:
        """The exact E gen, or with `absolute` the exact E abs(gen)."""
        raise ValueError(f"a {type(self).__name__} does not know its true gap")

    def per_sample(self) -> "Problem":
        """The same gap seen through one sample: a problem with n = 1."""
        raise ValueError(f"a {type(self).__name__} has no per-sample view")

    def _truth(self, target: str, key: Any) -> tuple[float, float | None]:
        """What a bound on `target` is set beside, and its standard error if it is an estimate."""
        if target not in ("E gen", "E|gen|"):
            raise ValueError(f"a {type(self).__name__} does not know its {target}")
        return float(self.true_gap(absolute=target == "E|gen|")), None

    def _scenarios(self) -> int:
        """The length of the leading axis that a mesh divides, or 0 if there is none."""
        return 0

    def _sharded(self, mesh: Any) -> Self:
        """The same problem, made ready to be spread over the mesh."""
        return self

    def _valid(self) -> Flag:
        """Checks the leaves again, since a transform or `tree_at` bypasses the constructor."""
        return True

    def _for_certificate(self) -> Self:
        """The concrete problem in NumPy float64, with any float32 rounding paid for."""
        return self

    def _without_truth(self) -> Self:
        """The problem as a bound sees it."""
        return self
