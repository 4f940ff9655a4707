"""What the bounds read from a loss table [hypothesis, sample]: its contrasts and its MGF scales.

A constant added to one hypothesis' losses changes no gap, and one added to all the losses on a
symbol changes no difference of losses. But `jit` narrows a problem's leaves to float32, where such
an offset rounds away what the bounds depend on. So a problem also keeps the table's contrasts:
its differences from one column, from one row and from both, formed before any narrowing.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core import (
    Values,
    block_size,
    compiled_for_loops,
    eps,
    is_traced,
    namespace,
    refuse_above,
)
from ..measures import enclose_mgf_scale

_MAX_DIFFERENCES = 20_000_000
# Entries of the table of differences that exist at one time on a CPU, and the bytes of each.
_BLOCK_ENTRIES, _ENTRY_BYTES = 2**16, 128
# Up to this many differences take less time in NumPy than compiling would.
_MAX_ON_HOST = 2**18


class Contrasts(NamedTuple):
    """Tables [W, Z], measured from the likeliest symbol y and the likeliest hypothesis v."""

    # loss[w, z] - loss[w, y], which has the same gaps as the loss.
    over_symbols: Values
    # loss[w, z] - loss[v, z], which has the same differences between hypotheses.
    over_hypotheses: Values
    # Both subtractions, which leaves the same differences between gaps.
    over_both: Values


def contrasts_of(loss: Values, p_z: Values, marginal: Values) -> Contrasts:
    """The contrasts, each within a few eps of its own size."""
    return _contrasts_from(loss, *_references(loss, p_z, marginal))


def restore_digits(loss: Values, kept: Contrasts, p_z: Values, marginal: Values) -> Contrasts:
    """The contrasts of `loss`, with the digits that it has lost restored from `kept`.

    `loss` still decides: gradients flow to it, and where it was replaced `kept` is ignored.
    """
    xp = namespace(loss, kept)
    loss = xp.asarray(loss)
    symbol, hypothesis = _references(loss, p_z, marginal)
    sizes = xp.abs(loss) + xp.abs(loss[:, symbol, None])
    slack = 2 * eps(loss) * (sizes + sizes[hypothesis])
    refined = []
    for which, coarse in enumerate(_contrasts_from(loss, symbol, hypothesis)):
        fine = _contrasts_from(xp.asarray(kept[which]), symbol, hypothesis)[which]
        best = xp.where(xp.abs(fine - coarse) <= slack, fine, coarse)
        if xp is not np:
            best = jax.lax.stop_gradient(best) + (coarse - jax.lax.stop_gradient(coarse))
        refined.append(best)
    return Contrasts(*refined)


def widen_loss(loss: np.ndarray, narrow: Contrasts) -> dict[str, np.ndarray]:
    """The float64 table and contrasts of a problem whose leaves were narrowed, as its fields."""
    rows, columns, both = (np.asarray(table, np.float64) for table in narrow)
    # Each contrast is 0 along its own reference, and any other such line serves as well.
    symbol, hypothesis = np.abs(rows).max(0).argmin(), np.abs(columns).max(1).argmin()
    rebuilt = loss[hypothesis, symbol] + (rows[hypothesis] + columns[:, symbol, None] + both)
    lost = np.abs(rebuilt - loss).max() > 8 * eps(narrow.over_both) * np.abs(both).max()
    table = rebuilt if lost else loss
    return {"loss": table, "_contrasts": np.stack(_contrasts_from(table, symbol, hypothesis))}


def without_exact_offsets(loss: Values, p_z: Values) -> Values:
    """Each row less its loss on the likeliest symbol, if that rounds nothing.

    A row whose offset is large beside its spread is always such a row.
    """
    rows, errors = _two_sum(loss, loss[:, p_z.argmax(), None])
    return namespace(loss).where((errors == 0).all(-1, keepdims=True), rows, loss)


def row_differences(table: Values) -> Values:
    """table[u, z] - table[v, z], as [Z, W, W]."""
    entries, hint = table.size * len(table), "Chain needs only the metric"
    refuse_above(entries, _MAX_DIFFERENCES, "the differences of losses", hint)
    return table.T[:, :, None] - table.T[:, None, :]


def _references(loss: Values, p_z: Values, marginal: Values) -> tuple[Values, Values]:
    """The likeliest symbol and hypothesis.

    A traced index would narrow a concrete table, so there the one nearest the median stands in.
    """
    symbol, hypothesis = (namespace(law).argmax(law) for law in (p_z, marginal))
    if is_traced(loss):
        # All uses must see one choice, though XLA may compute a near tie twice.
        return jax.lax.optimization_barrier((symbol, hypothesis))
    if is_traced(symbol, hypothesis):
        spread = loss - np.median(loss, 1, keepdims=True)
        if is_traced(symbol):
            symbol = np.abs(spread).max(0).argmin()
        hypothesis = np.abs(spread - np.median(spread, 0)).max(1).argmin()
    return symbol, hypothesis


def _contrasts_from(loss: Values, symbol: Values, hypothesis: Values) -> Contrasts:
    xp = namespace(loss, symbol, hypothesis)
    loss = xp.asarray(loss)
    rows, errors = _two_sum(loss, loss[:, symbol, None])
    both = (rows - rows[hypothesis]) + (errors - errors[hypothesis])
    return Contrasts(rows, loss - loss[hypothesis], both)


def _two_sum(left: Values, right: Values) -> tuple[Values, Values]:
    """left - right as it is rounded, and its exact rounding error (Knuth's two-sum)."""
    rounded = left - right
    back = rounded - left
    return rounded, (left - (rounded - back)) - (right + back)


def table_scales(
    loss: Float[Values, "W Z"], law: Float[Values, " Z"], half_range: bool
) -> tuple[Float[Values, " W"], Float[Values, "W W"]]:
    """The scale of each hypothesis' loss, and the metric: the scale of each pair's difference."""
    if not stays_on_host(loss, law):
        return _on_device(loss, law, half_range)
    table = _with_zero(loss)
    pairs, upper = np.triu_indices(len(table), 1), np.zeros((len(table), len(table)))
    upper[pairs] = _pair_scales(table, law, half_range, pairs)
    return _from_upper(upper)


def stays_on_host(loss: Values, law: Values) -> bool:
    """Whether `table_scales` works in NumPy float64, as it then does under a trace too."""
    wide = all(isinstance(x, np.ndarray) and x.dtype == np.float64 for x in (loss, law))
    return wide and loss.size * (len(loss) + 1) // 2 <= _MAX_ON_HOST


@compiled_for_loops
def _on_device(loss: Array, law: Array, half_range: bool) -> tuple[Array, Array]:
    table = _with_zero(loss)
    size, symbols = table.shape
    count = size * (size - 1) // 2
    blocks = -(-count // block_size(_ENTRY_BYTES * symbols, on_cpu=_ENTRY_BYTES * _BLOCK_ENTRIES))
    rows = -(-count // blocks)
    first, second = jnp.triu_indices(size, 1)
    block = jax.checkpoint(partial(_pair_scales, table, law, half_range))
    pairs = jnp.pad(jnp.stack([first, second]), ((0, 0), (0, blocks * rows - count)))
    scales = jax.lax.map(block, pairs.reshape(2, blocks, rows).swapaxes(0, 1)).ravel()[:count]
    return _from_upper(jnp.zeros((size, size), loss.dtype).at[first, second].set(scales))


def _with_zero(loss: Values) -> Values:
    # A hypothesis' own scale is its distance from one whose loss is 0.
    return namespace(loss).pad(loss, ((0, 1), (0, 0)))


def _from_upper(upper: Values) -> tuple[Values, Values]:
    return upper[:-1, -1], (upper + upper.T)[:-1, :-1]


def _pair_scales(table: Values, law: Values, half_range: bool, pairs: Values) -> Values:
    xp, differences = namespace(table), table[pairs[0]] - table[pairs[1]]
    if half_range:
        scales = xp.ptp(differences, axis=-1) / 2 * (1 + 2 * eps(table))
    else:
        differences = xp.where(law > 0, differences, 0)
        scales = enclose_mgf_scale(differences, law)
    # Each difference is rounded once, and the scale moves by no more than its values do.
    return scales + eps(table) * xp.abs(differences).max(-1)
