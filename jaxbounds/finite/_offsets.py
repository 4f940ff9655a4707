"""A loss table without its offsets.

A constant added to one hypothesis' losses changes no gap, and one added to all the losses on a
symbol changes no difference of losses. But `jit` narrows a problem's leaves to float32, where such
an offset rounds away what the bounds depend on. So a problem also keeps the table's contrasts,
which are formed before any narrowing.
"""

from typing import NamedTuple

import jax
import numpy as np

from .._core import Values, eps, is_traced, matmul, namespace, refuse_above

_MAX_DIFFERENCES = 20_000_000


class Contrasts(NamedTuple):
    """Tables [W, Z], measured from the likeliest symbol y and the likeliest hypothesis v."""

    # loss[w, z] - loss[w, y], which has the same gaps as the loss.
    over_symbols: Values
    # loss[w, z] - loss[v, z], which has the same differences between hypotheses.
    over_hypotheses: Values
    # Both subtractions, which leaves the same differences between gaps.
    over_both: Values


def product(left: Values, right: Values) -> Values:
    """The matrix product, in NumPy if both are concrete."""
    return matmul(left, right) if is_traced(left, right) else np.matmul(left, right)


def contrasts_of(loss: Values, p_z: Values, marginal: Values) -> Contrasts:
    """The contrasts, each within a few eps of its own size."""
    return _measured(loss, *_references(loss, p_z, marginal))


def refine(loss: Values, kept: Contrasts, p_z: Values, marginal: Values) -> Contrasts:
    """The contrasts of `loss`, with the digits that it has lost restored from `kept`.

    `loss` still decides: gradients flow to it, and where it was replaced `kept` is ignored.
    """
    xp = namespace(loss, kept)
    loss = xp.asarray(loss)
    symbol, hypothesis = _references(loss, p_z, marginal)
    sizes = xp.abs(loss) + xp.abs(loss[:, symbol, None])
    slack = 2 * eps(loss) * (sizes + sizes[hypothesis])
    refined = []
    for which, coarse in enumerate(_measured(loss, symbol, hypothesis)):
        fine = _measured(xp.asarray(kept[which]), symbol, hypothesis)[which]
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
    return {"loss": table, "_contrasts": np.stack(_measured(table, symbol, hypothesis))}


def without_exact_offsets(loss: Values, p_z: Values) -> Values:
    """Each row less its loss on the likeliest symbol, if that rounds nothing.

    A row whose offset is large beside its spread is always such a row.
    """
    rows, errors = _difference(loss, loss[:, p_z.argmax(), None])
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


def _measured(loss: Values, symbol: Values, hypothesis: Values) -> Contrasts:
    xp = namespace(loss, symbol, hypothesis)
    loss = xp.asarray(loss)
    rows, errors = _difference(loss, loss[:, symbol, None])
    both = (rows - rows[hypothesis]) + (errors - errors[hypothesis])
    return Contrasts(rows, loss - loss[hypothesis], both)


def _difference(left: Values, right: Values) -> tuple[Values, Values]:
    """left - right as it is rounded, and its exact rounding error (Knuth's two-sum)."""
    rounded = left - right
    back = rounded - left
    return rounded, (left - (rounded - back)) - (right + back)
