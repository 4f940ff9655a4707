"""A learner run on every type of sample."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    Values,
    cast,
    check_distances,
    check_finite,
    check_law,
    check_shape,
    eps,
    float64,
    is_traced,
    matmul,
    namespace,
    read,
    read64,
    read_count,
    refuse_above,
    require,
    to_numpy,
)
from ..measures import normalize
from ._learners import RiskLearner
from ._scales import describe_shortfall, table_scales
from ._types import count_types, enumerate_types, stirling_terms, type_weights

MAX_TYPES = 5_000_000
MAX_ENTRIES = 100_000_000
MAX_HYPOTHESES = 10_000
_BLOCK = 8192

Learner = RiskLearner | Callable[[Array], Any]


def enumerate_learner(
    loss: Any, p_z: Any, n: Any, learner: Learner, metric: Any, half_range: bool
) -> dict[str, Any]:
    """The fields of a FiniteProblem: NumPy float64, unless something is traced."""
    loss, p_z, n = read(loss, "loss", 2), read64(p_z, "p_z", 1), read_count(n, "n")
    hypotheses, symbols = loss.shape
    check_shape(p_z, (symbols,), "p_z", "an entry for each column of loss")
    valid = check_finite(loss, "loss") & check_law(p_z, "p_z")
    if metric is not None:
        if half_range:
            raise ValueError("metric and half_range=True exclude each other: give one of them")
        metric = read64(metric, "metric", 2)
        check_shape(metric, (hypotheses, hypotheses), "metric", "hypotheses by hypotheses")
        valid &= check_distances(metric, "metric")
    if not (isinstance(learner, RiskLearner) or callable(learner)) or isinstance(learner, type):
        raise ValueError("learner must be Gibbs(beta), ERM(), or a function of the counts")
    _refuse_large(n, hypotheses, symbols)

    types = enumerate_types(n, symbols)
    # A learner's parameters may be traced inside a closure, which only calling it reveals.
    probe = learner if isinstance(learner, RiskLearner) else learner(jnp.asarray(types[0], float))
    if is_traced(loss, p_z, metric, probe, jnp.add(0, 0)):
        fields = _fields(loss, p_z, types, learner, half_range)
    else:
        with float64():
            fields = to_numpy(_fields(loss, p_z, types, learner, half_range))

    valid &= check_law(fields["posterior"], "the learner's output")
    if metric is not None:
        enough, fields["metric"] = _own_metric(metric, fields["metric"])
        valid &= enough
    if is_traced(valid):
        fields["weights"] = jnp.where(valid, fields["weights"], jnp.nan)
    return fields | {"posterior": normalize(fields["posterior"]), "sample_size": n}


def _refuse_large(n: int, hypotheses: int, symbols: int) -> None:
    mend = "use a smaller n or fewer symbols, or a SampledProblem"
    count, what = count_types(n, symbols), f"the types of {n} samples over {symbols} symbols"
    refuse_above(count, min(MAX_TYPES, MAX_ENTRIES // max(hypotheses, symbols)), what, mend)
    refuse_above(hypotheses, MAX_HYPOTHESES, "the hypotheses", "use fewer rows of loss")


def _fields(
    loss: Values, p_z: Values, types: np.ndarray, learner: Learner, half_range: bool
) -> dict[str, Any]:
    dtype = jnp.result_type(float)
    # Ties in a float32 table are still ties after it is widened.
    resolution = max(eps(loss), float(jnp.finfo(dtype).eps))
    loss, p_z, counts, stirling = (
        jnp.asarray(x, dtype) for x in (loss, normalize(p_z), types, stirling_terms(types))
    )
    weights, gaps = _weights_and_gaps(loss, p_z, counts, stirling)
    if isinstance(learner, RiskLearner):
        posterior = _run_built_in(cast(learner, dtype), loss, counts, resolution)
    else:
        run = jax.vmap(lambda row: jnp.asarray(learner(row), dtype))
        posterior = jnp.concatenate(
            [run(counts[i : i + _BLOCK]) for i in range(0, len(counts), _BLOCK)]
        )
        check_shape(posterior[0], loss.shape[:1], "the learner's output", "one for each loss row")
    scales, metric = table_scales(loss, p_z, half_range)
    return {
        "weights": weights,
        "posterior": posterior,
        "metric": metric,
        "n": counts[0].sum(),
        "scales": scales,
        "gaps": gaps,
        "loss": loss,
        "p_z": p_z,
        "counts": counts,
    }


@jax.jit
def _weights_and_gaps(loss: Array, p_z: Array, counts: Array, stirling: Array) -> tuple:
    centred = matmul(loss, p_z)[:, None] - loss
    return type_weights(counts, stirling, p_z), matmul(normalize(counts), centred.T)


@eqx.filter_jit
def _run_built_in(learner: RiskLearner, loss: Array, counts: Array, resolution: float) -> Array:
    frequencies = normalize(counts)
    errors = 4 * resolution * matmul(frequencies, jnp.abs(loss).T)
    return learner._posterior(matmul(frequencies, loss.T), errors)


def _own_metric(given: Values, least: Values) -> tuple[Any, Values]:
    """The user's metric, raised to the enclosed scales where it is under them within rounding."""
    xp = namespace(given, least)
    message = "" if xp is jnp else describe_shortfall(given, least)
    enough = given >= least * (1 - 1e-4) - 1e-6 * least.max()
    return require(enough, f"{message}: raise it, or omit it"), xp.maximum(given, least)
