"""The checks of a learner before any work is done. They trace it on shapes alone."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core import (
    as_key,
    check_mode,
    current_device,
    is_traced,
    naming_the_mode,
    one_trace,
    undrawn_array,
)
from .._core.tracing import trace
from ..montecarlo import Words, entries, one_number
from ._run import LearnerFields, Run
from ._steps import Model, check_optimizer

_SEEDS: Any = np.zeros((3, 2), np.uint32)
_TAKE_A_KEY = "give it a last parameter, key, and pass that on to the model"


class Cost(NamedTuple):
    """What one run costs."""

    # The entries of all the arrays that it holds in a step, and of its weights.
    held: int
    weights: int
    # About how many multiplications a step takes.
    work: int
    # Whether a step holds a convolution.
    convolves: bool


def is_stepwise(convolves: bool) -> bool:
    """Whether Python should call each step: on a CPU, XLA's convolution is slow inside a loop."""
    return convolves and current_device().platform == "cpu"


def first_weights(init: Any) -> Any:
    """The shapes of the weights that are trained."""
    weights = trace(lambda seed: Model(init(as_key(seed))).weights, _SEEDS[0], name="init").output
    if not entries(weights) or any(np.dtype(x.dtype).kind == "c" for x in jax.tree.leaves(weights)):
        raise ValueError("init must return real floating-point weights, such as jnp.zeros(3)")
    return weights


@one_trace()
def dry_run(learner: LearnerFields, n: int, example: Any, loss: Any = None) -> Cost:
    """The cost of a run on n rows like `example`.

    It raises ValueError unless the learner's functions and the loss fit together, and would run as
    the user means them.
    """
    size, code = learner.batch_size or n, learner._code
    if size > n:
        raise ValueError(f"batch_size must be at most n = {n}, but is {size}")
    weights, own = first_weights(code.init), code.optimizer is None
    rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), example)
    name, found = "step" if own else "objective", {}

    # The checks share this one run. They have traces of their own, so they add nothing to its cost.
    def forward_pass(seeds: Words, sample: Any) -> Any:
        run = Run(learner, n, seeds)
        with naming_the_mode(name, _TAKE_A_KEY):
            if own:
                output = _checked_own_step(learner, run, sample)
            else:
                _check_objective(learner, run, example)
                trace(lambda x: check_optimizer(code.optimizer, x), weights, name="optimizer")
                batch = run.next_batch(jnp.int32(0), sample, run.batches.start())[2]
                output = run.rule.total(run.weights, batch)
                found["gradients"] = run.rule.gradients_held(batch)

        def step(sample: Any) -> Any:
            return run.advance(jnp.int32(0), sample, run.start(), run.batches.start())[0]

        whole = trace(step, rows, name="step" if own else "optimizer")
        found.update(state=entries(whole.output.optimizer_state), convolves=whole.convolves)
        if loss is not None:
            trace(lambda x: _check_loss(loss, run, x), example, name="loss")
        return output

    forward, count = trace(forward_pass, _SEEDS, rows, name=name), entries(weights)
    held = forward.entries + 2 * count + found["state"]
    gradients = min(size, found.get("gradients", 0))
    # An example's gradient by itself has no fast matrix product.
    work = size * count + 8 * (held + size * count * (gradients > 0))
    return Cost(held + gradients * count, count, work, found["convolves"])


def check_first_weights(learner: LearnerFields) -> None:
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


def check_noisy(learner: Any, instead: str = "") -> None:
    """Raise unless it is a `GradientDescent` with noise. `instead` says what else to do."""
    if not isinstance(learner, LearnerFields):
        hint = instead and f". For any other, {instead}"
        raise ValueError(f"learner must be a GradientDescent, but is {learner!r:.60}{hint}")
    if not (is_traced(noise := learner._step_noise) or noise.any()):
        raise ValueError(
            "the learner has no noise, so no twin can be steered into its weights: give it noise= "
            f"or noise_multiplier={instead and f', or {instead}'}"
        )


def _check_objective(learner: LearnerFields, run: Run, example: Any) -> None:
    def objective(model: Any, example: Any) -> Any:
        return learner._code.function.on_model(model, example, key=as_key(_SEEDS[0]))

    model = run.model.training_mode(run.weights, None)
    check_mode(objective, model, example, "objective", fresh_keys=run.keyed, hint=_TAKE_A_KEY)


def _checked_own_step(learner: LearnerFields, run: Run, rows: Any) -> Any:
    if run.model.fixed_arrays:
        raise ValueError(
            "init returns integers or running statistics, which get no noise, so step cannot be "
            "let change them: keep a counter in state=, and close over what stays fixed"
        )
    state = run.rule.start()

    def step(model: Any, rows: Any) -> Any:
        given = (rows,) if learner._code.state is None else (state, rows)
        moved = learner._code.function.on_model(model, *given, key=as_key(_SEEDS[0]))
        return eqx.filter(moved, eqx.is_inexact_array)

    model = run.model.training_mode(run.weights, None)
    check_mode(step, model, rows, "step", fresh_keys=run.keyed, on_batches=True, hint=_TAKE_A_KEY)
    return run.rule.on_rows(run.weights, state, rows, _SEEDS[0])


def _check_loss(loss: Any, run: Run, example: Any) -> None:
    def number(model: Any, example: Any) -> Any:
        return one_number(loss(model, example), "loss")

    check_mode(number, run.model.inference_mode(run.weights), example, "loss")
