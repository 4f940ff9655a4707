"""The checks of a learner before it runs, and of a run once it has ended."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    as_key,
    check_mode,
    current_device,
    is_traced,
    namespace,
    naming_the_mode,
    undrawn_array,
)
from .._core.tracing import trace
from ..montecarlo import (
    LOSS_SLACK,
    OUTPUT_FAULTS,
    Faults,
    Range,
    Words,
    entries,
    one_number,
    origin_of,
)
from ._batches import Batch
from ._run import Recipe, Run
from ._steps import Model, check_optimizer

_SEEDS: Any = np.zeros((3, 2), np.uint32)
_TAKE_A_KEY = "give it a last parameter, key, and pass that on to the model"


class Cost(NamedTuple):
    """The entries that one run holds, its weights' entries, and the multiplications in a step."""

    held: int
    weights: int
    work: int


def first_weights(init: Any) -> Any:
    """The shapes of the weights that are trained."""
    weights = trace(lambda seed: Model(init(as_key(seed))).weights, _SEEDS[0], name="init").output
    if not entries(weights) or any(np.dtype(x.dtype).kind == "c" for x in jax.tree.leaves(weights)):
        raise ValueError("init must return real floating-point weights, such as jnp.zeros(3)")
    return weights


def try_out(learner: Recipe, n: int, example: Any, loss: Any) -> Cost:
    """Raise unless the learner's functions fit together, and run as the user means them."""
    size, code = learner.batch_size or n, learner._code
    if size > n:
        raise ValueError(f"batch_size must be at most n = {n}, but is {size}")
    weights, own = first_weights(code.init), code.optimizer is None

    def on_shapes(function: Any, name: str, *shapes: Any) -> Any:
        def call(seeds: Words, *arguments: Any) -> Any:
            return function(Run(learner, n, seeds), *arguments)

        return trace(call, _SEEDS, *shapes, name=name)

    def total(run: Run, sample: Any) -> Any:
        return run.move.total(run.weights, _first_batch(run, sample))

    def step(run: Run, weights: Any, sample: Any) -> Any:
        batch = _first_batch(run, sample)
        gradients.append(0 if own else run.move.gradients_held(weights, batch))
        proposal = run.propose(run.start()._replace(weights=weights), batch)
        return run.unsteered(proposal, 0, weights).state

    def judged(run: Run, example: Any) -> Any:
        check_mode(loss, run.model.judged(run.weights), example, "loss")
        return one_number(loss(run.model.judged(run.weights), example), "loss")

    sample, gradients = _rows_like(example, size), []
    name = "step" if own else "objective"
    with naming_the_mode(name, _TAKE_A_KEY):
        if own:
            forward = on_shapes(_try_step, name, sample)
        else:
            on_shapes(_try_objective, name, example)
            on_shapes(lambda run: check_optimizer(code.optimizer, run.weights), "optimizer")
            forward = on_shapes(total, name, sample)
    whole = on_shapes(step, "step" if own else "optimizer", weights, sample)
    if loss is not None:
        on_shapes(judged, "loss", example)
    count = entries(weights)
    held = forward.entries + 2 * count + entries(whole.output)
    # An example's gradient by itself has no fast matrix product.
    apart = size * count if gradients[0] else 0
    return Cost(held + min(size, gradients[0]) * count, count, size * count + 8 * (held + apart))


def check_first_weights(learner: Recipe) -> None:
    """Raise if `init` holds weights of its own, which may have seen the rows."""

    def arrays(seed: Words) -> dict[str, Any]:
        model = Model(learner._code.init(as_key(seed)))
        pairs = jax.tree.leaves_with_path(eqx.combine(model.weights, model.rest))
        return {jax.tree_util.keystr(path): x for path, x in pairs if eqx.is_array(x)}

    if (name := undrawn_array(arrays)) is not None:
        raise ValueError(
            f"init holds weights that are not drawn from its key{name and f' ({name})'}, so they "
            "may have seen the rows, as those of an earlier run have. Draw them afresh, or pass "
            "pretrained=True if they were made without these rows"
        )


def is_stepwise(learner: Recipe, n: int, example: Any) -> bool:
    """Whether Python should call each step: on a CPU, XLA's convolution is slow inside a loop."""

    # Its numbers do not matter, and may be of a dtype that the present flags do not allow.
    learner = jax.tree.map(lambda x: np.ones(x.shape, np.float32), learner)

    def step(seeds: Words, sample: Any) -> Any:
        run = Run(learner, n, seeds)
        return run.propose(run.start(), _first_batch(run, sample)).health

    sample = _rows_like(example, learner.batch_size or n)
    return current_device().platform == "cpu" and trace(step, _SEEDS, sample).convolves


def _rows_like(example: Any, count: int) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), example)


def _first_batch(run: Run, sample: Any) -> Batch:
    step = jnp.int32(0)
    return run.batch(step, sample, run.next_places(step, run.batches.start())[1])


def _try_objective(run: Run, example: Any) -> None:
    def objective(model: Any, example: Any) -> Any:
        return run.move.function.on_model(model, example, key=as_key(_SEEDS[0]))

    model = run.model.training(run.weights, None)
    check_mode(objective, model, example, "objective", fresh_keys=run.keyed, hint=_TAKE_A_KEY)
    value = run.move.objective(run.weights, example, _SEEDS[0])
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise ValueError(f"objective must return a float to descend, but returns {value.dtype}")


def _try_step(run: Run, rows: Any) -> Any:
    if run.model.fixed_arrays:
        raise ValueError(
            "init returns integers or running statistics, which get no noise, so step cannot be "
            "let change them: keep a counter in state=, and close over what stays fixed"
        )
    state = run.move.start()

    def step(model: Any, rows: Any) -> Any:
        given = (state, rows) if run.move.has_state else (rows,)
        moved = run.move.function.on_model(model, *given, key=as_key(_SEEDS[0]))
        return eqx.filter(moved, eqx.is_inexact_array)

    model = run.model.training(run.weights, None)
    check_mode(step, model, rows, "step", fresh_keys=run.keyed, on_batches=True, hint=_TAKE_A_KEY)
    return run.move.on_rows(run.weights, state, rows, _SEEDS[0])


# The sentence for each check.
_FAULTS = {
    "diverged": (
        "diverged: its objective, gradient or weights hold NaN or inf; lower the step size, or "
        "look for a NaN in the objective, as from a label past the last class"
    ),
    "exploded": "diverged: its objective grew a millionfold; lower the step size",
    **{fault: f"has an output of the learner that {fault}" for fault in OUTPUT_FAULTS},
    "bad loss": "has a loss that is NaN or inf",
}
_DENSITY_FAULTS = {
    "singular": "has a Gaussian with a variance of 0, and so no density: use Coupling()",
    "noise lost": (
        "ends with noise that is lost in the rounding of its weights, so the twin cannot be "
        "steered: raise the last step's noise, take an offset out of the weights, or lower the "
        "step size if the run diverged. Only Coupling() steers no twin"
    ),
    "overflow": (
        "has a divergence that overflows: raise the noise, and let noise_scale be 0 only for "
        "weights that do not move. Only Coupling() steers no twin"
    ),
    "unmet": (
        "cannot be met by its twin, whose last push was lost in rounding: lower the step size, or "
        "use noise= in place of noise_multiplier"
    ),
}


def extremes(*losses: Array) -> dict[str, Array]:
    """The checks of losses that are measured from their range's origin."""
    flat = jax.lax.stop_gradient(jnp.concatenate([x.ravel() for x in losses]))
    finite = jnp.isfinite(flat)
    flat = jnp.where(finite, flat, flat[0])
    return {"bad loss": ~finite.all(), "below": -flat.min(), "above": flat.max()}


def find_faults(loss_range: Range | None, checks: dict[str, Any], needs: frozenset[str]) -> Faults:
    """For each way of being wrong, which runs are. `needs` may hold "density" and "floor"."""
    known = _FAULTS | (_DENSITY_FAULTS if "density" in needs else {})
    faults = {message: checks[name] > 0 for name, message in known.items() if name in checks}
    if "below" not in checks or (loss_range is None and "floor" not in needs):
        return faults
    (low, high), origin = loss_range or (0.0, math.inf), origin_of(loss_range)
    below, above, width = checks["below"], checks["above"], high - low
    slack = LOSS_SLACK * (width if math.isfinite(width) else namespace(above).abs(above))

    def fault(wrong: Any, losses: Any, rest: str) -> Faults:
        shown = losses.shape if is_traced(wrong) else f"{origin + losses[wrong.argmax()]:.8g}"
        return {f"has a loss of {shown}, {rest}": wrong}

    if loss_range is None:
        return faults | fault(below > slack, -below, "which is negative: pass loss_range=")
    hint = f"loss_range ({low:.10g}, {high:.10g}): widen the range, or clip the loss"
    faults |= fault(above > high - origin + slack, above, f"outside {hint}")
    if math.isfinite(low):
        faults |= fault(below > slack, -below, f"under {hint}")
    return faults
