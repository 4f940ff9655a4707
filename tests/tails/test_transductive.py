import itertools
import math

import jax
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import rel_entr, softmax
from scipy.stats import multinomial

import jaxbounds as jb
from jaxbounds.tails import AudibertBousquet, ObservedProblem, Transductive

RNG = np.random.default_rng(0)
N, DELTA, WEIGHTS = 20, 0.1, np.array([0.3, 0.7])
LOSSES, GHOST = RNG.normal(size=(2, 4, N))
POSTERIOR, PRIOR = RNG.dirichlet(np.ones(4), 2)
PROBLEM = ObservedProblem(POSTERIOR, LOSSES, ghost_losses=GHOST)
REFERENCES = RNG.dirichlet(np.ones(16), 2).reshape(2, 4, 4)
FIXED = {"delta": DELTA, "level_weights": WEIGHTS}

# A chain of two levels, and the same for the partitions {0, 1}, {2, 3} with root 2.
FIRST = POSTERIOR[:, None] * RNG.dirichlet(np.ones(4), 4)
CHAIN = np.stack([FIRST, np.outer(FIRST.sum(0), PRIOR)])
TREE = [[1, 1, 2, 2], [2, 2, 2, 2]]

H, GHOST_H = LOSSES[:, None] - LOSSES, GHOST[:, None] - GHOST
SIGMA = np.linalg.norm(GHOST_H - H, axis=-1)
DISTANCE = np.sqrt((H**2 + GHOST_H**2).mean(-1) / 2)
MOVES = 1 - np.eye(4)

pytestmark = pytest.mark.usefixtures("x64")


def along_tree(law):
    first = law[:, None] * np.eye(4)[TREE[0]]
    return np.stack([first, first.sum(0)[:, None] * np.eye(4)[TREE[1]]])


def sharp_formula(chain, references, weights=WEIGHTS, theta=0.75, sigma=SIGMA):
    total = 0
    for plan, reference, weight in zip(chain * MOVES, references * MOVES, weights, strict=True):
        divergence = rel_entr(plan / plan.sum(), reference / reference.sum()).sum()
        budget = 2 * divergence - math.log(1 - theta) - 2 * math.log(weight * DELTA)
        total += math.sqrt(plan.sum() * (plan * sigma**2).sum() * budget / theta) / N
    return total


def printed_formula(chain, references):
    total = 0
    for plan, reference, weight in zip(chain, references, WEIGHTS, strict=True):
        ratio = plan / np.where(plan > 0, reference, 1)
        total += math.sqrt((reference * DISTANCE**2).sum())
        total += (plan * DISTANCE * np.sqrt(np.log1p(ratio))).sum()
        total += (plan * DISTANCE).sum() * math.sqrt(math.log(2 / (weight * DELTA)))
    return math.sqrt(96 / N) * total


def sharp_bound(references=REFERENCES, prior=PRIOR, **options):
    return Transductive(prior=prior, references=references, theta=0.75, **FIXED, **options)


def test_theorem_7_matches_its_formula():
    bound = Transductive(prior=PRIOR, references=REFERENCES, sharp=False, **FIXED)
    value = bound(PROBLEM, {"couplings": CHAIN})
    assert value == pytest.approx(printed_formula(CHAIN, REFERENCES), rel=1e-11)


def test_sharp_form_matches_its_formula_and_gains_from_mass_that_stays():
    value = sharp_bound()(PROBLEM, {"couplings": CHAIN})
    assert value == pytest.approx(sharp_formula(CHAIN, REFERENCES), rel=1e-11)
    budgets = rel_entr(CHAIN, REFERENCES).sum((1, 2)) + np.log(2 / (WEIGHTS * DELTA))
    unconditioned = np.sqrt(8 / 3 * (CHAIN * SIGMA**2).sum((1, 2)) * budgets).sum() / N
    assert value < unconditioned < printed_formula(CHAIN, REFERENCES)


def test_audibert_bousquet_matches_its_formula_and_is_above_theorem_7():
    chain, references = along_tree(POSTERIOR), along_tree(PRIOR)
    budgets = rel_entr(chain, references).sum((1, 2)) + np.log(2 * math.e / (WEIGHTS * DELTA))
    own, other = ((law * DISTANCE**2).sum((1, 2)) for law in (chain, references))
    expected = math.sqrt(96 / N) * (np.sqrt(other) + np.sqrt(2 * own * budgets)).sum()
    bound = AudibertBousquet(representatives=TREE, reference=PRIOR, sharp=False, **FIXED)
    assert bound(PROBLEM) == pytest.approx(expected, rel=1e-11)
    assert expected > printed_formula(chain, references)


def test_sharp_partitions_are_a_case_of_the_free_chain():
    chain, references = along_tree(POSTERIOR), along_tree(PRIOR)
    bound = AudibertBousquet(representatives=TREE, reference=PRIOR, theta=0.75, **FIXED)
    result, expected = jb.tighten(bound, PROBLEM), sharp_formula(chain, references)
    assert result.value == pytest.approx(expected, rel=1e-11)
    assert result.prior.tolist() == [0, 0, 1, 0]
    free = sharp_bound(references, result.prior)(PROBLEM, {"couplings": chain})
    assert free == pytest.approx(expected, rel=1e-11)


def test_unpaired_form_uses_the_papers_distance_and_no_ghost_labels():
    bound = AudibertBousquet(
        representatives=TREE, reference=PRIOR, theta=0.75, paired=False, **FIXED
    )
    chain, references = along_tree(POSTERIOR), along_tree(PRIOR)
    expected = sharp_formula(chain, references, sigma=2 * math.sqrt(N) * DISTANCE)
    assert bound(PROBLEM) == pytest.approx(expected, rel=1e-11)
    true, made_up = (
        bound(ObservedProblem(POSTERIOR, LOSSES > 0, ghost_losses=(GHOST > 0) != labels))
        for labels in (np.arange(N) % 3 == 0, False)
    )
    assert true == pytest.approx(float(made_up), rel=1e-12)


def test_mass_outside_the_reference_takes_the_worst_case():
    stays = np.stack([np.eye(4) / 4] * 2)
    value = sharp_bound(stays)(PROBLEM, {"couplings": CHAIN})
    assert value == pytest.approx((CHAIN * SIGMA).sum() / math.sqrt(N), rel=1e-11)


def test_couplings_that_are_not_a_chain_are_not_believed():
    independent = np.stack([np.diag(POSTERIOR), np.outer(POSTERIOR, PRIOR)])
    value = sharp_bound()(PROBLEM, {"couplings": np.zeros((2, 4, 4))})
    assert value == pytest.approx(sharp_formula(independent[1:], REFERENCES[1:], WEIGHTS[1:]))


def test_tighten_finds_the_best_coupling(tmp_path):
    bound = Transductive(prior=PRIOR, references=REFERENCES[:1], theta=0.75, delta=DELTA)
    jb.tighten(bound, PROBLEM).save(tmp_path / "result.npz")
    result = jb.load(tmp_path / "result.npz")
    (plan,) = result.couplings()
    np.testing.assert_allclose([plan.sum(1), plan.sum(0)], [POSTERIOR, PRIOR], atol=1e-15)
    assert result.value == pytest.approx(sharp_formula(plan[None], REFERENCES[:1], [1]), rel=1e-10)

    def residuals(x):
        return np.r_[x.reshape(4, 4).sum(1) - POSTERIOR, x.reshape(4, 4).sum(0) - PRIOR][1:]

    best = minimize(
        lambda x: sharp_formula(x.reshape(1, 4, 4), REFERENCES[:1], [1]),
        np.outer(POSTERIOR, PRIOR).ravel(),
        bounds=[(1e-12, 1)] * 16,
        constraints={"type": "eq", "fun": residuals},
        tol=1e-12,
    )
    assert result.value == pytest.approx(best.fun, rel=1e-3)


@jax.jit
def on_every_supersample(bound, posteriors, losses, ghost_losses, end):
    def both_sides(posterior, losses, ghost):
        problem = ObservedProblem(posterior, losses, ghost_losses=ghost)
        return problem.transductive_gap(end), bound(problem)

    return jax.vmap(both_sides)(posteriors, losses, ghost_losses)


@pytest.mark.parametrize("partitions", [False, True])
def test_failure_probability_is_at_most_delta(partitions):
    # A sample and its ghost over two symbols, as 16 of the four ordered pairs.
    pairs = np.array(list(itertools.combinations_with_replacement(range(4), 16)))
    counts, worst = np.eye(4)[pairs].sum(1), 0
    for seed in range(12):
        rng = np.random.default_rng(seed)
        loss, p_z, delta = rng.random((3, 2)), rng.dirichlet([5, 5]), rng.uniform(0.05, 0.9)
        losses, ghost = (loss[:, symbols].swapaxes(0, 1) for symbols in np.divmod(pairs, 2))
        # The posterior may even look at the ghost sample.
        posteriors = softmax(rng.uniform(0, 200) * (ghost - losses).mean(-1), -1)
        law = rng.dirichlet(np.ones(3))
        if partitions:
            bound = AudibertBousquet(representatives=[[0, 0, 0]], reference=law, delta=delta)
        else:
            bound = Transductive(prior=law, delta=delta)
        end = np.eye(3)[0] if partitions else law
        gaps, values = map(np.asarray, on_every_supersample(bound, posteriors, losses, ghost, end))
        assert np.isfinite(values).all()
        weights = multinomial.pmf(counts, 16, np.outer(p_z, p_z).ravel())
        worst = max(worst, weights @ (np.abs(gaps) > values) / delta)
    # It does fail at times, so this test would notice a wrong constant.
    assert 0.02 < worst <= 1


@pytest.mark.parametrize(("unit", "offset"), [(1e-25, 0), (1e25, 0), (1, 1e6)])
def test_float32_is_on_the_safe_side_in_any_unit(unit, offset):
    problem = ObservedProblem(POSTERIOR, unit * LOSSES + offset, ghost_losses=unit * GHOST + offset)
    with jax.enable_x64(False):
        value = float(sharp_bound()(problem, {"couplings": CHAIN})) / unit
    assert 1 <= value / sharp_formula(CHAIN, REFERENCES) <= 1.001


def test_hypotheses_with_equal_losses_have_no_gap():
    twins = ObservedProblem(POSTERIOR, LOSSES[[0] * 4], ghost_losses=GHOST[[0] * 4])
    assert sharp_bound()(twins, {"couplings": CHAIN}) == 0


def test_partitions_from_a_metric_follow_its_clusters():
    points = np.array([0, 10, 20, 0, 10, 20, 0.1, 10.1, 20.1])
    fine, root = AudibertBousquet.from_metric(abs(points[:, None] - points)).representatives
    assert len(set(fine)) == 3 and (abs(points[fine] - points) < 1).all()
    assert (points[root].round() == 10).all()


def test_many_hypotheses_are_refused_by_the_free_chain_only():
    losses = np.linspace(0, 1, 5000)[:, None] > np.linspace(0, 1, 4)
    problem = ObservedProblem(np.full(5000, 1 / 5000), losses, ghost_losses=losses[:, ::-1])
    with pytest.raises(ValueError, match=r"25,000,000.*AudibertBousquet"):
        Transductive()(problem)
    assert 0 < AudibertBousquet()(problem) < np.inf


@pytest.mark.parametrize("offset", [1e6, 1.7e9 * np.arange(N)], ids=["constant", "per sample"])
def test_an_offset_survives_the_boundary_of_a_jit(offset):
    problem = ObservedProblem(POSTERIOR, 0.03 * LOSSES + offset, ghost_losses=0.03 * GHOST + offset)
    with jax.enable_x64(False):
        free, tree, gap, narrowed = _at_the_boundary(problem)
    wanted = 0.03 * sharp_formula(along_tree(POSTERIOR), along_tree(PRIOR))
    assert 1 <= free / (0.03 * sharp_formula(CHAIN, REFERENCES)) <= 1.1
    assert 1 <= tree / wanted <= 1.1
    assert gap == pytest.approx(0.03 * PROBLEM.transductive_gap(PRIOR), abs=1e-5)
    assert jb.tighten(_TREE_BOUND, narrowed).value == pytest.approx(wanted, rel=1e-3)


_TREE_BOUND = AudibertBousquet(representatives=TREE, reference=PRIOR, theta=0.75, **FIXED)


@jax.jit
def _at_the_boundary(problem):
    free = sharp_bound()(problem, {"couplings": CHAIN})
    return free, _TREE_BOUND(problem), problem.transductive_gap(PRIOR), problem
