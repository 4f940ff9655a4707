"""The best of the bounds, and a Monte Carlo figure for a Gaussian process."""

import contextlib
from typing import Any

from jaxtyping import Array

from .._core import is_traced, read_count, read_delta, read_key
from ..optimize import Result, tighten
from ._chain import MetricChain
from ._classical import BallChain, Dudley, MajorizingMeasure, Union
from ._gaussian import DRAWS, Estimate, simulate
from ._space import MetricSpace

# A majorizing measure is searched for only if its start is within this factor of the best bound.
_WITHIN_REACH = 1.5


def expected_supremum(
    metric: Any,
    *,
    p: float | None = None,
    law: Any = None,
    steps: int | None = None,
    progress: bool | None = None,
) -> Result:
    """The least bound on E max_t X_t for a centred process X, with its witness.

    By default `metric` holds MGF scales, such as the standard deviations of Gaussian increments::

        log E exp(s (X_u - X_v))  <=  s^2 metric[u, v]^2 / 2      for all real s

    It tightens :class:`Union`, :class:`Dudley`, and :class:`MetricChain` with one level and with
    four. It evaluates :class:`BallChain` and :class:`MajorizingMeasure`, and tightens them if they
    start within 1.5 times the best. The result's `bound` is the winner. Ctrl-C returns the best so
    far.

    Args:
        metric: the scales of the increments, shape [N, N]; or a :class:`MetricSpace`, which can be
            built from points or a covariance. A space that is known to be Gaussian does better.
        p: take `metric` as Orlicz norms, E exp((abs(X_u - X_v) / metric[u, v])^p) <= 2.
        law: bound E X_tau, for every random point tau of this law; shape [N].
        steps, progress: as in :func:`~jaxbounds.tighten`.

    >>> result = jb.suprema.expected_supremum(1 - np.eye(64))
    >>> print(f"{result.target} <= {result.value:.2f}")
    E sup <= 2.83
    """
    if is_traced(metric, law):
        raise ValueError(
            "expected_supremum cannot run under jit, vmap or grad: "
            "use jb.search with a MetricChain there"
        )
    if isinstance(metric, MetricSpace) and p is not None:
        raise ValueError("p belongs to the space: give it to MetricSpace")
    space = metric if isinstance(metric, MetricSpace) else MetricSpace(metric, p=p)
    best = tighten(Union(law=law), space, steps=steps)
    if best.value == 0:
        return best
    # One level is a convex search, whose optimum more levels only approach where it is the best.
    chains = [MetricChain(1, law=law), MetricChain(law=law)]
    measures = [BallChain(law=law), MajorizingMeasure(law=law)]
    with contextlib.suppress(KeyboardInterrupt):
        for bound in [*([Dudley()] if law is None else []), *chains, *measures]:
            if isinstance(bound, BallChain | MajorizingMeasure):
                start = tighten(bound, space, steps=0)
                if start.value > _WITHIN_REACH * best.value:
                    continue
            result = tighten(bound, space, steps=steps, progress=progress)
            best = min(best, result, key=lambda x: x.value)
            if result.status == "interrupted":
                break
    return best


def monte_carlo(
    metric: Any,
    *,
    draws: int = DRAWS,
    key: Array | int | None = None,
    progress: bool | None = None,
    delta: float | None = None,
) -> Estimate:
    """E max_t X_t for a centred Gaussian process, from simulated paths.

    It averages (max X - min X) / 2, which has the same mean. That is an estimate. With `delta` the
    result is a confidence bound, by Gaussian concentration: with probability 1 - delta::

        E max_t X_t  <=  the average + (diameter / 2) sqrt(2 log(1 / delta) / draws)

    The key and the number of draws must not be chosen by looking at the results.

    Args:
        metric: a Gaussian :class:`MetricSpace`, or the standard deviations of the increments,
            shape [N, N]. They fix the expected supremum.
        draws: the number of paths.
        key: a JAX random key or a seed.
        progress: as in :func:`~jaxbounds.tighten`.
        delta: the probability with which the confidence bound may fail.

    >>> estimate = jb.suprema.monte_carlo([[0, 2], [2, 0]], key=0)
    >>> print(f"{estimate.value:.1f} {estimate.kind}")
    0.8 estimate
    >>> jb.suprema.monte_carlo([[0, 2], [2, 0]], key=0, delta=1e-6).kind
    'confidence bound'
    """
    if is_traced(metric, key, delta):
        raise ValueError("monte_carlo cannot run under jit, vmap or grad")
    delta = None if delta is None else read_delta(delta)
    space = metric if isinstance(metric, MetricSpace) else MetricSpace(metric, gaussian=True)
    if not space.gaussian:
        raise ValueError("metric must be a Gaussian space: build it with gaussian=True")
    space = space._for_certificate()
    space._valid()
    return simulate(space.metric, read_count(draws, "draws", 2), read_key(key), progress, delta)
