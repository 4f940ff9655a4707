"""The circle against the recalled figures, and its chain against the definition."""

import functools

import jax
import mpmath
import numpy as np
import pytest
from scipy import special

import jaxbounds as jb
from jaxbounds.circle import DyadicArcs, RandomArcs

ARCS = 64
LEAST = np.pi / np.sqrt(3)


@functools.cache
def compared(epsilon):
    return jb.compare(jb.examples.circle(epsilon))


def series(epsilon, ratio, link):
    """sum_k link(k) sqrt(2 J(ratio^k)), at 60 digits."""

    def information(e, m):
        outside = (1 - e) * (1 - 1 / m) * mpmath.log(1 - e) if e < 1 else 0
        return (e + (1 - e) / m) * mpmath.log(m * e + 1 - e) + outside

    with mpmath.workdps(60):
        e, ratio = mpmath.mpf(epsilon), mpmath.mpf(ratio)
        return sum(link(k) * mpmath.sqrt(2 * information(e, ratio**k)) for k in range(1, 120))


@pytest.mark.parametrize(
    ("inverse", "dyadic", "stochastic"),
    [
        (20, 1.10139, 0.49506),
        (50, 0.46122, 0.20877),
        (100, 0.23645, 0.10741),
        (400, 0.06103, 0.02784),
    ],
)
def test_the_chain_is_within_twice_the_truth_and_the_recalled_rows_come_out(
    inverse, dyadic, stochastic
):
    problem, table = jb.examples.circle(epsilon=1 / inverse), compared(1 / inverse)
    assert table["Dyadic chaining, recalled formula"].value == pytest.approx(dyadic, abs=6e-6)
    assert table["Stochastic chaining, recalled formula"].value == pytest.approx(
        stochastic, abs=6e-6
    )
    assert "not checked against the papers" in " ".join(str(table).split())
    assert LEAST / inverse < table["Chain"].value < 1.6 * problem.true_gap()
    assert table["Flow along the circle"].value == pytest.approx(LEAST / inverse)
    assert table["Mutual information (Xu-Raginsky)"].value == np.inf


def test_every_row_is_saved_and_loaded(tmp_path):
    for result in compared(1 / 20).values():
        result.save(tmp_path / "result.npz")
        assert jb.load(tmp_path / "result.npz").verify() == result.value


@pytest.mark.parametrize("epsilon", [0, 1e-12, 1e-4, 0.35, 1])
def test_each_series_is_enclosed_from_above(epsilon, dtype):
    problem = jb.examples.circle(epsilon)
    for bound, ratio, link in [
        (DyadicArcs(), 2, lambda k: 12 / 2**k),
        (RandomArcs(), 3.75, lambda k: mpmath.pi / 3.75 ** (k - 1)),
        (jb.PartitionChain(), 2, lambda k: 2 * mpmath.sin(mpmath.pi / 2 ** (k + 1))),
    ]:
        exact = series(epsilon, ratio, link)
        slack = 0.1 * epsilon**0.5 * (epsilon < 0.1) + 1e-30
        assert exact <= float(bound(problem)) <= 1.002 * exact + slack


def test_the_chain_matches_its_couplings_written_out():
    epsilon, random = 0.1, np.random.default_rng(0)
    params = {"log_background": np.log(3.0), "log_moves": 2 * random.normal(size=(4, ARCS, ARCS))}
    found = jb.tighten(jb.Chain(), jb.examples.circle(epsilon), start=params, steps=0).shares()

    places = np.arange(ARCS)
    points = np.exp(2j * np.pi * places / ARCS)
    chords, offsets = abs(points[:, None] - points), (places - places[:, None]) % ARCS
    moving = 1 / (1 / (3 * epsilon) + 1 / (1 - epsilon))
    law = epsilon * np.eye(ARCS) + moving / ARCS

    def cost(plan, distances):
        mass = plan.mean(0)
        return np.sum(distances * np.sqrt(2 * mass * special.rel_entr(plan, mass).mean(0)))

    for share, logits in zip(found[1:], params["log_moves"], strict=False):
        # plan[s, u, v], with the maximizer in arc s.
        plan = law[:, :, None] * special.softmax(logits, 1)[offsets[:, :, None], offsets]
        assert share == pytest.approx(cost(plan, chords))
        law = plan.sum(1)
    assert found[-1] == pytest.approx(cost(law, 4 / np.pi))

    widths = 2 * np.pi / ARCS / 15.0 ** np.arange(12)
    lengths = 2 * np.sin(widths[:, None] * abs(np.arange(-7, 8)) / 30).mean(1)
    tail = epsilon * lengths @ np.sqrt(2 * np.log(2 * np.pi * 15 / widths))
    assert tail < found[0] < 1.01 * tail


def test_a_process_with_these_increments_attains_the_flow_bound():
    angles = (np.arange(4096) + 0.5) * 2 * np.pi / 4096
    # X_t = f(t - the maximizer), and f has its peak at 0.
    f = np.sqrt(3) * ((angles - np.pi) ** 2 / (2 * np.pi) - np.pi / 6)
    assert (f.mean(), f.max()) == pytest.approx((0, LEAST), abs=2e-3)
    slopes = np.geomspace(0.1, 100, 30)[:, None] * [1, -1]
    for turn in (1, 10, 300, 1024, 2048):
        chord = 2 * np.sin(np.pi * turn / 4096)
        increments = (f - np.roll(f, turn)) / chord
        logs = special.logsumexp(slopes[..., None] * increments, -1) - np.log(4096)
        assert (logs <= slopes**2 / 2).all()


def test_the_chain_is_true_at_the_ends_and_inf_past_them():
    epsilons = np.array([0, 1e-20, 0.5, 1, 1.1, np.nan], np.float32)
    values = jax.jit(jax.vmap(lambda e: jb.Chain(levels=1)(jb.examples.circle(e))))(epsilons)
    assert 0 <= values[0] < 1e-30
    assert (LEAST * epsilons[1:4] < values[1:4]).all()
    # At epsilon = 1 no uniform mass hides the maximizer, and the one level reveals its arc.
    assert 1 < values[3] / (4 / np.pi * np.sqrt(2 * np.log(ARCS))) < 1.03
    assert (values[4:] == np.inf).all()
