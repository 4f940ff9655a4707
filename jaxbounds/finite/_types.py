"""Types: the count vectors of samples. They stand for all orderings of a sample at once."""

import math

import jax.numpy as jnp
import numpy as np
from scipy.special import gammaln, xlog1py, xlogy

from .._core import Values, is_traced
from ..measures import kl_terms, normalize


def count_types(n: int, symbols: int) -> int:
    return math.comb(n + symbols - 1, symbols - 1)


def enumerate_types(n: int, symbols: int) -> np.ndarray:
    """All vectors of `symbols` counts that sum to n, [S, symbols].

    The order is reverse lexicographic, so that for n = 1 row z is the symbol z.
    """
    types = np.empty((count_types(n, symbols), symbols), dtype=np.int32)
    left = np.array([n])
    for symbol in range(symbols - 1):
        # Each prefix with `left` samples left branches into the counts 0..left.
        firsts = np.cumsum(left + 1) - (left + 1)
        counts = np.arange(firsts[-1] + left[-1] + 1) - np.repeat(firsts, left + 1)
        left = np.repeat(left, left + 1) - counts
        types[:, symbol] = np.repeat(counts, _completions(n, symbols - symbol - 1)[left])
    types[:, -1] = left
    return types[::-1]


def type_index(types: np.ndarray, n: int) -> np.ndarray:
    """The rows at which `enumerate_types` lists `types` [..., symbols]."""
    symbols = types.shape[-1]
    left = n - np.cumsum(types, -1) + types
    index = np.zeros(types.shape[:-1], dtype=np.int64)
    for symbol in range(symbols - 1):
        completions = _completions(n, symbols - symbol)
        index += completions[left[..., symbol]] - completions[left[..., symbol + 1]]
    return count_types(n, symbols) - 1 - index


def _completions(n: int, symbols: int) -> np.ndarray:
    """The number of types of each size 0..n."""
    counts = np.ones(n + 1, dtype=np.int64)
    for _ in range(symbols - 1):
        counts = np.cumsum(counts)
    return counts


def stirling_terms(types: np.ndarray) -> np.ndarray:
    """The part of a type's log probability that does not depend on the law, up to a constant."""
    counts = np.arange(types.max() + 1.0)
    terms = (xlogy(counts, counts) - counts - gammaln(counts + 1))[types].sum(-1)
    return terms - terms.max()


def type_weights(types: Values, stirling: Values, law: Values) -> Values:
    """The multinomial probabilities of all types.

    Written as a divergence plus Stirling's remainder, the log has no large terms to cancel.
    Concrete arrays stay in NumPy.
    """
    n = types.sum(-1, keepdims=True)
    if is_traced(types, stirling, law):
        seen = jnp.asarray(types / n, law.dtype)
        return normalize(jnp.exp(stirling - n[:, 0] * kl_terms(seen, law).sum(-1)))
    seen = types / n
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        terms = np.where(seen > 0, xlog1py(seen, (seen - law) / law), 0) - (seen - law)
    return normalize(np.exp(stirling - n[:, 0] * terms.sum(-1)))
