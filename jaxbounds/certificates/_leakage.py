"""Many runs on one data set, each with a steered twin for each row that it leaves out."""

import math
from typing import Any

import numpy as np
from jaxtyping import Array
from scipy import special

from .._core import (
    aligned,
    one_trace,
    read_count,
    read_delta,
    read_flag,
    read_rows,
    refuse_memory,
    require,
    under_trace,
)
from ..descent import (
    OVERFLOW,
    GradientDescent,
    WithoutRows,
    check_noisy,
    check_run,
    run_with_twins,
)
from ..montecarlo import upper_mean
from ._accountant import account, why_no_accountant
from ._leakage_record import Leakage

# For so many runs that report there is one more, a pilot, on which each row's e is chosen.
_PER_PILOT = 40


@one_trace()
def leakage(
    learner: GradientDescent,
    data: Any,
    *,
    rows: Any = None,
    runs: int = 200,
    delta: float = 0.05,
    false_positive_rate: float = 0.01,
    key: Array | int = 0,
    gain_steps: int = 0,
    pretrained: bool = False,
    progress: bool | None = None,
) -> Leakage:
    """Bound how well any test can tell, from the last weights, whether a row was trained on.

    The test may know the learner and all the other rows, but not the noise: the key that trained
    the released weights must be random and secret. For each row a twin trains without it, on the
    same noise, and is pushed into the run's weights at the cost of a log ratio L. For e >= 0::

        true positive rate  <=  exp(e) * false positive rate + E (1 - exp(e - L))_+

    At e = 0 that bounds the *advantage*, the true less the false positive rate. The means are over
    runs, and all the confidence bounds hold together with probability 1 - delta. Each row's e is
    chosen on a few other runs. **This is not differential privacy**: it holds for this data set
    only, and the figures themselves depend on the data. For DP-SGD with Poisson batches it takes
    the smaller of its own figure and an accountant's, if the ``privacy`` extra is installed.
    With Poisson batches, or DP-SGD on full batches, the number of rows is taken to be public.

    Args:
        learner: a :class:`~jaxbounds.learners.GradientDescent` with noise.
        data: an array, or a tuple or dict of arrays, with a row for each example.
        rows: positions, a boolean mask, or pandas labels. Integers are positions unless they come
            as a pandas Index. By default all. The work is that of training `runs` times for each.
        runs: the independent runs.
        delta: the probability that any of the bounds fails.
        false_positive_rate: where the true positive rate is bounded.
        key: a JAX random key or a seed.
        gain_steps: the steps of a search for gains, on a run that does not report. With 0 a
            difference is spread evenly over the steps left.
        pretrained: your word that weights which `init` does not draw from its key were made
            without these rows. Otherwise they are refused, unless they are constant.
        progress: whether to show a progress bar. By default one appears after five seconds.

    >>> learner = jb.learners.GradientDescent.from_step(
    ...     lambda key: 0.0, lambda w, batch: batch.mean(), steps=1, noise=0.5
    ... )
    >>> leak = jb.leakage(learner, [0.0] * 9 + [10.0], rows=[1, 9], runs=2000)
    >>> leak.advantage.round(1).tolist()
    [0.1, 0.7]
    """
    _check_learner(learner)
    runs, gain_steps = read_count(runs, "runs"), read_count(gain_steps, "gain_steps", 0)
    delta, rate = read_delta(delta), read_delta(false_positive_rate, "false_positive_rate")
    examples, pretrained = read_rows(data=data), read_flag(pretrained, "pretrained")
    n, index = len(examples), examples.index
    check_run(learner, examples.data, twins=1, pretrained=pretrained)
    require(n > 1, "data must have two rows or more, so that one can be left out")
    chosen, pilot = _read_positions(rows, n, index), -(-runs // _PER_PILOT)
    refuse_memory(48 * runs * (1 + len(chosen)), "a term for each run and row", "lower runs")
    options = {"runs": pilot + runs, "gain_steps": gain_steps, "progress": progress}
    ran = run_with_twins(learner, examples.data, WithoutRows(np.int32(chosen)), key=key, **options)
    # Each row has two bounds.
    level = delta / (2 * len(chosen))
    found = [
        _bounds(ratio[pilot:], divergence[:pilot], rate, level)
        for ratio, divergence in zip(ran.log_ratio.T, ran.divergence.T, strict=True)
    ]
    missing = why_no_accountant(learner)
    return Leakage(
        chosen,
        None if index is None else index[chosen],
        *np.transpose(found),
        accountant=None if missing else account(learner, n, rate),
        false_positive_rate=rate,
        delta=delta,
        runs=runs,
        neighbour=_neighbour(learner, n),
        pretrained=pretrained,
        steered=not learner.whole_path,
        _no_accountant=missing,
    )


def _bounds(ratios: np.ndarray, pilot: np.ndarray, rate: float, delta: float) -> tuple[float, ...]:
    """One row's bounds on the advantage and the true positive rate, and the first one's mean."""
    # Given its mean part m, L is about normal with the variance 2 m. That only guides the choice.
    normal = special.ndtri((np.arange(200) + 0.5) / 200)
    likely = (pilot[:16, None] + np.sqrt(2 * pilot[:16, None]) * normal).ravel()
    epsilons = np.linspace(0, -math.log(rate), 50)
    guesses = _excess(likely, epsilons[:, None])
    margins = guesses.std(1) * math.sqrt(-2 * math.log(delta) / len(ratios))
    epsilon = epsilons[np.argmin(np.exp(epsilons) * rate + guesses.mean(1) + margins)]
    advantage, beyond = (upper_mean(_excess(ratios, e), 1.0, delta) for e in (0.0, epsilon))
    # A twin shares the run's Poisson batches, and so their cut, which the row may have caused.
    advantage += 2 * OVERFLOW
    hits = min(math.exp(epsilon) * (rate + OVERFLOW) + beyond + OVERFLOW, rate + advantage)
    return min(advantage, 1.0), min(hits, 1.0), float(_excess(ratios, 0.0).mean())


def _excess(ratios: np.ndarray, epsilon: Any) -> np.ndarray:
    return -np.expm1(np.minimum(epsilon - ratios, 0))


def _neighbour(learner: GradientDescent, n: int) -> str:
    public = "so the number of rows is taken to be public"
    if learner.sampling == "poisson":
        return f"the row is never drawn, and the rate and the divisor of a batch stay, {public}"
    if learner.noise_multiplier is not None and learner.batch_size in (None, n):
        return f"the full batch's noisy sum is still divided by {n}, {public}"
    return "the learner trains on the other rows, as `train` would"


def _check_learner(learner: Any) -> None:
    check_noisy(learner)
    if under_trace(learner):
        raise ValueError("leakage cannot run under jit, vmap or grad")
    if learner.noise_multiplier is not None and learner._own_sizes:
        raise ValueError(
            "this learner is from a saved result, and its noise grows in an epoch's short last "
            "batch, which gives the number of rows away: build the GradientDescent again"
        )


def _read_positions(rows: Any, n: int, index: Any) -> np.ndarray:
    if rows is None:
        return np.arange(n)
    given = np.atleast_1d(aligned(rows, index, "rows", "data") if _is_mask(rows) else rows)
    is_index = hasattr(rows, "get_indexer")
    if given.dtype == bool:
        if given.shape != (n,):
            raise ValueError(f"a mask in rows must have {n} entries, but has shape {given.shape}")
        given = np.flatnonzero(given)
    elif index is not None and given.size and (is_index or given.dtype.kind not in "iu"):
        wanted = rows if is_index or isinstance(rows, list) else given
        given = index.get_indexer_for(wanted)
        if (given < 0).any():
            raise ValueError(f"rows holds labels that are not in the index of data: {rows!r:.60}")
    if not (given.size and given.ndim == 1 and given.dtype.kind in "iu"):
        raise ValueError(f"rows must list one or more positions or labels, but is {rows!r:.60}")
    if given.min() < -n or given.max() >= n:
        raise ValueError(
            f"rows must be positions from 0 to {n - 1}, but runs from {given.min()} to "
            f"{given.max()}: pass labels as a pandas Index"
        )
    return given.astype(np.int64) % n


def _is_mask(rows: Any) -> bool:
    return np.asarray(rows).dtype == bool
