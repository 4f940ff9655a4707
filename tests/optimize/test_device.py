"""Where a call computes, on a host that is made to report an accelerator."""

import types

import jax
import numpy as np
import pytest

import jaxbounds as jb
from jaxbounds.optimize import _placement

CPU = jax.local_devices(backend="cpu")[0]


def problem_of(scenarios):
    return jb.FiniteProblem(
        np.ones(scenarios) / scenarios, np.full((scenarios, 4), 0.25), 1 - np.eye(4)
    )


SMALL, LARGE = problem_of(3), problem_of(5000)


@pytest.fixture
def spy(monkeypatch):
    """A bound, and the default device under which it saw each number of scenarios."""
    monkeypatch.setattr(_placement, "current_device", lambda: types.SimpleNamespace(platform="gpu"))
    seen = set()

    class Spy(jb.Bound):
        def __call__(self, problem, params):
            seen.add((len(problem.weights), jax.config.jax_default_device))
            return problem.n

    return Spy(), seen


@pytest.mark.parametrize(
    "call",
    [
        lambda bound, problems: [jb.tighten(bound, x).verify() for x in problems],
        lambda bound, problems: [jb.compare(x, [bound]) for x in problems],
        jb.sweep,
    ],
    ids=["tighten", "compare", "sweep"],
)
def test_only_a_small_problem_leaves_the_accelerator(call, spy):
    bound, seen = spy
    call(bound, [SMALL, LARGE])
    assert seen == {(3, CPU), (5000, None)}


def test_a_problem_stays_where_the_user_placed_it(spy, monkeypatch):
    bound, seen = spy
    monkeypatch.setattr(_placement, "cpu_device", lambda: pytest.fail("it chose a device"))
    with jax.default_device(CPU):
        jb.tighten(bound, SMALL)
    jb.tighten(bound, jax.device_put(LARGE, CPU))
    jb.tighten(bound, SMALL, mesh=jax.sharding.Mesh(np.array([CPU]), ("devices",)))
    assert seen == {(3, CPU), (5000, CPU), (3, None)}


def test_without_a_cpu_a_small_problem_runs_on_the_accelerator(spy, monkeypatch):
    bound, seen = spy
    monkeypatch.setattr(_placement, "cpu_device", lambda: None)
    assert jb.tighten(bound, SMALL).value == 1 and seen == {(3, None)}


def test_many_levels_make_a_problem_large(spy):
    for levels, device in ((5, CPU), (5000, None)):
        with _placement.suitable_device([jb.Chain(levels=levels)], [SMALL], None):
            assert jax.config.jax_default_device == device
