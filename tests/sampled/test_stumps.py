"""The example on real data."""

import sys

import numpy as np
import pytest
from scipy import special

import jaxbounds as jb
from jaxbounds.examples import _tables


def test_the_chain_is_below_xu_raginsky():
    problem = jb.examples.stumps(draws=2000)
    chain = jb.tighten(jb.Chain(levels=2), problem, steps=60)
    # The same learner in NumPy gives the gap and, by plugging in, a low estimate of the baseline.
    errors = _tables(4)[0]
    counts = np.random.default_rng(0).multinomial(200, np.full(569, 1 / 569), 4000)
    posteriors = special.softmax(-100 * counts @ errors / 200, 1)
    gaps = (posteriors * (errors.mean(0) - counts @ errors / 200)).sum(1)
    information = special.rel_entr(posteriors, posteriors.mean(0)).sum(1).mean()
    baseline = problem.scales.max() * np.sqrt(2 * information / 200)
    assert gaps.mean() < chain.value < 0.7 * baseline
    found = problem.estimate_gap()
    assert abs(found.value - gaps.mean()) < 4 * found.standard_error


def test_the_metric_holds_the_least_scales():
    errors, scales, metric = _tables(4)
    u, v = np.random.default_rng(0).choice(240, (2, 20))
    losses = np.hstack([errors[:, u] - errors[:, v], errors[:, u]])
    slopes = np.geomspace(1e-2, 30, 300) * [[1], [-1]]
    logs = np.array([np.log(np.exp(t * (losses - losses.mean(0))).mean(0)) for t in slopes.ravel()])
    least = np.sqrt(2 * logs / slopes.reshape(-1, 1) ** 2).max(0)
    found = np.concatenate([metric[u, v], scales[u]])
    assert (least <= found).all() and (found <= 1.001 * least).all()


def test_a_missing_scikit_learn_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(ImportError, match=r"jaxbounds\[examples\]"):
        jb.examples.stumps(thresholds=3)
