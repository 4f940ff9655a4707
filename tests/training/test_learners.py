"""The learner that is run is the one that the user meant, or it is refused."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest
from flax import nnx

import jaxbounds as jb
from jaxbounds.descent import _run
from jaxbounds.montecarlo import _running
from jaxbounds.training import _descending, _setup, _simulate
from tests.training.cases import agrees, descent

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)


def problem_of(learner, data=X, loss=lambda w, z: 0.0):
    return jb.TrainingProblem(
        data, learner, 10, loss=loss, loss_range=(0, 1), runs=2, swaps=2, replace=True
    )


def vector(**options):
    return descent(**{"init": lambda key: jnp.zeros(3), "steps": 4} | options)


def stateless(function):
    return optax.stateless(lambda updates, weights: jax.tree.map(function, updates))


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.contrib.dpsgd(0.5, 1.0, 0.5, 0), "clip=l2_norm_clip"),
        (optax.MultiSteps(optax.contrib.dpsgd(0.5, 1.0, 0.5, 0, 0.9), 2), "clip=l2_norm_clip"),
        (optax.chain(stateless(lambda g: g.mean(0)), optax.sgd(0.1, 0.9)), "for each example"),
        (stateless(jnp.sum), "weights' shapes"),
        (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)), "from_step"),
        (optax.contrib.schedule_free_sgd(0.1), "schedule-free"),
        (optax.chain(optax.clip(1.0), optax.contrib.schedule_free_adamw(0.1)), "schedule-free"),
        (optax.chain(optax.MultiSteps(optax.polyak_sgd(), 2).gradient_transformation()), "fails"),
    ],
)
def test_an_optimizer_that_means_something_else_is_refused(optimizer, message):
    with pytest.raises(ValueError, match=message):
        problem_of(vector(optimizer=optimizer))


def test_the_objectives_value_reaches_an_optimizer_inside_multisteps():
    learner = vector(optimizer=optax.MultiSteps(optax.polyak_sgd(), 2))
    assert problem_of(learner).estimate_divergence().value > 0


def test_a_nan_objective_with_a_finite_gradient_is_refused():
    def objective(weights, example):
        return optax.softmax_cross_entropy_with_integer_labels(weights * example[0], example[1])

    with pytest.raises(ValueError, match="NaN"):
        problem_of(vector(objective=objective), (X, np.arange(40) % 3 + 1)).estimate_divergence()


def test_batch_normalization_in_training_mode_is_refused():
    learner = vector(
        init=lambda key: nnx.BatchNorm(3, rngs=nnx.Rngs(key)), objective=lambda w, z: w(z).sum()
    )
    with pytest.raises(ValueError, match="objective runs batch normalization in training mode"):
        problem_of(learner)


def test_too_many_steps_are_refused_with_their_size():
    with pytest.raises(ValueError, match="10,000,000,000"):
        descent(steps=1e10)


POINTS = np.array([-1.0, 0.3, 2.0, 0.1, -0.4])


def in_numpy(kind, runs=200_000):
    """The risk and the gap of five steps on five POINTS, with the objective (w - z)^2 / 2."""
    rng = np.random.default_rng(0)
    sample, weights, first, second = rng.choice(POINTS, (runs, 5)), np.zeros(runs), 0, 0
    for step in range(5):
        normal = rng.normal(size=runs)
        if kind == "own step":
            order = sample if step % 3 else (sample := rng.permuted(sample, axis=1))
            batch = order[:, step % 3 * 2 :][:, :2]
            weights = (weights + batch.max(1)) / 2 + 3 * 0.25 * normal
            continue
        clipped = np.clip(weights[:, None] - sample, -0.8, 0.8) * (rng.random((runs, 5)) < 0.2)
        grad = clipped.sum(1) + 1.6 * normal
        if kind == "private momentum":
            first = 0.5 * first + grad
            weights = weights - 0.3 * (1 - step / 10) * first
        else:
            first, second = 0.9 * first + 0.1 * grad, 0.999 * second + 0.001 * grad**2
            size = np.sqrt(second / (1 - 0.999 ** (step + 1))) + 1e-8
            weights = weights - 0.6 * first / (1 - 0.9 ** (step + 1)) / size
    risk, training = (np.tanh(weights[:, None] - z) ** 2 for z in (POINTS, sample))
    return risk.mean(), risk.mean() - training.mean()


PRIVATE = {"noise": 0, "clip": 0.8, "noise_multiplier": 2.0, "sampling": "poisson", "batch_size": 1}
KINDS = {
    "private momentum": lambda: descent(
        optimizer=optax.sgd(optax.linear_schedule(0.3, 0, 10), 0.5), steps=5, **PRIVATE
    ),
    "private adam": lambda: descent(optimizer=optax.adam(0.6), steps=5, **PRIVATE),
    "own step": lambda: jb.learners.GradientDescent.from_step(
        lambda key: 0.0,
        lambda w, batch: (w + batch.max()) / 2,
        **{"steps": 5, "batch_size": 2, "noise": 0.25, "noise_scale": 3.0},
    ),
}


class WithIdentity(_descending.TwinTrial):
    def finish(self, carry, steps):
        terms, checks = super().finish(carry, steps)
        ratio = jnp.exp(-carry.sums[1:].sum(1))
        loss = jnp.tanh(carry.states.weights[0] - self.examples[1:]) ** 2
        return _setup.TrialResult(terms | {"ratio": ratio, "gap": (1 - ratio) * loss}, checks)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_learner_has_its_risk_and_the_identity_gives_its_gap(kind):
    options = {"loss_range": (0, 1), "runs": 30_000, "swaps": 6, "replace": True}
    problem = jb.TrainingProblem(
        POINTS, KINDS[kind](), 5, loss=lambda w, z: jnp.tanh(w - z) ** 2, **options
    )
    seed, needs = np.array([1, 2], np.uint32), frozenset({"density"})
    terms = _simulate.simulate(problem._job, WithIdentity, seed, gains=problem.gains(), needs=needs)
    risk, gap = in_numpy(kind)
    assert agrees(terms["test"], risk) and agrees(terms["ratio"], 1) and agrees(terms["gap"], gap)
    assert (problem.gains() == 1).all() == (kind == "private adam")


def test_only_an_optimizer_that_passes_each_weights_noise_on_is_steered():
    rates = optax.partition({"a": optax.sgd(0.1), "b": optax.set_to_zero()}, {"u": "a", "v": "b"})
    stopping = optax.sgd(optax.piecewise_constant_schedule(0.1, {2: 0.0}))
    freezing = optax.partition({"a": optax.sgd(0.1), "b": stopping}, {"u": "a", "v": "b"})
    for optimizer, steered in [
        (freezing, False),
        (optax.MultiSteps(stateless(jnp.flip), 2), False),
        (optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9), True),
        (optax.chain(optax.add_decayed_weights(0.1), rates), True),
        (optax.chain(optax.clip(1e6), optax.sgd(0.1)), False),
        (optax.MultiSteps(optax.sgd(0.1), 3), False),
    ]:
        first = {"u": np.ones(3), "v": np.ones(2)}
        learner = vector(init=lambda key, first=first: first, optimizer=optimizer, **PRIVATE)
        assert learner.whole_path != steered


def test_a_result_on_the_whole_path_says_so():
    learner = vector(optimizer=optax.adam(0.1), **PRIVATE)
    assert "whole path" in jb.tighten(jb.TotalVariation(), problem_of(learner)).assumptions


def test_twins_that_share_one_clipped_batch_give_the_same_divergence(monkeypatch):
    def divergence():
        def objective(weights, example, key):
            return jnp.sum((weights - example * jax.random.uniform(key)) ** 2)

        learner = vector(objective=objective, **PRIVATE | {"batch_size": 5})
        return problem_of(learner).estimate_divergence().value

    copied = divergence()
    monkeypatch.setattr(_run, "_COPIED", 0)
    assert divergence() == pytest.approx(copied, rel=1e-4) != 0


class Dropped(nnx.Module):
    def __init__(self, key):
        self.scale, self.dropout = nnx.Param(jnp.zeros(500)), nnx.Dropout(0.5, rngs=nnx.Rngs(key))
        self.norm = nnx.BatchNorm(500, use_running_average=True, epsilon=0.0, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.dropout(self.scale * x) + 0 * self.norm(self.scale[...])


def test_dropout_is_fresh_for_each_example_and_step_and_off_when_judged():
    learner = descent(
        lambda model, x: -model(x).sum(),
        init=Dropped,
        optimizer=optax.sgd(1.0),
        steps=4,
        noise=1e-3,
    )
    model = learner.train(np.ones(4))
    # Each weight is a quarter of the sum of 16 independent masks, each 0 or 2.
    scale = model.scale[...]
    assert (scale.mean(), scale.var()) == pytest.approx((4, 1), rel=0.2)
    np.testing.assert_array_equal(model(1.0), scale)
    assert (model.norm.var[...] == 1).all()


def test_settings_that_contradict_each_other_are_refused():
    own = jb.learners.GradientDescent.from_step
    for message, build in {
        "pass clip=": lambda: vector(noise=0, noise_multiplier=1.0),
        "leave out noise": lambda: vector(clip=1.0, noise_multiplier=1.0),
        "sampling must": lambda: vector(sampling="uniform"),
        "noise_scale must have": lambda: vector(noise_scale=np.ones(2)),
        "noise_scale must not": lambda: vector(noise_scale=-1),
        "give it a last parameter, key": lambda: vector(
            objective=lambda w, z: eqx.nn.Dropout()(w * z).sum()
        ),
        "keep a counter in state": lambda: own(
            lambda key: (0.0, jnp.int32(0)), lambda w, rows: (w[0], w[1] + 1), steps=2
        ),
        "keep the shapes": lambda: own(lambda key: 0.0, lambda w, rows: rows.mean(0), steps=2),
    }.items():
        with pytest.raises(ValueError, match=message):
            problem_of(build())


def test_steps_that_python_calls_give_the_terms_of_a_compiled_loop(monkeypatch):
    def objective(weights, example):
        return jnp.sum(jnp.convolve(weights, example) ** 2) + weights @ example

    def divergence():
        _running.KEPT.clear()
        return problem.estimate_divergence().value

    problem = problem_of(vector(objective=objective, optimizer=optax.sgd(0.02), batch_size=4))
    assert problem._convolves
    stepwise = divergence()
    monkeypatch.setattr(_simulate, "is_stepwise", lambda *x: False)
    assert divergence() == pytest.approx(stepwise, rel=1e-4) != 0
