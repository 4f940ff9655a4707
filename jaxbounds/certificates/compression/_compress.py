"""`certify_compression`: one fixed predictor from any learner, certified with no hold-out set."""

from typing import Any

import numpy as np

from ..._core import (
    columns_of,
    common_index,
    names_of,
    one_trace,
    progress_bar,
    read_delta,
    read_flag,
)
from .._independence import Copies, check_unscaled
from ._compression import Compression, picker_of
from ._learner import PAIRWISE, Unfitted, quietly, read_learner
from ._rows import read_rows
from ._stopping import best_stop


@one_trace()
def certify_compression(
    fit: Any,
    x: Any,
    y: Any,
    *,
    delta: float = 0.05,
    tolerance: float | None = None,
    copies: Copies = None,
    pretrained: bool = False,
    progress: bool | None = None,
) -> Compression:
    """Fit any learner on a few rows that it picks, and bound that predictor's chance of error.

    This is Pick-to-Learn (Paccagnan, Campi and Garatti, 2023). Each round fits on the k rows picked
    so far, and adds the 1 + k // 32 worst of the other rows that the fit gets wrong, until there
    are none. The bound, from Campi and Garatti (2023), is a little over the share that was picked.
    A thousand picks take about 130 fits.

    On noisy labels it is better to stop early, and count the rows that are still wrong as picked.
    If such a stop has a lower bound, a second pass picks the rows that are nearest to right, since
    the worst are then the mislabelled ones. The first pass's natural end gets half of delta, and is
    kept unless another stop is lower by a fifth. Those, one every fourth round, share the other
    half. Past 2000 picks, a pass that has stopped gaining is given up. Ctrl-C returns the best stop
    so far, or a value of 1.

    While the picked rows have one class the predictor is that constant, and while the learner
    fails on so few rows, every row is wrong. Its warnings are hidden.

    Args:
        fit: A scikit-learn estimator or pipeline, which is cloned, and seeded where it has no
            seed. Or a function ``fit(x, y)`` of NumPy arrays, in any framework, that returns a
            function from rows to labels or to scores, with a column for each class in the y that
            it was given, sorted. It must be repeatable, and must not have seen the rows in any
            other way: put a scaler inside it.
        x: The features of i.i.d. examples: numbers, text, dates or a data frame of any library that
            narwhals reads. An estimator is given rows of that same kind.
        y: Their labels, or their targets for regression. If both x and y have an index, they are
            matched by it.
        delta: The probability that the bound fails.
        tolerance: For regression: the bound is on the chance that any entry of an output misses
            its target by more than this.
        copies: Needed if over 1% of the rows repeat the features or the index of others:
            "independent" if that is by chance, or "merge" to keep one of each.
        pretrained: Your word that what the learner holds of an earlier training, such as a frozen
            estimator, was made without these rows. Otherwise such a learner is refused.
        progress: Whether to show a bar; by default only after five seconds.

    Raises:
        ValueError: If two fits on the same rows differ, also with a fit on other rows between them,
            or if a row's score depends on other rows.

    Example:
        >>> def line(x, y):
        ...     return np.poly1d(np.polyfit(x, y, 1))
        >>> rng = np.random.default_rng(0)
        >>> x = rng.random(2000)
        >>> y = 2 * x + rng.uniform(-0.1, 0.1, 2000)
        >>> jb.pacbayes.certify_compression(line, x, y, tolerance=0.12).value < 0.02
        True
    """
    delta, pretrained = read_delta(delta), read_flag(pretrained, "pretrained")
    learner = read_learner(fit, tolerance, pretrained)
    rows = read_rows(x, y, learner.is_estimator, learner.tolerance is not None)
    _check_own_features(rows.matrix)
    picker = picker_of(learner, rows, common_index(x, y), copies)
    with quietly(), progress_bar(0, "picking", progress) as bar:
        stop, interrupted = best_stop(picker, delta, bar)
    state, names, witness = stop.state, names_of(x, y), stop.witness
    picked = picker.positions[np.append(state.picked, state.left)]
    rows, predictor = picker.rows.take(picked), state.predictor
    return Compression(
        value=stop.value,
        delta=delta,
        n=len(picker),
        picked=picked,
        labels=names and tuple(names[position] for position in picked),
        order=state.order,
        empirical_risk=float(state.wrong.mean()),
        tolerance=learner.tolerance,
        learner=learner.name,
        interrupted=interrupted,
        copies=copies,
        pretrained=pretrained,
        _sizes=state.sizes,
        _x=rows.x,
        _y=rows.y,
        _columns=columns_of(x),
        _witness=witness,
        _learner=learner,
        _latest=None if isinstance(predictor, Unfitted) else witness and (predictor, witness[1]),
    )


def _check_own_features(matrix: np.ndarray) -> None:
    """Raise if the features are seen to have been computed from all the rows."""
    check_unscaled([matrix])
    if matrix.dtype.kind in "iuf" and matrix.shape[0] == matrix.shape[1] > 3:
        corner = matrix[:256, :256]
        # One-hot rows make a symmetric matrix too.
        if np.allclose(corner, corner.T) and (corner != np.diag(corner.diagonal())).any():
            raise ValueError(f"x is a matrix of kernel values or distances, but {PAIRWISE}")
