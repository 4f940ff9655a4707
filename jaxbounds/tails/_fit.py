"""Drawing one sample of a finite problem, and fitting what a tail bound fixes before the data."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from jaxtyping import Array

from .._core import cast, float64, is_traced, one_trace, read_count, read_key, replace, to_numpy
from ..finite import FiniteProblem
from ..optimize import tighten
from . import _fitting
from ._base import TailBound
from ._identity import marks_of
from ._levels import TransductiveBound
from ._problem import ObservedProblem

_Bound = TypeVar("_Bound", bound=TailBound)


def observe(problem: FiniteProblem, *, key: Array | int) -> ObservedProblem:
    """One run of a learner: a sample, its posterior, a draw from that, and a ghost sample.

    The result's tables of losses are [hypothesis, sample].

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


@one_trace()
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
    kept. A family from ``with_prior`` is learnt, and is the result's ``family``. After a fit on m
    samples, a share 1 / (m + 1) of each free law stays uniform, for what they did not show.

    `data` must be independent of the sample that is then certified: fitting on that sample voids
    the guarantee. The fitted bound refuses what it recognizes from `data`: the same table of
    losses, even shuffled, or a large part of it, unless an independent sample could repeat that;
    and a problem with no losses if it is the same object. It cannot see other kinds of dependence.
    A poor fit only loosens the bound.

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
    labels, fitted_on, given, samples = bound._labels, bound._fitted_on, [], []
    bare = replace(bound, _labels=None, _fitted_on=())
    if not isinstance(data, FiniteProblem):
        given = _read_samples(data)
        labels = labels or given[0]._labels
        samples = [sample._in_order_of(labels, "the bound or the first") for sample in given]
        found, pilots = _fitting.sampled_pilots(bare, samples)
    elif isinstance(bound, TransductiveBound):
        law, rng = data._for_certificate(), _generator(key, stream=1)
        drawn = [_fitting.draw_sample(law, rng) for _ in range(draws)]
        found, pilots = _fitting.sampled_pilots(bare, drawn)
    else:
        law = data._for_certificate()
        found, pilots = bare, _fitting.exact_pilots(bare, law.posterior, law.weights)
    if found._left_out():
        mean = _fitting.Fit(found)
        best = tighten(mean, pilots, optimizer=optimizer, steps=steps, progress=progress).params
        with float64():
            form, best = cast((_fitting.FitForm(mean, pilots), best), np.float64)
            found = replace(found, **to_numpy(form.arguments(best) | {"family": form.family(best)}))
    if found is bare:
        return bound
    tables = [table for sample in samples for table in bound._samples(sample)]
    fitted_on = tuple(sorted(marks_of(given, tables).union(fitted_on)))
    return replace(found, _labels=labels, _fitted_on=fitted_on)


def _read_samples(data: Any) -> list[ObservedProblem]:
    samples: list = list(data) if isinstance(data, Iterable) else [data]
    if not samples or not all(isinstance(sample, ObservedProblem) for sample in samples):
        raise ValueError("data must be a FiniteProblem, or one or more ObservedProblems")
    return [sample._for_certificate() for sample in samples]


def _generator(key: Array | int | None, stream: int = 0) -> np.random.Generator:
    # `fit` has a stream of its own, so that it never sees the sample of `observe` with its key.
    return np.random.default_rng([stream + 1, *np.asarray(jax.random.key_data(read_key(key)))])
