"""What a sampled problem takes, and what it refuses."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxbounds as jb

ROWS = np.random.default_rng(0).dirichlet([1, 1, 1], 40)
MEANS = np.zeros((16, 2))


def sample(key):
    return jax.random.uniform(key, (3,))


def test_a_learner_that_returns_nan_is_reported_with_the_draw():
    def learner(data):
        return jnp.where(data[0] > 0.999, jnp.nan, data / data.sum())

    problem = jb.SampledProblem(sample, learner, 3, loss_range=(0, 1))
    with pytest.raises(ValueError, match=r"posterior of draw \d+.* holds NaN") as error:
        jb.tighten(jb.MutualInformation(), problem, steps=0)
    words = re.search(r"np.uint32\(\[(\d+), (\d+)\]\)", str(error.value)).groups()
    key = jax.random.wrap_key_data(np.uint32([int(word) for word in words]))
    assert np.isnan(learner(sample(key))).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": None}, "give metric=, scales= or loss_range="),
        ({"scales": -1}, "scales must not be negative"),
        ({"n": 0}, "n must be positive"),
        ({"metric": np.ones((2, 2))}, r"metric must have shape \(3, 3\)"),
        ({"loss_range": (1, 0)}, "low <= high"),
        ({"delta": 1}, "delta must lie"),
        ({"sample": lambda key: jax.random.normal(key, (10**10,))[:3]}, "GB.*lower n or batch"),
        ({"draws": 2}, "draws must be at least 8"),
        ({"sample": lambda key: jnp.ones(3)}, "ignores its key"),
        ({"learner": lambda data: np.asarray(data)}, "from_posteriors"),
        ({"learner": ROWS}, "learner must be a function"),
        ({"learner": jb.learners.ERM()}, "losses that sample returns"),
        ({"learner": lambda data: (data, jnp.ones(2))}, "covariance"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    good = {"sample": sample, "learner": jax.nn.softmax, "n": 3, "scales": 1}
    with pytest.raises(ValueError, match=message):
        jb.SampledProblem(**good | changes)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS[:15], "at least 16 rows"),
        (np.where(np.arange(40)[:, None] == 7, np.nan, ROWS), "row 7 of posteriors holds NaN"),
        (2 * ROWS, "does not sum to 1"),
        (2 * ROWS - 1 / 3, "negative probability"),
        ((MEANS, np.tile([[1, 2], [2, 1]], (16, 1, 1))), "positive semidefinite"),
        ((MEANS, np.arange(16) != 5), "row 5 of posteriors has a singular covariance"),
    ],
)
def test_bad_rows_are_named(rows, message):
    with pytest.raises(ValueError, match=message):
        jb.SampledProblem.from_posteriors(rows, 3, scales=1)


def test_rows_in_any_container_are_compared_saved_and_loaded(tmp_path):
    def problem(rows):
        return jb.SampledProblem.from_posteriors(rows, 50, loss_range=[0, 1], gaps=ROWS[:, 0] / 50)

    table = jb.compare(problem(ROWS), {"MI": jb.MutualInformation()}, steps=0)
    assert table.truth["E gen"] == pytest.approx(ROWS[:, 0].mean() / 50)
    assert (table["MI"].kind, table["MI"].delta) == ("confidence bound", 0.05)
    table["MI"].save(path := tmp_path / "result.npz")
    assert jb.load(path).verify() == table["MI"].value
    for rows in (ROWS.tolist(), pd.DataFrame(ROWS)):
        assert jb.tighten(jb.MutualInformation(), problem(rows), steps=0).value == table["MI"].value


@pytest.mark.parametrize("bound", [jb.Chain(), jb.MutualInformation().with_prior((0.0, 1.0))])
def test_gaussians_without_a_range_give_estimates_only_when_asked(bound):
    problem = jb.SampledProblem.from_posteriors((MEANS, 1), 3, scales=1)
    for call in (jb.tighten, lambda bound, problem: jb.sweep(bound, [problem])):
        with pytest.raises(ValueError, match=r"pass loss_range=.*delta=None"):
            call(bound, problem)


def test_compare_says_why_a_bound_is_left_out():
    gaussian = jb.SampledProblem.from_posteriors((MEANS, 1), 3, metric=1)
    table = jb.compare(gaussian, [jb.MutualInformation(), jb.PartitionChain(levels=2)])
    assert "pass scales= or loss_range=" in table.omitted["MutualInformation"]
    assert "finitely many hypotheses" in table.omitted["PartitionChain(levels=2)"]
    large = jb.SampledProblem.from_posteriors(np.eye(16, 3000), 3, scales=1)
    assert len(jb.compare(large, [jb.Chain(), jb.Coupling()]).omitted) == 2


def test_transforms_take_a_problem_and_bad_traced_rows_give_inf():
    params = {"prior_logits": np.zeros(3), "log_slopes": np.zeros(())}

    def bound(scale, rows):
        problem = jb.SampledProblem.from_posteriors(rows, 4, scales=scale)
        return jb.MutualInformation()(problem, params)

    rows = np.float32([np.eye(3)[np.arange(16) % 3], ROWS[:16] * 2, ROWS[:16] * np.nan])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(bound), (None, 0)))(2.0, rows)
    np.testing.assert_allclose(values, [np.log(3) + 0.5, np.inf, np.inf], rtol=1e-4)
    assert slopes[0] == pytest.approx(values[0] / 2)


def test_gradients_reach_a_learner_that_is_built_under_a_trace():
    def bound(beta):
        problem = jb.SampledProblem(
            sample, lambda data: jax.nn.softmax(beta * data), 3, scales=1, draws=64
        )
        return jb.MutualInformation()(problem, {"prior_logits": np.zeros(3), "log_slopes": 0.0})

    run = jax.jit(jax.value_and_grad(bound))
    assert run(2.0)[1] == pytest.approx(float(run(2.05)[0] - run(1.95)[0]) / 0.1, rel=1e-2)


@pytest.mark.parametrize("gaussian", [False, True])
def test_rows_that_were_fitted_on_cannot_report(gaussian):
    rows = np.random.default_rng(0).dirichlet([1, 1, 1], 400)

    def stored(part):
        given = (rows[part], 0.1) if gaussian else rows[part]
        return jb.SampledProblem.from_posteriors(given, 5, loss_range=(0, 1))

    bound, first, moved = jb.MutualInformation(), stored(slice(300)), stored(slice(1, 400))
    start = jb.tighten(bound, first, steps=0)
    stored(slice(400))._refuse_fit_from(first, "start")
    with pytest.raises(ValueError, match="start fits the bound on rows"):
        jb.tighten(bound, moved, start=start)
    if not gaussian:
        with pytest.raises(ValueError, match="share_prior fits the bound on rows"):
            jb.sweep(bound, [first, moved], share_prior=True)


def test_a_bound_far_under_the_stored_gaps_is_refused():
    rows = np.random.default_rng(0).dirichlet([1, 1, 1], 300)
    problem = jb.SampledProblem.from_posteriors(
        rows, 5, loss_range=(0, 1), gaps=0.5 + rows[:, 0] / 9
    )
    with pytest.raises(ValueError, match=r"E gen is at least 0\.52"):
        jb.tighten(jb.MutualInformation(), problem, steps=0)
