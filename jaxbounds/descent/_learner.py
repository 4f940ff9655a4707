"""Gradient descent with noise, as a learner."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array

from .._core import (
    Values,
    check_nonnegative,
    check_positive,
    is_traced,
    namespace,
    read64,
    read_count,
    read_rows,
    refuse_above,
    refuse_memory,
    replace,
    storable,
    under_trace,
)
from ..montecarlo import Opaque, check_function, entries
from ..optimize import read_optimizer
from ._checks import first_weights
from ._driver import run_with_twins
from ._run import LearnerFields, UserCode
from ._steering import response_of
from ._steps import Keyed, check_optimizer

# What the pass that reads an optimizer's response to noise holds at once.
_BYTES_FOR_A_WEIGHT = 32


@storable("GradientDescent")
class GradientDescent(LearnerFields):
    """Minibatch training with an optax optimizer and Gaussian noise. It outputs its last weights.

    `noise` is added after each step. With ``optax.sgd(h)`` and a noise of ``sqrt(2 h / beta)`` this
    is Langevin dynamics at inverse temperature beta::

        w_t = w_(t-1) + update_t + noise_t * noise_scale * xi_t,      xi_t standard normal

    `noise_multiplier` adds it before the optimizer instead. With Poisson batches this is DP-SGD::

        gradient_t = (sum of the clipped gradients + noise_multiplier * clip * xi_t) / batch_size

    It is the learner of a :class:`~jaxbounds.TrainingProblem`, of :func:`~jaxbounds.leakage` and of
    :func:`~jaxbounds.pacbayes.certify_run`. :meth:`from_step` takes a step of your own.
    `whole_path` is true if only the whole path can be bounded, as with noise before Adam.

    Args:
        init: a function from a key to the first weights: any pytree, such as a dict of arrays or
            an Equinox or Flax model. Its floating arrays are trained and get the noise, except for
            running statistics. Batch normalization in training mode is refused.
        objective: ``objective(weights, example)``, a number. A step descends its mean over a
            batch. Regularization is part of it, or of the optimizer. With a third parameter, `key`,
            it gets a fresh key for each example at each step, and so do NNX's own random streams.
            A loss is given the model in evaluation mode.
        optimizer: an optax optimizer that takes the mean gradient and whose output is its last
            weights. Lookahead, schedule-free optimizers, ``sam`` and ``dpsgd`` are refused.
        steps: the number of steps.
        batch_size: the examples in a batch, or their expected number. By default all.
        noise: the standard deviation that is added to each weight: a number, an optax schedule
            (read at 0, ..., steps - 1) or an array [steps]. With 0 it is plain SGD.
        noise_scale: a fixed factor of `noise` for each weight: a pytree like the weights, in which
            one number may stand for a whole array or subtree.
        clip: the largest Euclidean norm of one example's gradient: a number, a schedule or an
            array [steps]. Clipped gradients are summed in at least float32.
        noise_multiplier: the deviation of the noise on the sum of a batch's gradients, over `clip`.
            It may be a schedule or an array too.
        sampling: ``"shuffle"`` shuffles the rows for each epoch, whose last batch may be shorter.
            That is divided by its own size, but with `noise_multiplier` by `batch_size`, so that
            the noise does not depend on n. With ``"poisson"`` each row joins each batch with
            probability batch_size / n, so a batch may be empty. It is cut at a size that any batch
            of the run passes with a probability under 1e-9.

    >>> import optax
    >>> learner = jb.learners.GradientDescent(
    ...     lambda key: jnp.zeros(()),
    ...     lambda weights, example: (weights - example) ** 2 / 2,
    ...     optimizer=optax.sgd(0.5), steps=20, noise=0.001,
    ... )
    >>> print(f"{learner.train([1.0, 2.0, 6.0], key=0):.2f}")
    3.00
    """

    def __init__(
        self,
        init: Callable[[Array], Any],
        objective: Callable[..., Any],
        *,
        optimizer: optax.GradientTransformation,
        steps: int,
        batch_size: int | None = None,
        noise: ArrayLike | Callable[[Any], Any] = 0.0,
        noise_scale: Any = None,
        clip: ArrayLike | None = None,
        noise_multiplier: ArrayLike | None = None,
        sampling: str = "shuffle",
    ) -> None:
        if not isinstance(init, type):
            check_function(init, "init", "init(key)")
        check_function(objective, "objective", "objective(weights, example)")
        self.steps = _read_steps(steps)
        self.batch_size = None if batch_size is None else read_count(batch_size, "batch_size")
        given = _read_schedule(noise, "noise", self.steps)
        self.noise = given + namespace(given).zeros(self.steps, given.dtype)
        self.clip, self.noise_multiplier = _read_clip(clip, noise_multiplier, self.steps)
        self._own_sizes = self.noise_multiplier is None
        if not (isinstance(sampling, str) and sampling in ("shuffle", "poisson")):
            raise ValueError(f'sampling must be "shuffle" or "poisson", but is {sampling!r:.60}')
        self.sampling = sampling
        if (rule := read_optimizer(optimizer)) is None:
            raise ValueError("optimizer must be like optax.sgd(0.1), but is None")
        rule = optax.with_extra_args_support(rule)
        code = UserCode(init, Keyed(objective, 2), rule, None, _read_scale(noise_scale))
        if self.noise_multiplier is not None:
            if noise_scale is not None or is_traced(self.noise) or self.noise.any():
                raise ValueError(
                    "noise_multiplier adds noise to the gradient: leave out noise and noise_scale, "
                    "which add it to the weights"
                )
            count = entries(shapes := first_weights(init))
            what = f"DP-SGD on {count:,} weights"
            refuse_memory(_BYTES_FOR_A_WEIGHT * count, what, "shrink the model")
            jax.eval_shape(lambda weights: check_optimizer(code.optimizer, weights), shapes)
            code = code._replace(response=response_of(code.optimizer, shapes, self.steps))
        self._functions = Opaque(code)

    @classmethod
    def from_step(
        cls,
        init: Callable[[Array], Any],
        step: Callable[..., Any],
        *,
        steps: int,
        batch_size: int | None = None,
        noise: ArrayLike | Callable[[Any], Any] = 0.0,
        noise_scale: Any = None,
        state: Callable[[Any], Any] | None = None,
    ) -> Self:
        """A learner that takes a step of your own on shuffled epochs, and then adds the noise.

        Args:
            step: ``step(weights, batch)`` returns the new weights. The batch is the data's pytree,
                with a leading axis. With one more parameter, `key`, it gets a fresh key each time.
            state: a function from the first weights to a first state, such as an optimizer's
                ``init``. Then ``step(weights, state, batch)`` returns both. No loss sees the state.
            init, steps, batch_size, noise, noise_scale: as for the class.

        >>> learner = jb.learners.GradientDescent.from_step(
        ...     lambda key: 0.0, lambda w, batch: (w + jnp.median(batch)) / 2, steps=20, noise=0.001
        ... )
        >>> print(f"{learner.train([1.0, 2.0, 6.0], key=0):.2f}")
        2.00
        """
        check_function(step, "step", "step(weights, batch)")
        if state is not None:
            check_function(state, "state", "state(weights)")
        options = {"batch_size": batch_size, "noise": noise, "noise_scale": noise_scale}
        learner = cls(init, step, optimizer=optax.identity(), steps=steps, **options)
        function = Keyed(step, 2 if state is None else 3)
        code = learner._code._replace(function=function, optimizer=None, state=state)
        return replace(learner, _functions=Opaque(code))

    def train(
        self, data: Any, *, key: Array | int | None = None, progress: bool | None = None
    ) -> Any:
        """The weights after one run on all the rows of `data`, with a model in evaluation mode.

        Args:
            data: an array, or a tuple or dict of arrays, with a row for each example.
            key: it fixes the first weights, the batches and the noise. The noise hides the rows
                only if the key is random and secret. By default it is 0, but with
                `noise_multiplier` each call takes a fresh one from the operating system.
            progress: whether to show a progress bar. By default one appears after five seconds.
        """
        if under_trace(self):
            raise ValueError("train cannot run under jit, vmap or grad")
        return run_with_twins(self, read_rows(data=data).data, key=key, progress=progress).model


def _read_steps(steps: Any) -> int:
    count, hint = read_count(steps, "steps"), "lower steps"
    # The noise and the gains have an entry for each step, in a few copies.
    refuse_memory(48 * count, f"a schedule of {count:,} steps", hint, on_host=True)
    refuse_above(count, 2**31 - 1, "the steps", hint)
    return count


def _read_schedule(given: Any, name: str, steps: int) -> Values:
    """One number, or one for each step."""
    if callable(schedule := given):
        try:
            given = jax.vmap(schedule)(jnp.arange(steps))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            given = [schedule(step) for step in range(steps)]
    values = read64(given, name)
    if values.shape not in ((), (steps,)):
        raise ValueError(
            f"{name} must be one number or one for each of the {steps} steps, but its shape is "
            f"{values.shape}"
        )
    check_nonnegative(values, name)
    return values


def _read_scale(scale: Any) -> Any:
    for leaf in jax.tree.leaves(scale):
        if isinstance(leaf, float | int) or eqx.is_inexact_array(leaf):
            check_nonnegative(read64(leaf, "noise_scale"), "noise_scale")
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, scale)


def _read_clip(clip: Any, multiplier: Any, steps: int) -> tuple[Values | None, Values | None]:
    if clip is not None:
        check_positive(clip := _read_schedule(clip, "clip", steps), "clip")
    if multiplier is None:
        return clip, None
    multiplier = _read_schedule(multiplier, "noise_multiplier", steps)
    if clip is None:
        raise ValueError("noise_multiplier is in units of clip: pass clip= too")
    if not (is_traced(multiplier) or multiplier.any()):
        return clip, None
    check_positive(multiplier, "at every step, noise_multiplier")
    return clip, multiplier
