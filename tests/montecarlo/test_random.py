import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxbounds.montecarlo._law import below, shuffle, split, split_words


def bits_of(*shape):
    return np.random.default_rng(0).integers(2**32, size=(*shape, 2), dtype=np.uint32)


@pytest.mark.parametrize("count", [1, 569, 2**24 + 1])
def test_a_place_is_the_remainder_of_64_bits(count):
    bits = bits_of(100)
    assert below(bits, count).tolist() == [(a * 2**32 + b) % count for a, b in bits.tolist()]


@pytest.mark.parametrize("count", [7, 300, 2**16])
def test_a_shuffle_is_the_order_of_64_bits_also_where_the_first_words_tie(count):
    bits = bits_of(2, count)
    bits[0, :6, 0] = bits[0, 6, 0]
    found = jax.jit(jax.vmap(shuffle))(bits)
    np.testing.assert_array_equal(found, np.lexsort((bits[..., 1], bits[..., 0])))


@pytest.mark.parametrize(("n", "count"), [(3, 8), (12, 180)], ids=["shuffled", "drawn"])
def test_a_split_is_uniform_and_leaves_exactly_the_rest(n, count):
    def rows(bits):
        chosen, other = split(bits, n, count)
        return jnp.concatenate([chosen, other(jnp.arange(count - n))])

    found = np.asarray(jax.jit(jax.vmap(rows))(bits_of(3000, split_words(n, count))))
    assert (np.sort(found) == np.arange(count)).all()
    for place in (0, n - 1):
        assert stats.chisquare(np.bincount(found[:, place], minlength=count)).pvalue > 1e-3


def test_a_splits_work_does_not_follow_the_rows():
    assert split_words(100, 10**9) == split_words(100, 10**4) < 400
