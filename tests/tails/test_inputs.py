import dataclasses

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest

import jaxbounds as jb
from jaxbounds import tails
from jaxbounds.tails import AudibertBousquet, ObservedProblem, RelativeEntropy, Transductive

LAW, LOSSES = [0.75, 0.25], [[0, 0, 1], [1, 0, 1]]
BARE = ObservedProblem(LAW, LOSSES)
FULL = ObservedProblem(LAW, LOSSES, ghost_losses=LOSSES, scale=1)

REFUSALS = {
    "posterior must sum to 1": lambda: ObservedProblem([0.5, 0.6], n=3),
    "either losses or n": lambda: ObservedProblem(LAW),
    "n must be positive": lambda: ObservedProblem(LAW, n=0),
    "hypotheses by samples": lambda: ObservedProblem(LAW, np.transpose(LOSSES)),
    "ghost_losses must have shape": lambda: ObservedProblem(LAW, LOSSES, ghost_losses=np.eye(2)),
    "ghost_losses needs losses": lambda: ObservedProblem(LAW, n=3, ghost_losses=LOSSES),
    "losses must be finite": lambda: ObservedProblem(LAW, [[0], [np.nan]]),
    "must lie in loss_range": lambda: ObservedProblem(LAW, LOSSES, loss_range=(0, 0.5)),
    "low <= high": lambda: ObservedProblem(LAW, n=3, loss_range=(1, 0)),
    "exclude each other": lambda: ObservedProblem(LAW, n=3, scale=1, loss_range=(0, 1)),
    "scale must not be negative": lambda: ObservedProblem(LAW, n=3, scale=-1),
    "draw must be the index": lambda: ObservedProblem([1, 0], n=3, draw=1),
    "pass scale= or loss_range=": lambda: RelativeEntropy()(BARE),
    "pass ghost_losses=": lambda: Transductive()(BARE),
    "delta must lie": lambda: RelativeEntropy(delta=0),
    "theta must lie": lambda: RelativeEntropy(theta=1),
    "theta has no part": lambda: tails.SingleDraw(theta=0.5, sharp=False),
    "prior must sum to 1": lambda: RelativeEntropy(prior=[1, 1]),
    "prior must have shape": lambda: RelativeEntropy(prior=[1])(FULL),
    "level_weights must have shape": lambda: Transductive(3, level_weights=LAW),
    "level_weights must be positive": lambda: Transductive(level_weights=[1, 0]),
    "references must have shape": lambda: Transductive(references=[np.eye(3) / 3])(FULL),
    "must be one root": lambda: AudibertBousquet(representatives=[[0, 1]]),
    "representative to itself": lambda: AudibertBousquet(representatives=[[1, 0], [0, 0]]),
    "must not split a cell": lambda: AudibertBousquet(representatives=[[0, 0], [0, 1], [0, 0]]),
    "indices from 0 to 1": lambda: AudibertBousquet(representatives=[[2, 2]]),
    "one of jb.tails": lambda: tails.fit(jb.Chain(), FULL),
    "one or more ObservedProblems": lambda: tails.fit(RelativeEntropy(), []),
    "each posterior": lambda: tails.fit(RelativeEntropy(), [FULL, ObservedProblem([1], n=1)]),
    "must be a FiniteProblem": lambda: tails.observe(FULL, key=0),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused_by_name(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()


def test_containers_and_dtypes_do_not_matter():
    clean = ObservedProblem(np.array(LAW), np.array(LOSSES, float), scale=0.5)
    for losses in (pd.DataFrame(LOSSES), np.array(LOSSES, bool), np.float32(LOSSES)):
        problem = ObservedProblem(pd.Series(LAW), losses, loss_range=[0, 1])
        jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, (problem, clean)))


def test_compare_says_which_data_is_missing():
    table = jb.compare(ObservedProblem(LAW, LOSSES, loss_range=(0, 1)))
    assert "ghost_losses" in table.omitted["Transductive (Theorem 7)"]
    assert table["Relative entropy"].kind == "confidence bound"


def test_the_range_is_checked_beside_an_offset_and_rounding_is_covered():
    with pytest.raises(ValueError, match="must lie in loss_range"):
        ObservedProblem([1], [[1e7, 1e7 + 1.01]], loss_range=(1e7, 1e7 + 1))
    with pytest.raises(ValueError, match="must lie in loss_range"):
        ObservedProblem([1], np.float32([[1e7, 1e7 + 2]]), loss_range=(1e7, 1e7 + 1))
    rounded = np.float32([[1e7, 1e7 + 0.6]])
    assert ObservedProblem([1], rounded, loss_range=(1e7, 1e7 + 0.6)).scale == 0.5


def test_labels_are_matched(x64, tmp_path):
    rng, names, order = np.random.default_rng(0), ["a", "b", "c"], [2, 0, 1]
    posterior, prior = (pd.Series(law, names) for law in rng.dirichlet([1, 1, 1], 2))
    losses, ghost = (pd.DataFrame(table, names) for table in rng.random((2, 3, 5)))
    metric = pd.DataFrame(abs(np.array([[0], [1], [3]]) - [0, 1, 3]), names, names)
    plain = ObservedProblem(posterior.values, losses.values, ghost_losses=ghost.values, scale=1)
    mixed = ObservedProblem(
        posterior[::-1], losses.iloc[order], ghost_losses=ghost, scale=1, draw=2
    )
    assert mixed.posterior[int(mixed.draw)] == pytest.approx(posterior["a"])
    assert mixed.transductive_gap(prior) == pytest.approx(plain.transductive_gap(prior.values))
    references = rng.dirichlet(np.ones(9)).reshape(1, 3, 3)
    for bound in (
        RelativeEntropy(prior=prior),
        AudibertBousquet.from_metric(metric).with_prior(prior[::-1]),
        Transductive(prior=prior, references=references),
    ):
        jb.tighten(bound, mixed, steps=0).save(tmp_path / "result.npz")
        assert jb.load(tmp_path / "result.npz").verify() == pytest.approx(float(bound(plain)))
    with pytest.raises(ValueError, match="labels of the bound's prior"):
        RelativeEntropy(prior=prior.rename({"a": "z"}))(mixed)


def test_an_edited_record_does_not_verify():
    result = jb.tighten(RelativeEntropy(), FULL)
    larger = eqx.tree_at(lambda problem: problem.n, result.problem, np.array(300.0))
    with pytest.raises(ValueError, match="n exceeds"):
        dataclasses.replace(result, problem=larger, value=result.value / 5).verify()
    two_roots = np.array([[0, 1]], np.int32)
    rootless = eqx.tree_at(
        lambda bound: bound.representatives,
        AudibertBousquet(1),
        two_roots,
        is_leaf=lambda x: x is None,
    )
    with pytest.raises(ValueError, match="one root"):
        dataclasses.replace(result, bound=rootless, target=rootless.target).verify()


def test_losses_that_contradict_their_scale_are_refused():
    losses = np.random.default_rng(0).normal(size=(2, 500))
    assert ObservedProblem(LAW, 1e9 + losses, scale=1).scale == 1
    for scale in (0, 0.5):
        with pytest.raises(ValueError, match="vary too much"):
            ObservedProblem(LAW, losses, scale=scale)
    value = jax.jit(lambda x: RelativeEntropy()(ObservedProblem(LAW, x, scale=1)))
    assert value(losses) < 1 and value(2 * losses) == np.inf


def test_two_sorted_samples_are_not_paired():
    points = np.random.default_rng(0).random((2, 1000))
    thresholds = np.array([[0.3], [0.6]])

    def value(points, **options):
        losses, ghost = (x > thresholds for x in points)
        return AudibertBousquet(1, **options)(ObservedProblem(LAW, losses, ghost_losses=ghost))

    with pytest.raises(ValueError, match="sorted"):
        value(np.sort(points))
    assert jax.jit(value)(np.sort(points)) == np.inf
    assert value(points) < value(np.sort(points), paired=False) < 1


def test_a_shuffled_copy_of_the_fitted_sample_is_recognized():
    losses, other = np.random.default_rng(0).random((2, 2, 100))
    bound = tails.fit(RelativeEntropy(), ObservedProblem(LAW, losses), steps=0)
    assert bound(ObservedProblem(LAW, other, scale=1)) < 1
    with pytest.raises(ValueError, match="this very sample"):
        bound(ObservedProblem(LAW, losses[::-1, ::-1], scale=1))
