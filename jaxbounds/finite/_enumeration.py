"""The types of samples, and a learner run on each.

A type is the vector of a sample's counts. It stands for all orderings of the sample at once.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array

from .._core import (
    Columns,
    Flag,
    Values,
    cast,
    check_distances,
    check_finite,
    check_interrupt,
    check_law,
    check_shape,
    compiled,
    float64,
    is_traced,
    names_of,
    namespace,
    one_trace,
    read,
    read64,
    read_count,
    refuse_above,
    refuse_memory,
    to_numpy,
    under_trace,
)
from .._core.tracing import full_precision, trace
from ..measures import in_one_order, kl_terms, matrix_product, normalize, or_nan
from ._learners import RiskLearner, comparable_losses
from ._loss_table import Contrasts, contrasts_of, stays_on_host, table_scales, without_exact_offsets

MAX_TYPES = 5_000_000
MAX_ENTRIES = 100_000_000
MAX_HYPOTHESES = 10_000
_TYPES_AT_ONCE, _RISKS_AT_ONCE = 8192, 2**16
Learner = RiskLearner | Callable[[Array], Any]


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
    each = scipy.special.xlogy(counts, counts) - counts - scipy.special.gammaln(counts + 1)
    terms = each[types].sum(-1)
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
        logs = scipy.special.xlog1py(seen, (seen - law) / law)
        terms = np.where(seen > 0, logs, 0) - (seen - law)
    return normalize(np.exp(stirling - n[:, 0] * terms.sum(-1)))


@one_trace()
def enumerate_learner(
    loss: Any, p_z: Any, n: Any, learner: Learner, metric: Any, half_range: bool
) -> dict[str, Any]:
    """The fields of a FiniteProblem: NumPy float64, unless one of them depends on a tracer.

    `loss` is [hypothesis, sample]. The empirical risks of a concrete table are formed in NumPy
    float64, under a trace too.
    """
    if not (isinstance(learner, RiskLearner) or callable(learner)) or isinstance(learner, type):
        raise ValueError("learner must be Gibbs(beta), ERM(), or a function of the counts")
    loss, p_z = in_one_order(loss=(loss, 1), p_z=(p_z, 0))
    loss, metric = in_one_order(loss=(loss, 0), metric=(metric, 0, 1))
    labels = names_of(loss, metric, Columns(metric))
    if isinstance(learner, RiskLearner):
        learner = learner._in_order_of(labels, "loss")
    loss, p_z, n = read(loss, "loss", 2), read64(p_z, "p_z", 1), read_count(n, "n")
    hypotheses, symbols = loss.shape
    meaning = "an entry for each column of loss, which is [hypothesis, sample]"
    check_shape(p_z, (symbols,), "p_z", meaning)
    valid = check_finite(loss, "loss") & check_law(p_z, "p_z")
    if metric is not None:
        if half_range:
            raise ValueError("metric and half_range=True exclude each other: give one of them")
        metric = read64(metric, "metric", 2)
        check_shape(metric, (hypotheses, hypotheses), "metric", "hypotheses by hypotheses")
        valid &= check_distances(metric, "metric")
    _refuse_large(n, hypotheses, symbols)

    types = enumerate_types(n, symbols)
    counts, p_z = types.astype(float), normalize(_widest(p_z))
    if isinstance(learner, RiskLearner):
        posterior = _run_on_risks(learner, counts, loss)
    else:
        posterior = _run_function(learner, counts, hypotheses)
    valid &= check_law(posterior, "the learner's output")
    posterior = normalize(posterior)
    loss, weights = _widest(loss), type_weights(counts, stirling_terms(types), p_z)
    contrasts = contrasts_of(loss, p_z, matrix_product(weights, posterior))
    scales, least = _scales(loss, contrasts, p_z, half_range)
    if metric is not None:
        enough, least = _raised_metric(metric, least)
        valid &= enough
    centred = matrix_product(contrasts.over_symbols, p_z)[:, None] - contrasts.over_symbols
    fields = {
        "weights": or_nan(valid, weights),
        "posterior": posterior,
        "metric": least,
        "n": np.array(float(n)),
        "scales": scales,
        "gaps": matrix_product(counts / n, centred.T),
        "loss": loss,
        "p_z": p_z,
        "counts": counts,
        "_contrasts": namespace(contrasts).stack(contrasts),
    }
    if is_traced(fields):
        fields = cast(fields, jnp.result_type(float))
    return fields | {"sample_size": n, "_labels": labels}


def _refuse_large(n: int, hypotheses: int, symbols: int) -> None:
    hint = "use a smaller n or fewer symbols, or a SampledProblem"
    count, what = count_types(n, symbols), f"the types of {n} samples over {symbols} symbols"
    refuse_above(count, min(MAX_TYPES, MAX_ENTRIES // max(hypotheses, symbols)), what, hint)
    refuse_above(hypotheses, MAX_HYPOTHESES, "the hypotheses", "use fewer rows of loss")
    entries = 4 * count * (hypotheses + symbols) + 3 * hypotheses**2
    refuse_memory(8 * entries, f"enumerating {what} for {hypotheses} hypotheses", hint)


def _widest(values: Values) -> Values:
    return values.astype(jnp.result_type(float) if is_traced(values) else np.float64)


def _run_on_risks(learner: RiskLearner, counts: np.ndarray, loss: Values) -> Values:
    """A built-in learner on every type. In NumPy it takes blocks, whose work arrays stay small."""
    tables, xp = comparable_losses(loss.T, _widest(loss).dtype), namespace(learner, loss)
    blocks = 1 + len(counts) * len(loss) // _RISKS_AT_ONCE if xp is np else 1
    parts = np.array_split(normalize(counts), blocks)
    return xp.concatenate(
        [learner._posterior(*(matrix_product(part, x) for x in tables)) for part in parts]
    )


def _run_function(learner: Callable, counts: np.ndarray, hypotheses: int) -> Values:
    """A user's learner on every type: in float64, unless it is under a transform."""

    def each(rows: Array) -> Array:
        with full_precision():
            return jax.vmap(lambda row: jnp.asarray(learner(row), row.dtype))(rows)

    # A learner's parameters may be traced inside a closure, which only calling it reveals.
    try:
        traced, run = (
            trace(each, counts[:1]).closes_over_tracers,
            compiled(each, runs=1 + len(counts) / _TYPES_AT_ONCE),
        )
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        # It reads the value of an array that it computes from constants, which jit forbids.
        traced, run = is_traced(each(jnp.asarray(counts[:1], float))), each
    traced |= under_trace()
    # Blocks come in a few sizes, so that several sample sizes share what is compiled.
    size, blocks = min(_TYPES_AT_ONCE, 4 ** -(-len(counts).bit_length() // 2)), []
    padded = np.pad(counts, ((0, -len(counts) % size), (0, 0)), "edge")
    with contextlib.nullcontext() if traced else float64():
        for start in range(0, len(padded), size):
            check_interrupt()
            blocks.append(run(jnp.asarray(padded[start : start + size], float)))
    posterior = (jnp if traced else np).concatenate(blocks)[: len(counts)]
    check_shape(posterior[0], (hypotheses,), "the learner's output", "one for each loss row")
    return posterior


def _scales(loss: Values, contrasts: Contrasts, p_z: Values, half_range: bool) -> tuple:
    """The scale of each hypothesis' loss, and the metric."""
    if is_traced(loss) or stays_on_host(loss, p_z):
        p_z = namespace(loss).asarray(p_z)
        return table_scales(without_exact_offsets(loss, p_z), p_z, half_range)
    if not under_trace(p_z):
        with float64():
            return to_numpy(table_scales(without_exact_offsets(loss, p_z), p_z, half_range))
    # Under a trace the table is narrowed, which moves a scale by no more than its entries.
    p_z = jnp.asarray(p_z, float)
    found = []
    for which, table in enumerate((contrasts.over_symbols, contrasts.over_both)):
        narrow = jnp.asarray(table, p_z.dtype)
        errors = jnp.finfo(p_z.dtype).eps * jnp.abs(narrow).max(-1)
        if which:
            errors = (errors[:, None] + errors) * (1 - jnp.eye(len(errors), dtype=p_z.dtype))
        found.append(table_scales(narrow, p_z, half_range)[which] + errors)
    return tuple(found)


def _raised_metric(given: Values, least: Values) -> tuple[Flag, Values]:
    """The user's metric, raised to the enclosed scales where it is under them within rounding."""
    xp, enough = namespace(given, least), given >= least * (1 - 1e-4) - 1e-6 * least.max()
    if xp is np and not enough.all():
        u, v = np.unravel_index(np.argmax(least - given), given.shape)
        raise ValueError(
            f"metric[{u}, {v}] is {given[u, v]:.6g}, under the table's MGF scale "
            f"{least[u, v]:.6g}: raise it, or omit it"
        )
    return xp.all(enough), xp.maximum(given, least)
