"""The search for a posterior: optax on the certificate itself.

The certificate is p = kl_inverse(q, b), and dp is a positive multiple of dq + db / t with
t = logit p - logit q. So each step descends q + b / t, with t taken from a running mean of the true
loss. That is the gradient of the certificate without the bias of a noisy q inside kl_inverse, and
it does not vanish where the certificate is still near 1.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._core import progress_bar, to_numpy
from ..measures import unchecked_kl_inverse
from . import _losses
from ._examples import Batch, Examples
from ._gaussian import Gaussian, rebuild
from ._keys import generator_for
from ._monte_carlo import outputs
from ._priors import HIGHEST, LOWEST, STEP, snap

# The coordinates are in units of the prior's deviation, so one rate serves every model.
_RATE = 0.1
_ADAM = optax.chain(optax.clip_by_global_norm(10.0), optax.adam(1.0, b2=0.99))
# Shares of the steps: the first, in which the KL is kept cheap so that the posterior leaves the
# prior, and those before the prior is moved onto its grid.
_WARM_UP, _FREE_PRIOR = 0.2, 0.6
_DRAWS = 2
# The stand-in is nearly the log loss at this power, which fits a prior and starts the warm-up.
_POWER = 0.05


class Point(NamedTuple):
    """A prior's log scales, and the posterior's means and log deviations relative to that prior."""

    log_scales: Any
    shifts: tuple[Any, ...]
    spreads: tuple[Any, ...]


class _Controls(NamedTuple):
    rate: Any
    memory: Any
    least_t: Any
    power: Any
    on_grid: Any
    n: Any
    fixed_nats: Any


def point_of(posterior: Gaussian, prior: Gaussian, indices: np.ndarray) -> Point:
    means = zip(posterior._means, prior._means, prior._log_stds, strict=True)
    widths = zip(posterior._log_stds, prior._log_stds, strict=True)
    return Point(
        (STEP * indices).astype(np.float32),
        tuple((mean - centre) * np.exp(-log_std) for mean, centre, log_std in means),
        tuple(ours - theirs for ours, theirs in widths),
    )


def posterior_at(point: Point, prior: Gaussian, xp: Any) -> Gaussian:
    means = zip(prior._means, prior._log_stds, point.shifts, strict=True)
    return rebuild(
        prior,
        means=[xp.asarray(centre + xp.exp(log_std) * shift) for centre, log_std, shift in means],
        log_stds=[xp.asarray(a + b) for a, b in zip(prior._log_stds, point.spreads, strict=True)],
    )


def default_steps(n: int) -> int:
    """With `default_batch_size`, 160 passes: the noise left in the KL is then a steady share."""
    return max(300, round(40 * math.sqrt(n)))


def default_batch_size(n: int) -> int:
    return min(n, max(64, 2 ** round(math.log2(4 * math.sqrt(n)))), 1024)


def _default_rate(batch_size: int, steps: int) -> float:
    """It follows the batch's noise, but a short run must still be able to move ten deviations."""
    return max(_RATE * math.sqrt(batch_size / 1024), 20 / max(steps, 100))


@dataclasses.dataclass(frozen=True)
class _Task:
    """What a compiled step depends on, besides shapes."""

    apply: Any
    loss: _losses.BoundedLoss | None
    optimizer: Any
    fitting: bool


@functools.partial(jax.jit, static_argnums=0)
def _step(
    task: _Task, state: Any, centre: Gaussian, batch: Batch, seed: Any, controls: _Controls
) -> tuple[Any, Any]:
    point, moments, risk = state
    low, high = _losses.range_of(task.loss)

    def nats(point: Point) -> Any:
        terms = zip(point.shifts, point.spreads, strict=True)
        return sum(jnp.sum(u**2 + jnp.expm1(2 * v) - 2 * v) for u, v in terms) / 2

    # Past 2 nats for each example the certificate is nearly 1, and t would swamp the KL's pull.
    q = jnp.clip(risk, 1 / controls.n, 0.9)
    p = unchecked_kl_inverse(q, jnp.minimum((nats(point) + controls.fixed_nats) / controls.n, 2))
    t = jax.scipy.special.logit(jnp.minimum(p, 0.999)) - jax.scipy.special.logit(q)
    t = jnp.maximum(t, controls.least_t)

    def objective(point: Point) -> tuple[Any, Any]:
        if task.fitting:
            point = jax.lax.stop_gradient(point)._replace(shifts=point.shifts)
        scales = jnp.broadcast_to(point.log_scales, len(point.shifts))
        prior = rebuild(centre, log_stds=[x + scales[i] for i, x in enumerate(centre._log_stds)])
        law, draws = posterior_at(point, prior, jnp), jnp.arange(_DRAWS, dtype=jnp.uint32)
        drawn = outputs(task.apply, law, batch, seed, draws, searching=True)
        power = _POWER if task.fitting else controls.power
        smooth = _losses.stand_in(task.loss, drawn, batch.y, batch.shares, power)
        values = _losses.over_draws(lambda *pair: _losses.value(task.loss, *pair))(drawn, batch.y)
        return smooth if task.fitting else smooth + nats(point) / (controls.n * t), values

    (value, values), gradient = jax.value_and_grad(objective, has_aux=True)(point)
    updates, new_moments = optax.with_extra_args_support(task.optimizer).update(
        gradient, moments, point, value=value, grad=gradient, value_fn=lambda x: objective(x)[0]
    )
    moved = jax.tree.map(lambda x, dx: x + controls.rate * dx, point, updates)
    free = jnp.clip(moved.log_scales, STEP * LOWEST, STEP * HIGHEST)
    moved = moved._replace(
        log_scales=jnp.where(controls.on_grid, STEP * snap(point.log_scales, jnp), free)
    )
    # One bad batch must not poison the run.
    finite = jnp.isfinite(nats(moved) + free.sum())
    point, moments = optax.tree.where(finite, (moved, new_moments), (point, moments))
    seen = (jnp.sum(batch.shares * values.mean(1)) - low) / (high - low)
    risk = controls.memory * risk + (1 - controls.memory) * seen
    return (point, moments, risk), jnp.stack([values.min(), values.max()])


def _shuffled(rows: np.ndarray, size: int, generator: np.random.Generator) -> Iterator[np.ndarray]:
    while True:
        order = generator.permutation(rows)
        for start in range(0, len(rows) - size + 1, size):
            yield order[start : start + size]


@dataclasses.dataclass(frozen=True)
class Search:
    """The user's choices for a search, with None where the default applies."""

    apply: Any
    loss: _losses.BoundedLoss | None
    examples: Examples
    key: Any
    optimizer: Any
    steps: int | None
    batch_size: int | None
    progress: bool | None

    def run(
        self,
        point: Point,
        centre: Gaussian,
        rows: np.ndarray,
        fixed_nats: float | None,
        warm_up: bool = False,
    ) -> tuple[Point, bool]:
        """The last point, and whether the user interrupted.

        With no `fixed_nats` it only fits the means to `rows`, which is how a prior is learnt.
        """
        name = "learning the prior" if fixed_nats is None else "training"
        n, devices = len(rows), self.examples.devices
        steps = default_steps(n) if self.steps is None else self.steps
        size = min(n, self.batch_size or default_batch_size(n))
        task = _Task(self.apply, self.loss, self.optimizer or _ADAM, fixed_nats is None)
        generator = generator_for(self.key, name)
        batches = _shuffled(rows, size, generator)
        state, extremes, interrupted = (point,), None, False
        with jax.enable_x64(False), progress_bar(steps, name, self.progress) as bar:
            try:
                state = devices.copy((point, _start(task.optimizer, point), np.float32(0.5)))
                centre = devices.copy(centre)
                for step in range(steps):
                    done = step / steps
                    decay = min(1, (step + 1) / 20) * (1 + math.cos(math.pi * done)) / 2
                    controls = _Controls(
                        rate=1.0 if self.optimizer else _default_rate(size, steps) * decay,
                        memory=min(step / (step + 1), 0.95),
                        least_t=1.0 if warm_up and done < _WARM_UP else 1e-3,
                        power=min(1.0, max(_POWER, done / _WARM_UP)) if warm_up else 1.0,
                        on_grid=done >= _FREE_PRIOR,
                        n=float(n),
                        fixed_nats=fixed_nats or 0.0,
                    )
                    batch = self.examples.batch(next(batches), size)
                    seed = generator.integers(2**32, size=2, dtype=np.uint32)
                    earlier = extremes
                    state, extremes = _step(task, state, centre, batch, seed, controls)
                    # Reading the step before lets the device work while the next batch is made.
                    self._check(earlier)
                    bar.update()
            except KeyboardInterrupt:
                interrupted = True
        self._check(extremes)
        return to_numpy(state[0]), interrupted

    def _check(self, extremes: Any) -> None:
        if extremes is not None:
            _losses.check_range(_losses.range_of(self.loss), *np.asarray(extremes).tolist())


@functools.partial(jax.jit, static_argnums=0)
def _start(optimizer: Any, point: Point) -> Any:
    return optimizer.init(point)
