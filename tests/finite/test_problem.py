import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp, softmax

import jaxbounds as jb
from jaxbounds.finite._enumeration import enumerate_types, type_index
from tests.shared.finite import N, ordinary, with_zeros

LOSS, P_Z = ordinary().loss, ordinary().p_z


def build(loss=LOSS, p_z=P_Z, n=N, learner=None, **options):
    return jb.FiniteProblem.from_learner(loss, p_z, n, learner or jb.learners.Gibbs(6), **options)


def test_many_types_and_hypotheses_keep_their_order():
    loss = np.random.default_rng(0).random((100, 3))
    problem = build(loss, n=60, half_range=True)
    np.testing.assert_allclose(problem.posterior, softmax(-6 * problem.counts @ loss.T / 60, 1))


def test_types_give_what_sequences_give():
    signed, absolute, joint = 0, 0, np.zeros((3, 4))
    for sample in map(list, itertools.product(range(3), repeat=N)):
        risks = LOSS[:, sample].mean(1)
        mass, gaps = P_Z[sample].prod() * softmax(-6 * risks), LOSS @ P_Z - risks
        signed, absolute = signed + mass @ gaps, absolute + mass @ abs(gaps)
        joint[sample[0]] += mass
    problem = ordinary()
    assert problem.true_gap() == pytest.approx(signed, rel=1e-12)
    assert problem.true_gap(absolute=True) == pytest.approx(absolute, rel=1e-12)
    view = problem.per_sample()
    np.testing.assert_allclose(view.weights[:, None] * view.posterior, joint, rtol=1e-12)
    assert view.n == 1


@pytest.mark.parametrize("n, symbols", [(1, 4), (5, 1), (4, 3), (3, 6)])
def test_every_type_is_listed_once(n, symbols):
    types = enumerate_types(n, symbols)
    assert len(np.unique(types, axis=0)) == len(types) == math.comb(n + symbols - 1, n)
    assert np.all(types.sum(1) == n) and types.min() >= 0
    np.testing.assert_array_equal(type_index(types, n), np.arange(len(types)))


def test_the_metric_is_the_least_mgf_scale_and_the_half_range_is_above_it():
    problem, t = ordinary(), np.linspace(-60, 60, 24_000)[:, None]
    for u, v in itertools.combinations(range(4), 2):
        h = LOSS[u] - LOSS[v]
        least = np.sqrt(np.max(2 * logsumexp(t * (h - h @ P_Z), 1, b=P_Z) / t[:, 0] ** 2))
        assert least <= problem.metric[u, v] <= least * (1 + 1e-5)
    wide = build(half_range=True)
    np.testing.assert_allclose(wide.metric, np.ptp(LOSS[:, None] - LOSS, axis=-1) / 2)
    np.testing.assert_allclose(wide.scales, np.ptp(LOSS, axis=-1) / 2)
    assert with_zeros().metric[0, 1] == 0


def test_a_metric_of_your_own_is_kept_unless_it_is_too_small():
    metric = ordinary().metric
    np.testing.assert_array_equal(build(metric=2 * metric).metric, 2 * metric)
    with pytest.raises(ValueError, match=r"metric\[\d, \d\] is .* under the table's MGF scale"):
        build(metric=0.9 * metric)


def test_erm_splits_ties_that_rounding_would_break():
    loss = [[0.1, 0.2, 0.3], [0.3, 0.2, 0.1], [0.2, 0.2, 0.2], [1, 1, 1]]
    for table in (loss, np.float32(loss)):
        problem = build(table, learner=jb.learners.ERM())
        row = np.argmax((problem.counts == 1).all(1))
        np.testing.assert_allclose(problem.posterior[row], [1 / 3, 1 / 3, 1 / 3, 0])


def test_a_learner_of_your_own_is_any_function_of_the_counts():
    problem = build(learner=lambda counts: jax.nn.softmax(-6 * jnp.asarray(LOSS) @ counts / N))
    np.testing.assert_allclose(problem.posterior, ordinary().posterior, rtol=1e-6)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.tolist(),
        np.float32,
        jnp.asarray,
        lambda x: pd.DataFrame(x) if x.ndim == 2 else pd.Series(x),
    ],
    ids=["list", "float32", "jax", "pandas"],
)
def test_ordinary_input_gives_the_same_problem(convert):
    loss = np.array([[0, 1, 2], [1, 0, 1], [2, 1, 0], [1, 1, 1]])
    clean, given = build(loss.astype(float)), build(convert(loss), convert(P_Z), np.int64(N))
    raw = jb.FiniteProblem(*map(convert, (clean.weights, clean.posterior, clean.metric)), N)
    for name in ("weights", "posterior", "metric"):
        for problem in (given, raw):
            assert getattr(problem, name).dtype == np.float64
            np.testing.assert_allclose(getattr(problem, name), getattr(clean, name), rtol=1e-6)


@pytest.mark.parametrize(
    "fault, message",
    [
        ({"loss": LOSS * np.nan}, "loss must be finite"),
        ({"loss": LOSS[0]}, "loss must have 2 dimension"),
        ({"loss": [[0, 1], [1]]}, "loss must be a rectangular array"),
        ({"p_z": [0.5, 0.5]}, "p_z must have shape"),
        ({"p_z": [0.5, 0.3, 0.3]}, "p_z must sum to 1"),
        ({"p_z": [0.9, 0.3, -0.2]}, "p_z must not be negative"),
        ({"n": 2.5}, "n must be an integer"),
        ({"n": 0}, "n must be at least 1"),
        ({"learner": jb.learners.ERM}, "learner must be"),
        ({"learner": lambda counts: jnp.ones(4)}, "learner's output must sum to 1"),
        ({"learner": lambda counts: counts / N}, "learner's output must have shape"),
        ({"n": 10**6}, "number 500,001,500,001, and the limit is 5,000,000"),
    ],
)
def test_bad_input_to_a_learner_is_named(fault, message):
    with pytest.raises(ValueError, match=message):
        build(**fault)


@pytest.mark.parametrize(
    "name, value",
    [
        ("weights", [0.5, 0.6]),
        ("weights", [np.nan, 1]),
        ("posterior", [[1.5, -0.5], [0, 1]]),
        ("posterior", np.eye(3)),
        ("metric", [[0, 1], [2, 0]]),
        ("metric", [[0, -1], [-1, 0]]),
        ("n", 0),
        ("scales", [1, 1, 1]),
        ("gaps", [1, 1]),
    ],
)
def test_bad_arrays_are_named(name, value):
    good = {"weights": [0.5, 0.5], "posterior": np.eye(2), "metric": 1 - np.eye(2)}
    with pytest.raises(ValueError, match=name):
        jb.FiniteProblem(**good | {name: value})


def test_a_call_that_lacks_its_data_names_it():
    problem = jb.FiniteProblem([0.5, 0.5], np.eye(2), 1 - np.eye(2))
    calls = {"gaps": problem.true_gap, "scales": lambda: jb.Decorrelation()(problem)}
    for name, call in (calls | {"loss": lambda: jb.Wasserstein()(problem)}).items():
        with pytest.raises(ValueError, match=f"no {name}"):
            call()


def test_a_bad_law_under_a_trace_gives_infinity():
    def value(weights):
        return jb.MutualInformation()(jb.FiniteProblem(weights, np.eye(2), 1 - np.eye(2), scales=1))

    values = jax.vmap(value)(jnp.array([[0.5, 0.5], [0.5, 0.6]]))
    np.testing.assert_allclose(values, [np.sqrt(2 * np.log(2)), np.inf], rtol=1e-5)


def test_erm_keeps_exact_differences_beside_an_offset():
    def gap(table):
        return jb.FiniteProblem.from_learner(table, [0.5, 0.5], 12, jb.learners.ERM()).true_gap()

    # The gap is the mean of abs(k / 12 - 1 / 2) over the heads k of 12 fair tosses.
    exact = sum(math.comb(12, k) * abs(k / 12 - 0.5) for k in range(13)) / 2**12
    for offset in (1e6, -1e6, [1e6, 0]):
        table = np.float32(np.add(offset, 1 - np.eye(2)))
        assert gap(table) == pytest.approx(exact, rel=1e-9)
    assert gap(1e15 + 1 - np.eye(2)) == pytest.approx(exact, rel=1e-9)
    assert jax.jit(gap)(np.float32(1e6 + 1 - np.eye(2))) == pytest.approx(exact, rel=1e-5)


@pytest.mark.parametrize("offset", [1e9, [1e9, 0, -1e7]], ids=["shared", "for each symbol"])
def test_a_concrete_table_keeps_its_digits_when_the_rest_is_traced(offset):
    def made(beta, p_z):
        learner = jb.learners.Gibbs(beta)
        return jb.FiniteProblem.from_learner(LOSS + offset, p_z, N, learner, half_range=True)

    clean = build(half_range=True)
    both, one = jax.jit(lambda beta, p_z: (made(beta, p_z), made(beta, P_Z)))(6.0, P_Z)
    for problem in (both, one):
        assert problem.loss.dtype == np.float32
        np.testing.assert_allclose(problem.posterior, clean.posterior, rtol=1e-4)
        np.testing.assert_allclose(problem.metric, clean.metric, rtol=1e-5)
        # This is what tighten is given.
        table = problem._for_certificate().loss
        differences = (np.diff(np.diff(x, axis=0)) for x in (table, LOSS))
        np.testing.assert_allclose(*differences, atol=1e-5)
    if np.ndim(offset) == 0:
        np.testing.assert_allclose(both.scales, clean.scales, rtol=1e-5)


def test_a_table_that_is_replaced_is_the_one_that_bounds_read():
    edited = eqx.tree_at(lambda p: p.loss, ordinary(), 2 * LOSS + 5)
    bound = jb.ConditionalMutualInformation()
    assert bound(edited) == pytest.approx(2 * float(bound(ordinary())), rel=1e-6)


def test_labels_are_matched_and_not_read_by_position():
    rows, columns, prior = list("abcd"), list("xyz"), np.array([0.1, 0.2, 0.3, 0.4])
    metric = 2 * ordinary().metric
    clean = build(learner=jb.learners.Gibbs(6, prior=prior), metric=metric)
    table = pd.DataFrame(LOSS, rows, columns)
    counted = pd.Series(list("zzyyyxxxxx")).value_counts(normalize=True, ascending=True)
    shuffled = pd.DataFrame(metric, rows, rows).iloc[::-1, [1, 0, 3, 2]]
    learner = jb.learners.Gibbs(6, prior=pd.Series(prior, rows)[::-1])
    given = build(table, counted, learner=learner, metric=shuffled)
    raw = jb.FiniteProblem(
        pd.Series(clean.weights),
        pd.DataFrame(clean.posterior, columns=rows)[::-1],
        shuffled,
        N,
        scales=pd.Series(clean.scales, rows)[::-1],
        gaps=pd.DataFrame(clean.gaps, columns=rows).iloc[::-1, ::-1],
    )
    for name in ("weights", "posterior", "metric", "scales", "gaps"):
        for problem in (given, raw):
            np.testing.assert_allclose(getattr(problem, name), getattr(clean, name), atol=1e-14)
    with pytest.raises(ValueError, match="labels of p_z"):
        build(table, counted.rename({"x": "w"}))
    with pytest.raises(ValueError, match="labels of prior"):
        build(table.set_axis(list("efgh")), learner=learner)
    with pytest.raises(ValueError, match="loss has masked"):
        build(np.ma.masked_greater(LOSS, 0.5))


def test_a_learner_of_your_own_runs_in_float64_and_is_never_stale():
    settings = {"beta": 1.0}

    def learner(counts):
        return jax.nn.softmax(-settings["beta"] * jnp.asarray(LOSS) @ counts / N)

    build(learner=learner)
    settings["beta"] = 6.0
    np.testing.assert_allclose(build(learner=learner).posterior, ordinary().posterior, rtol=1e-12)


def test_a_learner_may_read_the_values_of_its_constants():
    problem = build(learner=lambda counts: jnp.ones(4) / float(jnp.ones(4).sum()))
    np.testing.assert_array_equal(problem.posterior, 0.25)


def test_what_cannot_fit_in_memory_is_refused_at_once(monkeypatch):
    with pytest.raises(ValueError, match=r"StochasticChain needs about .* GB"):
        jb.StochasticChain(levels=10**12)(ordinary())
    monkeypatch.setattr("jaxbounds._core._devices._container_limit", lambda: 10**8)
    with pytest.raises(ValueError, match=r"enumerating the types .* needs about 0.4\d* GB"):
        build(n=2000)


def test_building_a_problem_for_a_new_n_compiles_nothing(compilations):
    build()
    compilations.clear()
    build(n=17).per_sample()
    assert not compilations


@pytest.mark.parametrize("n", [3, 400], ids=["by MGF scales", "by deviations"])
def test_gaps_that_contradict_the_stated_scales_are_refused(n):
    # On a fair coin each difference is nearly Gaussian, so its scale is its standard deviation.
    loss = np.random.default_rng(0).random((40, 2))
    clean = jb.FiniteProblem.from_learner(loss, [0.5, 0.5], n, jb.learners.ERM())
    names = ("weights", "posterior", "metric", "n", "scales", "gaps")
    parts = {name: getattr(clean, name) for name in names}
    for dtype in (np.float32, np.float64):
        given = jb.FiniteProblem(**{name: x.astype(dtype) for name, x in parts.items()})
        assert given.true_gap() == pytest.approx(clean.true_gap(), rel=1e-4)
    for name, wrong, message in (
        ("metric", 0.99 * clean.metric, r"metric\[0, 1\] is"),
        ("scales", 0.99 * clean.scales, r"scales\[0\] is"),
        ("n", 1.1 * n, "the gaps show"),
        ("gaps", clean.gaps + 1e-3, "mean 0"),
    ):
        with pytest.raises(ValueError, match=message):
            jb.FiniteProblem(**parts | {name: wrong})


def test_a_metric_of_standard_deviations_is_refused_for_a_rare_gap():
    weights, gaps = np.array([0.99, 0.01]), np.array([[0, -0.01], [0, 0.99]])
    with pytest.raises(ValueError, match=r"MGF scale of at least 0\.32"):
        jb.FiniteProblem(weights, np.eye(2), 0.1 * (1 - np.eye(2)), gaps=gaps)
