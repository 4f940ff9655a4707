"""Gradient descent, against closed forms and against the same learners written in NumPy."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import jaxbounds as jb
from jaxbounds._core import STOP, one_trace
from jaxbounds.descent import _run
from jaxbounds.montecarlo import _running
from jaxbounds.training import _descending, _setup, _simulate, over_time
from tests.training.cases import agrees, descent, half_square, mean_problem

N, RATE, STEPS, NOISE = 50, 0.3, 40, 0.1
R = 1 - RATE
# Half the swaps move a sign by 2, and the others change nothing.
EXACT = 2 * ((1 - R**STEPS) / N) ** 2 * (1 - R**2) / (2 * NOISE**2 * (1 - R ** (2 * STEPS)))
WHOLE_PATH = 2 * STEPS * (RATE / N) ** 2 / (2 * NOISE**2)
SEED = np.array([1, 2], np.uint32)


@pytest.fixture(scope="module")
def compared():
    """The table of the exact case, and the trials and the searches that it took."""
    trials, searches, blocks = [], [], _simulate._blocks
    explore = jb.optimize._loop.Minimizer.run
    _running.KEPT.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_simulate, "_blocks", lambda *x: trials.append(x[1:4]) or blocks(*x))
        patch.setattr(
            jb.optimize._loop.Minimizer, "run", lambda *x: searches.append(1) or explore(*x)
        )
        return jb.compare(mean_problem(), progress=False), trials, searches


def test_the_learnt_divergence_is_the_closed_form(compared):
    result = compared[0]["Chain"]
    with one_trace():
        ones, even, learnt = (
            result.problem.estimate_divergence(x) for x in ({"gains": np.ones(STEPS)}, None, result)
        )
    assert agrees(ones, WHOLE_PATH) and agrees(learnt, EXACT)
    # The three share their swaps, so their ratios have no sampling error.
    exact = EXACT * ones.value / WHOLE_PATH
    assert even.value / exact == pytest.approx(1.134, abs=1e-3)
    assert 1 - 1e-4 < learnt.value / exact < 1.002
    assert result.problem.gains(result)[-1] == 1


def test_every_row_is_its_closed_form(compared):
    table = compared[0]

    def variation(divergence):
        return 4 * (2 * stats.norm.cdf(np.sqrt(divergence)) - 1) / 2

    # The swaps of one run share its noise, so these terms need many runs.
    options = {"runs": 1500, "swaps": 4, "replace": True, "delta": None}
    many = jb.TrainingProblem([-1.0, 1.0], descent(), N, loss_range=(0, 4), **options)
    with one_trace():
        steered = jb.tighten(jb.TotalVariation(), many, start=table["Chain"].params, steps=0)
        assert agrees(steered, variation(EXACT))
        assert agrees(jb.tighten(jb.WholePath(), many), variation(WHOLE_PATH))
        smooth = jb.tighten(jb.TotalVariation(smooth=True), many, start=steered, steps=0)
        assert agrees(smooth, 4 * np.sqrt(EXACT / 2))
    information = STEPS * RATE**2 / N / (2 * NOISE**2)
    exact = 4 * np.sqrt(information / (2 * N))
    assert table["Gradient variance"].value == pytest.approx(exact, rel=0.35)
    assert not table.under_truth
    # These need distinct rows.
    assert set(table.omitted) == {"Wasserstein", "Self-normalized chain", "Weight information"}
    assert table["Information"].value < table["Information, whole path"].value / 2


def test_the_rows_share_one_search_and_their_runs(compared):
    table, trials, searches = compared
    reporting = [trial for trial, _, runs in trials if len(runs) == 32]
    assert len(searches) == 1
    assert sorted(x.__name__ for x in reporting) == ["ReferenceTrial", *["TwinTrial"] * 3]
    sides = {label: (x.one_sided, x.reads_loss) for label, x in table.items()}
    assert sides["Chain"] == sides["Coupling"] == sides["Information"] == (True, True)
    assert sides["Total variation"] == sides["Gradient variance"] == (False, False)


def test_a_saved_result_needs_its_code_and_then_verifies(compared, tmp_path):
    result = compared[0]["Total variation"]
    result.save(tmp_path / "result.npz")
    bare = jb.load(tmp_path / "result.npz")
    assert (bare.value, bare.one_sided) == (result.value, False)
    with pytest.raises(ValueError, match="like="):
        bare.verify()
    assert jb.load(tmp_path / "result.npz", like=mean_problem()).verify() == result.value
    with pytest.raises(ValueError, match="like must be"):
        jb.load(tmp_path / "result.npz", like=mean_problem(loss=None))


def test_a_shorter_run_is_plotted_at_its_own_values(compared):
    result = compared[0]["Chain"]
    stops, curves = over_time(result, [40, 10], 0)
    assert stops == [10, 40]
    early, late = (x.value for x in curves["Gradient variance"])
    assert late == pytest.approx(2 * early, rel=1e-4)
    early, late = (x.value for x in curves["Information"])
    assert late == pytest.approx(early, rel=0.1)
    for steps, gap in zip(stops, curves["truth"], strict=True):
        assert abs(gap.value - (1 - R**steps) / N) < 3 * gap.standard_error < 1 / N
    assert len(jb.plot.against_steps(result, [10, 40]).containers) == 9
    np.testing.assert_array_equal(
        jb.plot.gains(result).lines[0].get_ydata(), result.problem.gains(result)
    )


def test_gains_follow_the_noise_and_end_at_one():
    noise = np.r_[np.zeros(37), 0.2, 0.0, 0.1]
    problem = mean_problem(noise=noise)
    np.testing.assert_allclose(problem.gains(), np.r_[np.zeros(37), 0.8, 0, 1])
    assert problem.gains({"gains": np.zeros(STEPS)}).tolist() == [0] * 39 + [1]
    np.testing.assert_allclose(mean_problem().gains(), 1 / np.arange(STEPS, 0, -1))
    with pytest.raises(ValueError, match="step 0 has none"):
        jb.tighten(jb.Chain(), problem, start={"gains": np.ones(STEPS)}, steps=0)
    with pytest.raises(ValueError, match="step 0 has none"):
        jb.tighten(jb.WholePath(), problem)


POINTS, SMALL_N, BATCH, SHORT, SHAKE = np.array([-1.0, 0.3, 2.0]), 5, 2, 7, 0.25


def momentum(grad, state, step):
    state = grad + 0.8 * (0 if state is None else state)
    return -0.1 * state, state


def adam(grad, state, step):
    first, second = (0, 0) if state is None else state
    first, second = 0.9 * first + 0.1 * grad, 0.999 * second + 0.001 * grad**2
    size = np.sqrt(second / (1 - 0.999 ** (step + 1))) + 1e-8
    return -0.15 * first / (1 - 0.9 ** (step + 1)) / size, (first, second)


def in_numpy(update, runs=100_000):
    """The gap and the path's information, with the objective log cosh(w - z)."""
    rng = np.random.default_rng(0)
    sample, weights = rng.choice(POINTS, (runs, SMALL_N)), np.zeros(runs)
    state, own, information = None, None, 0
    for step in range(SHORT):
        if step % 3 == 0:
            order = rng.permuted(sample, axis=1)
        batch = order[:, step % 3 * BATCH :][:, :BATCH]
        move, state = update(np.tanh(weights[:, None] - batch).mean(1), state, step)
        usual, own = update(np.tanh(weights[:, None] - POINTS).mean(1), own, step)
        information += np.mean((move - usual) ** 2) / (2 * SHAKE**2)
        weights = weights + move + SHAKE * rng.normal(size=runs)
    risk, training = (np.tanh(weights[:, None] - z) ** 2 for z in (POINTS, sample))
    return risk.mean() - training.mean(), information


def minibatches(optimizer, runs, swaps):
    learner = descent(
        lambda w, z: jnp.log(jnp.cosh(w - z)),
        **{"optimizer": optimizer, "steps": SHORT, "batch_size": BATCH, "noise": SHAKE},
    )
    options = {"loss_range": (0, 1), "runs": runs, "swaps": swaps, "replace": True, "delta": None}
    return jb.TrainingProblem(
        POINTS, learner, SMALL_N, loss=lambda w, z: jnp.tanh(w - z) ** 2, **options
    )


class WithIdentity(_descending.TwinTrial):
    def finish(self, carry, steps):
        terms, checks = super().finish(carry, steps)
        ratio = jnp.exp(-carry.sums[1:].sum(1))
        loss = jnp.tanh(carry.states.weights[0] - self.examples[1:]) ** 2
        apart = jnp.abs(carry.states.weights[1:] - carry.states.weights[0])
        return _setup.TrialResult(
            terms | {"ratio": ratio, "gap": (1 - ratio) * loss, "apart": apart}, checks
        )


@pytest.mark.parametrize(
    ("optimizer", "update"), [(optax.sgd(0.1, 0.8), momentum), (optax.adam(0.15), adam)]
)
@one_trace()
def test_the_identity_holds_with_a_batch_that_does_not_divide_n(optimizer, update):
    problem, (gap, information) = minibatches(optimizer, 10_000, 4), in_numpy(update)
    for params in (None, {"gains": np.ones(SHORT)}, {"gains": np.linspace(-0.1, 0.6, SHORT)}):
        terms = _simulate.simulate(problem._job, WithIdentity, SEED, gains=problem.gains(params))
        assert terms["divergence"].mean() < 1 and terms["apart"].max() < 1e-6
        assert agrees(terms["ratio"], 1) and agrees(terms["gap"], gap)
        assert terms["variation"].mean() > terms["weighted"].mean() > gap
    if update is momentum:
        assert agrees(problem.estimate_gap(), gap)
        expected = np.sqrt(information / (2 * SMALL_N))
        assert agrees(jb.tighten(jb.GradientVariance(), problem), expected)


def test_blocks_pieces_and_a_shared_batch_change_nothing(monkeypatch):
    problem = minibatches(optax.sgd(0.1, 0.8), 3, 9)
    whole = _simulate.simulate(problem._job, _descending.TwinTrial, SEED, gains=problem.gains())
    monkeypatch.setattr(
        _simulate, "plan", lambda *x: _simulate.BlockSizes(runs=1, swaps=4, steps=4)
    )
    monkeypatch.setattr(_run, "_COPIED", 0)
    _running.KEPT.clear()
    parts = _simulate.simulate(problem._job, _descending.TwinTrial, SEED, gains=problem.gains())
    for name, values in whole.items():
        np.testing.assert_allclose(parts[name], values, rtol=1e-4, atol=1e-6)


def test_blocks_do_not_grow_with_the_runs_or_the_swaps():
    few, many = (
        _simulate.plan(mean_problem()._job._replace(runs=k, swaps=k), _descending.TwinTrial)
        for k in (10**6, 10**8)
    )
    assert many.runs == few.runs and many.swaps < 1.1 * few.swaps < 10**6


def test_a_job_shows_progress_and_stops_between_pieces(capsys):
    jb.tighten(jb.Coupling(), mean_problem(), progress=True, key=99)
    assert "32 runs" in capsys.readouterr().err
    stop = threading.Event()
    stop.set()
    token = STOP.set(stop)
    try:
        with pytest.raises(KeyboardInterrupt):
            mean_problem().estimate_gap(key=99)
    finally:
        STOP.reset(token)


def test_plain_sgd_has_its_coupled_form_and_no_other():
    problem = mean_problem(noise=0.0)
    # The fresh sign z meets w, and w + 2 z / n when it replaces the other sign.
    assert agrees(jb.tighten(jb.Coupling(), problem), (2 / N) / 2)
    for bound in (jb.Chain(), jb.TotalVariation(), jb.MutualInformation(), jb.GradientVariance()):
        with pytest.raises(ValueError, match="needs noise, and the learner has none"):
            jb.tighten(bound, problem)


@one_trace()
def test_a_learner_that_ignores_the_data_gets_zero():
    options = {"init": jax.random.normal, "batch_size": 7, "steps": 10}
    problem = mean_problem(objective=lambda w, z: jnp.cos(w), loss_range=(0, 50), **options)
    for bound in (jb.Chain(), jb.Coupling(), jb.TotalVariation(), jb.MutualInformation()):
        assert jb.tighten(bound, problem, steps=0).value == 0


def tuned(settings, steps=STEPS, size=()):
    rate, decay, noise = settings
    learner = descent(
        lambda w, z: half_square(w, z) + decay * jnp.sum(w**2) / 2,
        **{"init": lambda key: jnp.zeros(size), "optimizer": optax.sgd(rate), "steps": steps},
        noise=noise * optax.linear_schedule(2.0, 1.0, steps)(jnp.arange(steps)),
    )
    problem = jb.TrainingProblem(
        [-1.0, 1.0], learner, N, loss_range=(0, 1), runs=4, swaps=8, replace=True
    )
    return jb.TotalVariation(smooth=True)(problem, {"factors": jnp.linspace(1.0, 0.5, 8)})


def test_the_smooth_variant_differentiates_in_rate_decay_and_noise():
    # 23 steps do not divide into equal segments.
    point = np.float32([0.2, 0.3, 0.1])
    function = jax.jit(jax.value_and_grad(lambda x: tuned(x, 23)))
    value, grad = function(point)
    for axis, step in enumerate(0.002 * np.eye(3, dtype=np.float32)):
        slope = (function(point + step)[0] - function(point - step)[0]) / 0.004
        assert grad[axis] == pytest.approx(float(slope), rel=0.01)
    assert grad[2] == pytest.approx(-float(value) / 0.1, rel=1e-3)
    assert function(np.float32([0.2, 0.3, 0.0]))[0] == np.inf
    assert function(np.float32([50.0, 0.3, 0.1]))[0] == np.inf


def test_a_gradients_memory_grows_as_the_root_of_the_steps():
    def memory(steps):
        grad = jax.jit(jax.grad(lambda x: tuned(x, steps, (200,))))
        program = grad.lower(np.float32([0.2, 0.3, 0.1])).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert memory(6400) < 9 * memory(100)
