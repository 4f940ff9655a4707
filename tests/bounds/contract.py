"""What every row of the catalogue must do on every kind of problem.

Compiling is the cost. So a bound has one float32 program and one float64 program under jit and
vmap, and its own two programs for plain calls, and all the checks share them.
"""

import functools

import jax
import numpy as np
import pytest

from jaxbounds.bounds import bind
from jaxbounds.finite._dense import DenseForm
from tests.bounds.kinds import CHANGES
from tests.shared.batches import stack


def cases(*kinds, keep=lambda bound: True):
    """The fixture `case` of a module that subclasses `Contract`: each row that these kinds list."""
    params = [
        pytest.param((kind, row.bound), id=f"{kind.name}: {row.label}")
        for kind in kinds
        for row in kind.rows()
        if keep(row.bound)
    ]
    return pytest.fixture(scope="module", params=params)(lambda request: Case(*request.param))


class Case:
    """A bound's values and gradients on all of a kind's problems."""

    def __init__(self, kind, bound):
        self.kind, self.bound, self.problems = kind, bound, kind.problems
        self.batch, self.start = stack(self.problems), stack([*map(bound.init, self.problems)])
        self.has_params = any(leaf.size for leaf in jax.tree.leaves(self.start))
        self._wide = jax.jit(jax.vmap(jax.value_and_grad(bound, (0, 1))))
        self._narrow = jax.jit(jax.vmap(jax.value_and_grad(bound, 1)))

    def wide(self, batch, params):
        """Values and gradients in float64. It runs on two problems at a time."""
        with jax.enable_x64(True):
            starts = range(0, len(jax.tree.leaves(batch)[0]), 2)
            found = [self._wide(*rows(cast((batch, params)), slice(i, i + 2))) for i in starts]
            return jax.tree.map(lambda *parts: np.concatenate(parts), *found)

    def narrow(self, params):
        """Values and gradients in the parameters. jit narrows the problems, as it does a user's."""
        return jax.tree.map(np.asarray, self._narrow(self.batch, cast(params, np.float32)))

    def wide_at_narrow_plans(self, params):
        """The first problem's float64 value at the plans that float32 makes from the parameters.

        Sinkhorn's kernel has a floor that depends on the dtype, so the same parameters can give
        two different chains.
        """
        problem, first = self.problems[0], cast(rows(params, 0), np.float32)
        given = {"couplings": couplings(self.bound, problem, first)}
        if "log_reference" in first:
            given["log_reference"] = first["log_reference"]
        with jax.enable_x64(True):
            return float(self.bound(problem, cast(given)))

    @functools.cached_property
    def wide_at_start(self):
        return self.wide(self.batch, self.start)

    @functools.cached_property
    def narrow_at_start(self):
        return self.narrow(self.start)[0]

    @functools.cached_property
    def first_two(self):
        return rows((self.batch, self.start), slice(2))

    @functools.cached_property
    def truths(self):
        return self.kind.truths(self.bound)

    def assert_true(self, values, which=slice(None)):
        below = ~(np.asarray(values, np.float64) >= self.truths[which])
        assert below.mean() <= getattr(self.bound, "delta", 0), np.flatnonzero(below)


@jax.jit
def couplings(bound, problem, params):
    return bind(bound, problem).couplings(params)


def rows(tree, which):
    return jax.tree.map(lambda x: x[which], tree)


def cast(tree, dtype=np.float64):
    return jax.tree.map(lambda x: np.array(x, dtype), tree)


def noise(tree, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(size=x.shape), tree)


def moved(tree, direction, size):
    return jax.tree.map(lambda x, d: x + size * d, tree, direction)


class Contract:
    def test_gradients_are_finite_also_at_zero_mass(self, case):
        values, gradients = case.wide_at_start
        assert values.dtype == np.float64
        for leaf in jax.tree.leaves(gradients):
            assert np.isfinite(leaf[np.isfinite(values)]).all()
        assert np.isfinite(values).all() or case.bound in case.kind.may_be_infinite

    def test_gradients_match_finite_differences(self, case):
        def relative(x, d):
            square = x.ndim == 3 and x.shape[1] == x.shape[2]
            return x * ((d + d.swapaxes(1, 2)) if square else d)

        batch, start = case.first_two
        point = (batch, moved(start, noise(start), 0.1))
        direction = (jax.tree.map(relative, batch, noise(batch)), noise(start, 1))
        values, gradients = case.wide(*point)
        if values[0] == np.inf:
            assert case.bound in case.kind.may_be_infinite
            return
        products = jax.tree.map(lambda g, d: np.sum(g[0] * d[0]), gradients, direction)
        step, slack = case.kind.step, case.kind.slack
        above, below = (case.wide(*moved(point, direction, size))[0][0] for size in (step, -step))
        slope = pytest.approx((above - below) / (2 * step), rel=slack, abs=slack * values[0])
        assert sum(jax.tree.leaves(products)) == slope

    def test_rows_of_a_batch_do_not_mix(self, case):
        backward = case.wide(*rows(case.first_two, slice(None, None, -1)))[0]
        np.testing.assert_allclose(backward[::-1], case.wide_at_start[0][:2], rtol=1e-6)

    def test_init_can_be_traced_and_batched(self, case):
        found = jax.eval_shape(jax.vmap(case.bound.init), case.batch)
        assert jax.tree.map(np.shape, found) == jax.tree.map(np.shape, case.start)

    def test_new_values_compile_nothing(self, case, compilations):
        case.bound(case.problems[0])
        compilations.clear()
        for problem in case.problems[1:4]:
            case.bound(problem)
        assert not compilations

    @pytest.mark.parametrize("fault", [lambda x: x * np.nan, lambda x: -1 - x], ids=["nan", "sign"])
    def test_bad_input_raises_or_is_infinite_under_a_trace(self, case, fault):
        batch, start = case.first_two
        assert np.all(case.wide(jax.tree.map(fault, batch), start)[0] == np.inf)
        with pytest.raises(ValueError):
            case.bound(jax.tree.map(fault, case.problems[0]))

    def test_bad_parameters_raise_or_are_infinite_under_a_trace(self, case):
        with pytest.raises(ValueError, match="params"):
            case.bound(case.problems[0], {"wrong": np.zeros(2)})
        if case.has_params:
            batch, start = case.first_two
            broken = jax.tree.map(lambda x: x * np.nan, start)
            values = case.wide(batch, broken)[0]
            assert not np.isnan(values).any() and values[0] > 0
            with pytest.raises(ValueError, match="params"):
                case.bound(case.problems[0], rows(broken, 0))

    def test_a_bound_is_above_the_truth_in_both_dtypes(self, case):
        """A descent in float32 would find any rounding error that lowers the value."""
        wide, narrow = case.wide_at_start[0], case.narrow_at_start
        assert narrow.dtype == np.float32
        assert narrow[0] == pytest.approx(wide[0], rel=case.kind.agreement)
        case.assert_true(wide)
        case.assert_true(narrow)
        if not case.has_params:
            return
        params, steps = case.start, case.kind.descent
        for step in range(steps):
            values, gradients = case.narrow(params)
            case.assert_true(values)
            signs = jax.tree.map(lambda g: np.sign(np.nan_to_num(g)), gradients)
            params = moved(params, signs, -0.3 * 0.05 ** (step / steps))
        dense = isinstance(bind(case.bound, case.problems[0]), DenseForm)
        for size in (0, 0.3, 3, 30):
            point = moved(params, noise(params), size)
            wide, narrow = case.wide(case.batch, point)[0], case.narrow(point)[0]
            case.assert_true(wide)
            case.assert_true(narrow)
            if size < 1 and dense:
                assert narrow[0] == pytest.approx(case.wide_at_narrow_plans(point), rel=1e-3)
            elif size < 1:
                assert narrow[0] == pytest.approx(wide[0], rel=case.kind.agreement)

    def test_a_unit_scales_the_bound_and_an_offset_leaves_it(self, case):
        """In a plain call and under jit. Below float32's range only the truth is asked for."""
        count = 2 + 2 * len(CHANGES) * case.kind.has_units
        plain = np.array([case.bound(problem) for problem in case.problems[:count]], np.float64)
        case.assert_true(plain, slice(count))
        expected = case.wide_at_start[0][:2]
        for values in (plain, case.narrow_at_start[:count].astype(np.float64)):
            assert values[0] == pytest.approx(expected[0], rel=case.kind.agreement)
            for (unit, _), pair in zip(CHANGES, values[2:].reshape(-1, 2), strict=False):
                if unit > 1e-38:
                    np.testing.assert_allclose(pair / unit, expected, rtol=2e-2, err_msg=str(unit))
