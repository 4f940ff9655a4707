from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbounds._core import compiled, one_trace
from jaxbounds._core.tracing import _compiled

SETTINGS = {}


@compiled
def apply(function, x):
    return function(x)


def reads_a_global(x):
    return SETTINGS["operation"](x) * SETTINGS["factor"]


def test_a_changed_global_is_seen():
    x, table = np.float32(2), np.ones(2, np.float32)
    SETTINGS.update(operation=jnp.square, factor=3.0)
    assert apply(reads_a_global, x) == 12
    SETTINGS.update(factor=np.nextafter(np.float32(3), np.float32(4)).item())
    assert apply(reads_a_global, x) > 12
    SETTINGS.update(operation=jnp.negative, factor=table)
    assert apply(reads_a_global, x).tolist() == [-2, -2]
    table[1] = 5
    assert apply(reads_a_global, x).tolist() == [-2, -10]


def test_a_changed_callback_is_seen():
    def through_host(factor):
        return lambda x: jax.pure_callback(lambda x: np.float32(factor * x), x, x)

    assert [apply(through_host(k), jnp.float32(1)) for k in (2, 3)] == [2, 3]


def test_new_functions_with_the_same_program_share_its_code(compilations):
    def scaled(table):
        return lambda x: x * table

    apply(scaled(np.ones(3)), np.ones(3))
    assert compilations
    compilations.clear()
    assert apply(scaled(np.arange(3.0)), np.ones(3)).tolist() == [0, 1, 2]
    assert not compilations


def test_a_public_call_traces_a_users_function_once():
    def counted(x):
        traces.append(x)
        return x

    traces = []
    with one_trace():
        assert [apply(counted, np.float32(k)) for k in range(3)] == [0, 1, 2]
    assert len(traces) == 1


def test_a_callers_gradient_uses_the_users_rule():
    def with_slope(slope):
        function = jax.custom_jvp(lambda x: x)
        function.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        return function

    slopes = [jax.grad(lambda x, k=k: apply(with_slope(k), x))(jnp.ones(())) for k in (2.0, 3.0)]
    assert slopes == [2, 3]


def test_the_programs_used_least_recently_are_dropped(monkeypatch):
    monkeypatch.setattr(_compiled, "MAX_EQUATIONS", 250)
    programs = _compiled._Programs()
    found = [programs.get(key, lambda: SimpleNamespace(size=100)) for key in "abacad"]
    assert len(set(map(id, found))) == 4
    programs.get("a", pytest.fail)
    again = SimpleNamespace(size=100)
    assert programs.get("b", lambda: again) is again
