"""An infinite chain whose kernels only converge weakly need not bound the gap."""

from fractions import Fraction

import jax
import numpy as np

import jaxbounds as jb


def test_weak_convergence_of_the_kernels_is_not_enough():
    # Z is uniform on [0, 1], n = 1, the loss is 1[w != z], W = Z, and W_k is W cut to k bits.
    # A draw of 400 bits stands for a real number.
    random = np.random.default_rng(0)
    draws = [Fraction(int.from_bytes(random.bytes(50)), 2**400) for _ in range(50)]

    def gap(w, z):
        return 1 - (w != z)

    def cut(w, bits):
        return Fraction(int(w * 2**bits), 2**bits)

    assert all(gap(z, z) == 1 for z in draws)
    assert all(abs(cut(z, 100) - z) < 2.0**-100 for z in draws)
    assert all(gap(cut(z, k), z) == 0 for z in draws for k in range(101))

    # Fixed hypotheses have equal losses almost surely, so d = |u - v| / 100 satisfies equation 13.
    # W_0 is an independent copy of W; then W_k moves by 2^-k half the time, and holds k bits.
    levels = np.arange(1, 200)
    squares = np.where(levels == 1, 1 / 12 + 1 / 16 + 1 / 16, 4.0**-levels / 2)
    equation_16 = np.sqrt(2) * np.sum(np.sqrt(squares) / 100 * (np.sqrt(levels * np.log(2)) + 2))
    assert equation_16 < 0.04

    # On any grid the chain here starts at W itself, and so includes the last step.
    problem = jb.FiniteProblem.from_learner(1 - np.eye(8), np.full(8, 1 / 8), 1, jb.learners.ERM())
    assert problem.true_gap() == 7 / 8 < jax.jit(jb.StochasticChain(relaxed=True))(problem)
