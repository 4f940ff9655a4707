"""What every row of the catalogue owes on every kind of problem.

Compiling is the cost, so each bound's value and gradient is compiled once for each dtype, for one
batch, and all the checks share it.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbounds as jb
from jaxbounds.bounds._bound import applies_to
from jaxbounds.report._catalogue import CATALOGUE
from tests.finite.cases import ordinary, quick_jit, random_problems, stack, truths


def gaussian():
    def problem(gain, covariance):
        constants = {"scale": 1.0, "lipschitz": 1.0, "exchangeable": True}
        made = jb.GaussianProblem(np.diag(gain), covariance, [1.0, 2.0], 10, **constants)
        return eqx.tree_at(lambda p: p.lower_scale, made, made.scale, is_leaf=lambda x: x is None)

    return [problem([0.3, 0.1], [0.2, 0.5]), problem([0.3, 0.0], [0.2, 0.0])]


def observed():
    losses, ghosts = np.random.default_rng(0).random((2, 3, 4))
    options = {"ghost_losses": ghosts, "loss_range": (0, 1), "draw": 1}
    laws = [[0.5, 0.3, 0.2], [0.6, 0.4, 0]]
    return [jb.tails.ObservedProblem(law, losses, **options) for law in laws]


def spaces():
    points = np.random.default_rng(0).normal(size=(4, 2))
    return [jb.suprema.MetricSpace.from_points(x) for x in (points, points[[0, 1, 2, 2]])]


def sampled():
    runs = np.random.default_rng(0).dirichlet(np.ones(3), 16)
    unused = runs * [1, 1, 0] / runs[:, :2].sum(1, keepdims=True)
    options = {"metric": [[0, 1, 1.5], [1, 0, 0.7], [1.5, 0.7, 0]], "scales": [0.6, 0.8, 1]}
    return [jb.SampledProblem.from_posteriors(x, 10, **options) for x in (runs, unused)]


# For each kind: an ordinary problem, one with zero mass or ties, and any more of the same shape.
KINDS = {
    "finite": random_problems,
    "gaussian": gaussian,
    "circle": lambda: [jb.examples.circle(0.2), jb.examples.circle(1e-6)],
    "observed": observed,
    "space": spaces,
    "sampled": sampled,
}
# The circle's information is infinite, and so is that of optimal couplings of moving Gaussians.
MAY_BE_INFINITE = [
    ("circle", jb.MutualInformation()),
    ("circle", jb.Decorrelation()),
    ("circle", jb.Decorrelation(relaxed=True)),
    ("gaussian", jb.GeodesicChain(entropic=False)),
]
problems_of = functools.cache(lambda kind: KINDS[kind]())
ROWS = [
    pytest.param((kind, row.bound), id=f"{kind}: {row.label}")
    for kind in KINDS
    for row in CATALOGUE
    if not row.per_sample
    and isinstance(problems_of(kind)[0], row.only)
    and applies_to(row.bound, problems_of(kind)[0])
]


class Batched:
    """A bound's values and gradients on a batch of problems, under jit and vmap."""

    def __init__(self, kind, bound):
        self.bound, self.problems, self.traces = bound, problems_of(kind), 0
        self.kind, self.batch = kind, stack(self.problems)

        def traced(problem, params):
            self.traces += 1
            return bound(problem, params)

        # These solve each transport by thousands of steps, so running costs more than compiling.
        solves = kind == "finite" and bound in (jb.Wasserstein(), jb.GeodesicChain(entropic=False))
        jit = jax.jit if solves else quick_jit
        self._wide = jit(jax.vmap(jax.value_and_grad(traced, (0, 1))))
        # With both of quick_jit's options, and not with either alone, XLA gets this one wrong.
        jit = jax.jit if (kind, type(bound)) == ("sampled", jb.Coupling) else jit
        self._narrow = jit(jax.vmap(jax.value_and_grad(bound, 1)))
        with jax.enable_x64(True):
            self.start = cast(quick_jit(jax.vmap(bound.init))(self.batch))

    def wide(self, batch, params):
        with jax.enable_x64(True):
            return jax.tree.map(np.asarray, self._wide(cast(batch), cast(params)))

    def narrow(self, params):
        found = self._narrow(cast(self.batch, np.float32), cast(params, np.float32))
        return jax.tree.map(np.asarray, found)


def cast(tree, dtype=np.float64):
    return jax.tree.map(lambda x: np.array(x, dtype), tree)


def noise(tree, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(size=x.shape), tree)


def moved(tree, direction, size):
    return jax.tree.map(lambda x, d: x + size * d, tree, direction)


@pytest.fixture(scope="module", params=ROWS)
def case(request):
    return Batched(*request.param)


def test_every_row_is_covered():
    covered = {param.values[0][1] for param in ROWS}
    assert all(any(eqx.tree_equal(row.bound, bound) for bound in covered) for row in CATALOGUE)


def test_gradients_are_finite_also_at_zero_mass(case):
    values, gradients = case.wide(case.batch, case.start)
    assert values.dtype == np.float64 and np.all(values >= 0)
    for leaf in jax.tree.leaves(gradients):
        assert np.isfinite(leaf[np.isfinite(values)]).all()
    assert np.isfinite(values).all() or (case.kind, case.bound) in MAY_BE_INFINITE


def test_gradients_match_finite_differences(case):
    def relative(x, d):
        square = x.ndim == 3 and x.shape[1] == x.shape[2]
        return x * ((d + d.swapaxes(1, 2)) if square else d)

    point = (case.batch, moved(case.start, noise(case.start), 0.1))
    direction = (jax.tree.map(relative, case.batch, noise(case.batch)), noise(case.start, 1))
    values, gradients = case.wide(*point)
    if values[0] == np.inf:
        return
    products = jax.tree.map(lambda g, d: np.sum(g[0] * d[0]), gradients, direction)
    above, below = (case.wide(*moved(point, direction, size))[0][0] for size in (1e-7, -1e-7))
    slope = (above - below) / 2e-7
    assert sum(jax.tree.leaves(products)) == pytest.approx(slope, rel=1e-3, abs=1e-3 * values[0])


def test_new_values_do_not_retrace_and_rows_of_a_batch_do_not_mix(case):
    forward = case.wide(case.batch, case.start)[0]
    backward = case.wide(*jax.tree.map(lambda x: x[::-1], (case.batch, case.start)))[0]
    np.testing.assert_allclose(backward[::-1], forward, rtol=1e-6)
    assert case.traces == 1


@pytest.mark.parametrize("fault", [lambda x: x * np.nan, lambda x: -1 - x], ids=["nan", "negative"])
def test_bad_input_raises_or_is_infinite_under_a_trace(case, fault):
    assert np.all(case.wide(jax.tree.map(fault, case.batch), case.start)[0] == np.inf)
    with pytest.raises(ValueError):
        case.bound(jax.tree.map(fault, case.problems[0]))


def test_bad_parameters_raise_or_are_infinite_under_a_trace(case):
    with pytest.raises(ValueError, match="params"):
        case.bound(case.problems[0], {"wrong": np.zeros(2)})
    if any(leaf.size for leaf in jax.tree.leaves(case.start)):
        broken = jax.tree.map(lambda x: x * np.nan, case.start)
        values = case.wide(case.batch, broken)[0]
        assert not np.isnan(values).any() and values[0] > 0
        with pytest.raises(ValueError, match="params"):
            case.bound(case.problems[0], jax.tree.map(lambda x: x[0], broken))


def test_a_bound_is_above_the_truth_in_both_dtypes(case):
    """A descent in float32 would find any rounding error that lowers the value."""
    finite = isinstance(case.problems[0], jb.FiniteProblem)
    truth = truths(case.problems, case.bound) if finite else 0
    params = case.start
    for step in range(150 if finite and jax.tree.leaves(params) else 1):
        values, gradients = case.narrow(params)
        assert values.dtype == np.float32 and np.all(values >= truth)
        params = moved(params, jax.tree.map(np.sign, gradients), -0.3 * 0.98**step)
    for size in (0, 0.3, 3, 30):
        point = moved(params, noise(params), size)
        wide, narrow = case.wide(case.batch, point)[0], case.narrow(point)[0]
        assert np.all(wide >= truth) and np.all(narrow >= truth)
        if size < 1:
            assert narrow[0] == pytest.approx(wide[0], rel=1e-2)


@pytest.mark.parametrize("bound", [jb.Chain(levels=2), jb.Decorrelation()], ids=str)
def test_gradients_reach_the_learner_and_the_law(bound, x64):
    problem = ordinary()
    params = bound.init(problem)

    def value(beta, shift):
        p_z = problem.p_z + shift * jnp.array([1, -1, 0])
        made = jb.FiniteProblem.from_learner(problem.loss, p_z, 3, jb.learners.Gibbs(beta))
        return bound(made, params)

    function = quick_jit(jax.value_and_grad(value, (0, 1)))
    slopes = [(function(6 + a, b)[0] - function(6 - a, -b)[0]) / 2e-3 for a, b in 1e-3 * np.eye(2)]
    np.testing.assert_allclose(function(np.float64(6), np.float64(0))[1], slopes, rtol=2e-3)


def test_a_bound_never_sees_the_true_gap():
    problem = ordinary()
    spoilt = eqx.tree_at(lambda p: p.gaps, problem, np.full_like(problem.gaps, np.nan))
    assert jb.bounds._bound.bind(jb.Chain(), problem).problem.gaps is None
    assert jb.MutualInformation()(spoilt) == jb.MutualInformation()(problem)
