import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbounds as jb
from jaxbounds._core import compiled
from jaxbounds._core.tracing import _compiled
from tests.shared.finite import random_problems


@pytest.mark.parametrize("bound", [jb.Chain(levels=2), jb.Coupling()])
def test_a_certified_value_does_not_depend_on_the_optimization_level(bound, monkeypatch):
    results = [jb.tighten(bound, problem, steps=0) for problem in random_problems()[:12]]
    for levels in ((np.inf, 1),), ():
        monkeypatch.setattr(_compiled, "_LEVELS", levels)
        for result in results:
            # A value that is all rounding margin moves within that margin.
            slack = 1e-8 * result.problem.metric.max()
            again = jb.tighten(bound, result.problem, start=result, steps=0)
            assert again.value == pytest.approx(result.value, rel=1e-10, abs=slack)
            assert result.problem.true_gap() <= again.value < np.inf


def test_only_a_program_with_little_to_do_goes_without_optimization():
    def level(trips):
        def repeated(x):
            return jax.lax.scan(lambda x, _: (jnp.sin(x), None), x, length=trips)[0]

        work = _compiled.count_entries(jax.make_jaxpr(repeated)(np.ones(1000)))
        return _compiled.optimization_level(work)

    # None stands for all of XLA's optimizations.
    assert level(2) == 0 and level(10**8) is None


def test_a_program_with_few_runs_can_be_called_under_jit():
    double = compiled(lambda x: 2 * x, runs=1)
    assert double(np.float32(1)) == jax.jit(lambda: double(np.float32(1)))() == 2
