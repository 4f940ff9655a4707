"""A learner run on every type of sample."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    Columns,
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
    require,
    to_numpy,
    under_trace,
)
from .._core.tracing import full_precision, trace
from ..measures import in_one_order, normalize
from ._learners import RiskLearner, comparable_losses
from ._offsets import Contrasts, contrasts_of, product, without_exact_offsets
from ._scales import describe_shortfall, stays_on_host, table_scales
from ._types import count_types, enumerate_types, stirling_terms, type_weights

MAX_TYPES = 5_000_000
MAX_ENTRIES = 100_000_000
MAX_HYPOTHESES = 10_000
_BLOCK = 8192

Learner = RiskLearner | Callable[[Array], Any]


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
    check_shape(
        p_z, (symbols,), "p_z", "an entry for each column of loss, which is [hypothesis, sample]"
    )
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
    posterior = _posterior(learner, loss, counts)
    valid &= check_law(posterior, "the learner's output")
    loss, weights = _widest(loss), type_weights(counts, stirling_terms(types), p_z)
    contrasts = contrasts_of(loss, p_z, product(weights, posterior))
    scales, least = _scales(loss, contrasts, p_z, half_range)
    if metric is not None:
        enough, least = _own_metric(metric, least)
        valid &= enough
    centred = product(contrasts.over_symbols, p_z)[:, None] - contrasts.over_symbols
    fields = {
        "weights": jnp.where(valid, weights, jnp.nan) if is_traced(valid) else weights,
        "posterior": normalize(posterior),
        "metric": least,
        "n": np.array(float(n)),
        "scales": scales,
        "gaps": product(counts / n, centred.T),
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


def _posterior(learner: Learner, loss: Values, counts: np.ndarray) -> Values:
    if isinstance(learner, RiskLearner):
        tables = comparable_losses(loss.T, _widest(loss).dtype)
        return learner._posterior(*(product(normalize(counts), table) for table in tables))
    return _run_own(learner, counts, len(loss))


def _run_own(learner: Callable, counts: np.ndarray, hypotheses: int) -> Values:
    """A user's learner on every type: in float64, unless it is under a transform."""

    def each(rows: Array) -> Array:
        with full_precision():
            return jax.vmap(lambda row: jnp.asarray(learner(row), row.dtype))(rows)

    # A learner's parameters may be traced inside a closure, which only calling it reveals.
    try:
        traced, run = (
            trace(each, counts[:1]).closes_over_tracers,
            compiled(each, runs=1 + len(counts) / _BLOCK),
        )
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        # It reads the value of an array that it computes from constants, which jit forbids.
        traced, run = is_traced(each(jnp.asarray(counts[:1], float))), each
    traced |= under_trace()
    # Blocks come in a few sizes, so that several sample sizes share what is compiled.
    size, blocks = min(_BLOCK, 4 ** -(-len(counts).bit_length() // 2)), []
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
    if is_traced(loss):
        return table_scales(without_exact_offsets(loss, p_z), jnp.asarray(p_z), half_range)
    if stays_on_host(loss, p_z):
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


def _own_metric(given: Values, least: Values) -> tuple[Any, Values]:
    """The user's metric, raised to the enclosed scales where it is under them within rounding."""
    xp = namespace(given, least)
    message = "" if xp is jnp else describe_shortfall(given, least)
    enough = given >= least * (1 - 1e-4) - 1e-6 * least.max()
    return require(enough, f"{message}: raise it, or omit it"), xp.maximum(given, least)
