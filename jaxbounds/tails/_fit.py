"""Drawing one sample of a finite problem, and fitting what a tail bound fixes before the data."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from jaxtyping import Array

from .._core import cast, float64, is_traced, read_count, to_numpy
from ..finite import FiniteProblem
from ..optimize import read_key, tighten
from . import _fitting
from ._base import TailBound
from ._levels import TransductiveBound
from ._problem import ObservedProblem

_Bound = TypeVar("_Bound", bound=TailBound)


def observe(problem: FiniteProblem, *, key: Array | int) -> ObservedProblem:
    """One run of a learner: a sample, its posterior, a draw from that, and a ghost sample.

    Args:
        problem: a concrete problem from :meth:`FiniteProblem.from_learner`. Its largest scale
            becomes the result's.
        key: a JAX random key or a seed.

    >>> jb.tails.observe(jb.examples.finite("mode-erm"), key=0).losses.shape
    (4, 12)
    """
    if not isinstance(problem, FiniteProblem):
        raise ValueError(f"problem must be a FiniteProblem, but is {problem!r:.60}")
    if is_traced(problem, key):
        raise ValueError("observe cannot run under jit, vmap or grad")
    return _fitting.draw_sample(problem._for_certificate(), _generator(key))


def fit(
    bound: _Bound,
    data: FiniteProblem | ObservedProblem | Iterable[ObservedProblem],
    *,
    draws: int = 64,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    key: Array | int | None = None,
    progress: bool | None = None,
) -> _Bound:
    """The bound, with the arguments that were left out chosen to minimize its mean on `data`.

    Those are its prior, references, level weights, theta and partitions; any that were given are
    kept. `data` must be independent of the sample that is then certified: fitting on that sample
    voids the guarantee. A poor fit costs only tightness. After a fit on m samples, a share
    1 / (m + 1) of each reference law stays uniform, for what those samples did not show.

    Args:
        bound: a bound of this module.
        data: a :class:`FiniteProblem`, whose law is used, or other samples with the same
            hypotheses, each with the posterior that the learner gave on it.
        draws: how many samples a transductive bound draws from a :class:`FiniteProblem`. The other
            bounds use its law exactly.
        optimizer, steps, key, progress: as in :func:`jaxbounds.tighten`.

    >>> bound = jb.tails.fit(jb.tails.RelativeEntropy(), jb.examples.finite("mode-erm"))
    >>> bound.prior.round(2).tolist()
    [0.39, 0.29, 0.19, 0.13]
    """
    if not isinstance(bound, TailBound):
        raise ValueError(f"bound must be one of jb.tails, but is {bound!r:.60}")
    if is_traced(bound, data, key):
        raise ValueError("fit cannot run under jit, vmap or grad")
    draws = read_count(draws, "draws")
    if not isinstance(data, FiniteProblem):
        bound, pilots = _fitting.sampled_pilots(bound, _read_samples(data))
    elif isinstance(bound, TransductiveBound):
        law, rng = data._for_certificate(), _generator(key, stream=1)
        samples = [_fitting.draw_sample(law, rng) for _ in range(draws)]
        bound, pilots = _fitting.sampled_pilots(bound, samples)
    else:
        law = data._for_certificate()
        pilots = _fitting.exact_pilots(bound, law.posterior, law.weights)
    if not bound._left_out():
        return bound
    mean = _fitting.Fit(bound)
    best = tighten(mean, pilots, optimizer=optimizer, steps=steps, progress=progress).params
    with float64():
        arguments = _fitting.FitForm(mean, pilots).arguments(cast(best, np.float64))
        return dataclasses.replace(bound, **to_numpy(arguments))


def _read_samples(data: Any) -> list[ObservedProblem]:
    samples: list = list(data) if isinstance(data, Iterable) else [data]
    if not samples or not all(isinstance(sample, ObservedProblem) for sample in samples):
        raise ValueError("data must be a FiniteProblem, or one or more ObservedProblems")
    return [sample._for_certificate() for sample in samples]


def _generator(key: Array | int | None, stream: int = 0) -> np.random.Generator:
    # `fit` has a stream of its own, so that it never sees the sample of `observe` with its key.
    return np.random.default_rng([stream + 1, *np.asarray(jax.random.key_data(read_key(key)))])
