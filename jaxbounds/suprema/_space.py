"""A finite metric space, and what is assumed of the process on it."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._core import (
    Columns,
    Flag,
    Labels,
    Values,
    check_distances,
    check_finite,
    check_nonnegative,
    check_shape,
    eps,
    is_traced,
    names_of,
    namespace,
    read,
    read64,
    refuse_above,
    replace,
    require,
    round_up,
    storable,
    tiny,
    to_numpy,
)
from ..bounds import Problem
from ..measures import (
    euclidean_distances,
    in_one_order,
    or_nan,
    raise_subnormal,
    read_points,
    read_translated,
    root,
)
from ._gaussian import DRAWS, centred_gram, gram_of, simulate

SUPREMUM = "E sup"
MAX_POINTS = 5000
# How negative an eigenvalue may be, against the largest: enough for a float32 Gram matrix.
_INDEFINITE = 1e-5
_NOT_EUCLIDEAN = "metric is not that of a Gaussian process: it must be Euclidean distances"
_NOT_COVARIANCE = "covariance must be positive semidefinite"


@storable("MetricSpace")
class MetricSpace(Problem):
    """N points that index a centred process X, with the scales of its increments.

    By default `metric` holds MGF scales, which for a Gaussian process are the standard deviations
    of the increments. With `p` it holds Orlicz norms, as in Chu and Raginsky (2023), equation 18::

        p=None:   log E exp(s (X_u - X_v))  <=  s^2 metric[u, v]^2 / 2     for all real s
        p >= 1:   E exp((|X_u - X_v| / metric[u, v])^p)  <=  2

    The two differ by a constant: a Gaussian's Orlicz norm for p = 2 is sqrt(8/3) times its standard
    deviation. Points may repeat, and the triangle inequality is not needed. There may be up to
    5000 points. pandas arguments are matched by their labels, and so is a bound's `law`.

    Args:
        metric: the scales of the increments, shape [N, N].
        p: the Orlicz order, a concrete number.
        scales: the scale of each X_t itself, in the same sense; shape [N] or one number.
        gaussian: whether X is Gaussian and `metric` is exactly its canonical metric. An average
            of increments then has a known law, which :class:`MetricChain` uses.

    >>> jb.suprema.MetricSpace([[0, 2], [2, 0]]).metric.shape
    (2, 2)
    """

    metric: Values
    scales: Values | None
    p: float | None = eqx.field(static=True)
    gaussian: bool = eqx.field(static=True)
    _labels: Labels = eqx.field(default=None, static=True, repr=False)

    def __init__(
        self,
        metric: ArrayLike,
        *,
        p: float | None = None,
        scales: ArrayLike | None = None,
        gaussian: bool = False,
    ) -> None:
        metric, scales = in_one_order(metric=(metric, 0, 1), scales=(scales, 0))
        distances = _no_subnormals(read64(metric, "metric", 2))
        _refuse_many(len(distances))
        valid = check_distances(distances, "metric")
        xp = namespace(distances)
        distances = xp.maximum(distances, distances.T) * ~np.eye(len(distances), dtype=bool)
        if gaussian:
            valid &= _check_semidefinite(gram_of(distances), _NOT_EUCLIDEAN)
        own = None if scales is None else _no_subnormals(read64(scales, "scales"))
        if own is not None:
            own = own + np.zeros(len(distances), own.dtype) if own.ndim == 0 else own
            check_shape(own, distances.shape[:1], "scales", "one for each point")
            valid &= check_nonnegative(own, "scales")
        self.metric, self.scales = or_nan(valid, distances), own
        self.p, self.gaussian = _read_order(p, gaussian), bool(gaussian)
        self._labels = names_of(metric, Columns(metric)) or names_of(scales)

    @classmethod
    def from_points(
        cls, points: ArrayLike, *, p: float | None = None, gaussian: bool = False
    ) -> "MetricSpace":
        """The space whose metric is the Euclidean distance between `points`.

        Args:
            points: shape [N, D], or [N] for points on a line.
            p: the Orlicz order, as in the constructor.
            gaussian: whether X_t = <points[t], G> for a standard normal G. Without it the bounds
                hold for every G with log E exp(<a, G>) <= abs(a)^2 / 2, such as random signs.

        >>> jb.suprema.MetricSpace.from_points([[0, 0], [3, 4]]).metric.round(9).tolist()
        [[0.0, 5.0], [5.0, 0.0]]
        """
        rows = read_points(points, "points")
        _refuse_many(len(rows))
        valid, moved = check_finite(rows, "points"), read_translated(points, "points")
        return replace(
            object.__new__(cls),
            metric=or_nan(valid, _distances(moved, moved)),
            scales=_distances(rows, 0 * rows[:1])[:, 0] if gaussian else None,
            p=_read_order(p, gaussian),
            gaussian=bool(gaussian),
            _labels=names_of(points),
        )

    @classmethod
    def from_covariance(cls, covariance: ArrayLike) -> "MetricSpace":
        """The centred Gaussian process with this covariance, shape [N, N], in its canonical metric.

        >>> space = jb.suprema.MetricSpace.from_covariance([[1, 1], [1, 5]])
        >>> print(f"{space.metric[0, 1]:.3f}", space.gaussian)
        2.000 True
        """
        (covariance,) = in_one_order(covariance=(covariance, 0, 1))
        matrix = read64(covariance, "covariance", 2)
        check_shape(matrix, (len(matrix),) * 2, "covariance", "a square matrix")
        _refuse_many(len(matrix))
        xp, valid = namespace(matrix), check_finite(matrix, "covariance")
        symmetric = abs(matrix - matrix.T) <= 1e-6 * abs(matrix).max()
        valid &= require(symmetric, "covariance must be symmetric")
        matrix = (matrix + matrix.T) / 2
        if is_traced(matrix):
            # A variance may have underflowed, though its root would not.
            matrix += 4 * len(matrix) * tiny(matrix) * np.eye(len(matrix), dtype=matrix.dtype)
        valid &= _check_semidefinite(matrix, _NOT_COVARIANCE)
        # These differences are exact for close points, where the plain three-term sum cancels.
        halves = xp.diagonal(matrix)[:, None] - matrix
        squares = (halves + halves.T) * (1 + 8 * eps(matrix))
        # Beside a large part that all points share, the test above cannot see the increments.
        if is_traced(matrix) or squares.max() < 0.01 * matrix.max():
            noise = 4 * len(matrix) * eps(read(covariance, "covariance")) * matrix.max()
            valid &= _check_semidefinite(centred_gram(squares), _NOT_COVARIANCE, noise)
        metric, scales = or_nan(valid, root(squares)), root(xp.diagonal(matrix))
        fields = {"p": None, "gaussian": True, "_labels": names_of(covariance, Columns(covariance))}
        return replace(object.__new__(cls), metric=metric, scales=scales, **fields)

    def true_gap(self, *, absolute: bool = False) -> Any:
        """Raises ValueError: a metric does not fix the expected supremum."""
        raise ValueError("a MetricSpace has no exact E sup: suprema.monte_carlo estimates it")

    def _truth(self, target: str, key: Any) -> tuple[float, float | None]:
        if target != SUPREMUM or not self.gaussian:
            raise ValueError(f"this MetricSpace does not know its {target}")
        estimate = simulate(self.metric, DRAWS, key)
        return estimate.value, estimate.standard_error

    def _valid(self) -> Flag:
        valid = check_distances(self.metric, "metric")
        return valid if self.scales is None else valid & check_nonnegative(self.scales, "scales")

    @staticmethod
    def _restore(fields: dict[str, Any], like: Any) -> dict[str, Any]:
        _read_order(fields["p"], fields["gaussian"])
        return fields

    def _without_truth(self) -> Self:
        # Forms prepare their tables in NumPy where they can, and rely on a diagonal of exactly 0.
        space = self if is_traced(self) else to_numpy(self)
        off_diagonal = ~np.eye(len(self.metric), dtype=bool)
        return replace(space, metric=_no_subnormals(space.metric) * off_diagonal)

    def _for_certificate(self) -> Self:
        def widen(leaf: np.ndarray) -> np.ndarray:
            return leaf if leaf.dtype == np.float64 else round_up(leaf, 16).astype(np.float64)  # pyright: ignore

        return jax.tree.map(widen, to_numpy(self))


def _check_semidefinite(matrix: Values, message: str, noise: Values = 0) -> Flag:
    if is_traced(matrix):
        spectrum = jnp.linalg.eigvalsh(jax.lax.stop_gradient(matrix))
    else:
        spectrum = np.linalg.eigvalsh(matrix)
    return require(spectrum[0] >= -_INDEFINITE * spectrum[-1] - noise, message)


def _distances(rows: Values, others: Values) -> Values:
    """Euclidean distances, from above."""
    distances = euclidean_distances(rows, others)
    return distances * (1 + (2 + rows.shape[1] ** 0.5) * eps(distances))


def _no_subnormals(sizes: Values) -> Values:
    return raise_subnormal(sizes, tiny(sizes)) if is_traced(sizes) else sizes


def _refuse_many(count: int) -> None:
    refuse_above(count, MAX_POINTS, "the points", "bound the process on a net of them")


def _read_order(p: Any, gaussian: bool) -> float | None:
    if p is None:
        return None
    if is_traced(p):
        raise ValueError("p must be a concrete number: make it a static argument of jit")
    order = float(read(p, "p", 0))
    require(1 <= order < np.inf, f"p must be finite and at least 1, but is {order}")
    require(not gaussian, "a Gaussian process' metric holds MGF scales: leave p out")
    return order
