"""One step of the search for a posterior: optax on the certificate itself.

Making new normals for each step would take a fifth of its time.

The certificate p depends on the empirical risk q and the nats b for each example, and dp is a
positive multiple of dq + db / t, where the inequality gives t. So each step descends q + b / t,
with t taken from a running mean of the true loss. That is the gradient of the certificate without
the bias of a noisy q inside it, and it does not vanish where the certificate is still near 1.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._core import place
from .._core.tracing import trace
from ..measures import unchecked_kl_inverse
from ..optimize import scale_by_progress, transformation
from . import _losses
from ._coordinates import Coordinates
from ._examples import Batch, Examples
from ._priors import STEP, Family
from ._sampler import Sampler, TracedModel

DRAWS = 2
# Up to this many weights that must be drawn whole, the search too draws them for each example.
_FEW_WEIGHTS = 256
# How many places a step's normals may start at.
_STARTS = 2**16


class Noise(NamedTuple):
    """Standard normals, and where a step's begin."""

    stock: Any
    start: Any

    def moved(self, generator: np.random.Generator) -> "Noise":
        return Noise(self.stock, np.asarray(generator.integers(_STARTS), np.int32))


def _shared(model: TracedModel, sampler: Sampler) -> int:
    """How many of a draw's normals serve all the rows. A kernel for each row would be slow."""
    slow = sampler.whole > _FEW_WEIGHTS or model.trace.convolves
    return sampler.whole if slow else 0


def noise_for(
    law: Coordinates, examples: Examples, rows: int, generator: np.random.Generator
) -> Noise:
    """A stock for batches of so many rows. Its first part does not depend on the mesh."""
    sampler = Sampler(examples.model, law, careful=False)
    shared, rows = _shared(examples.model, sampler), rows + -rows % examples.devices
    count = _STARTS + DRAWS * (shared + rows * (sampler.normals - shared))
    stock = np.random.default_rng(generator.integers(2**63)).standard_normal(count, np.float32)
    return Noise(place(stock, examples.mesh), np.zeros((), np.int32))


def searching_outputs(
    model: TracedModel, law: Coordinates, batch: Batch, noise: Noise, probes: Any = None
) -> tuple[Any, dict[int, Any]]:
    """The outputs and the dense layers' inputs, each [rows, draws, ...]. See `Sampler`."""
    sampler = Sampler(model, law, careful=False)
    shared, rows = _shared(model, sampler), len(batch.x)
    count = DRAWS * (shared + rows * (sampler.normals - shared))
    normals = jax.lax.dynamic_slice_in_dim(noise.stock, noise.start, count)
    common = normals[: DRAWS * shared].reshape(DRAWS, shared)
    own = normals[DRAWS * shared :].reshape(rows, DRAWS, sampler.normals - shared)
    whole, units = (common, own) if shared else jnp.split(own, [sampler.whole], axis=-1)
    if shared and model.trace.convolves:
        # A convolution's gradient is three times as slow when it is mapped over its filters.
        def one(i: int) -> Any:
            probe = jax.tree.map(lambda x: x[:, i], probes)
            each_row = jax.vmap(sampler, (None, 0, None, 0, 0, 0))
            return each_row(law, batch.x, whole[i], units[:, i], batch.turned, probe)

        return jax.tree.map(lambda *x: jnp.stack(x, 1), *map(one, range(DRAWS)))
    each_draw = jax.vmap(sampler, (None, None, 0, 0, None, 0))
    each_row = jax.vmap(each_draw, (None, 0, None if shared else 0, 0, 0, 0))
    return each_row(law, batch.x, whole, units, batch.turned, probes)


# The rate rises over the first of so many parts of the search, and then falls along a cosine.
_PARTS = 50
_RATES = optax.warmup_cosine_decay_schedule(0.0, -1.0, warmup_steps=1, decay_steps=_PARTS)
_ADAM = optax.chain(
    optax.clip_by_global_norm(10.0),
    optax.scale_by_adam(b2=0.99),
    scale_by_progress(lambda progress: _RATES(_PARTS * progress)),
)
# Shares of the steps: the first, in which the KL counts for little so that the posterior leaves
# the prior, and those before the prior is moved onto its grid.
_WARM_UP, _FREE_PRIOR = 0.2, 0.6
# The stand-in is nearly the log loss at this power, which fits a prior and starts the warm-up.
_POWER = 0.05


class Point(NamedTuple):
    """A prior's position in its family, and the posterior's means and log deviations from it."""

    position: Any
    shifts: tuple[Any, ...]
    spreads: tuple[Any, ...]

    @property
    def kl(self) -> Any:
        terms = zip(self.shifts, self.spreads, strict=True)
        return sum(jnp.sum(u**2 + jnp.expm1(2 * v) - 2 * v) for u, v in terms) / 2


def point_of(posterior: Coordinates, family: Family, position: np.ndarray) -> Point:
    prior = family.at(position, np)
    means = zip(posterior.means, prior.means, prior.log_stds, strict=True)
    widths = zip(posterior.log_stds, prior.log_stds, strict=True)
    return Point(
        position,
        tuple(np.asarray((mean - centre) * np.exp(-log_std)) for mean, centre, log_std in means),
        tuple(np.asarray(ours - theirs) for ours, theirs in widths),
    )


def posterior_at(point: Point, family: Family, xp: Any) -> Coordinates:
    prior = family.at(point.position, xp)
    means = zip(prior.means, prior.log_stds, point.shifts, strict=True)
    return prior.replace(
        means=[xp.asarray(centre + xp.exp(log_std) * shift) for centre, log_std, shift in means],
        log_stds=[xp.asarray(a + b) for a, b in zip(prior.log_stds, point.spreads, strict=True)],
    )


class Task(NamedTuple):
    """What a compiled step depends on, besides shapes. A fit moves only the means."""

    model: TracedModel
    loss: _losses.BoundedLoss | None
    optimizer: Any
    fitting: bool

    def rule(self, point: Point) -> Any:
        return transformation(self.optimizer or _ADAM, point)

    def remembers(self, point: Point) -> bool:
        """Whether the optimizer keeps a copy of the point, which new axes would make wrong."""
        return bool(self.optimizer) and any(trace(self.rule(point).init, point).live().arguments)


class Settings(NamedTuple):
    """The numbers of one search. They are traced, so that searches share their compiled code.

    Attributes:
        rate: A factor on the optimizer's updates.
        warms_up: Whether the search starts with the log loss and with little weight on the KL.
        fixed_nats: What the certificate adds to the KL.
    """

    steps: Any
    rate: Any
    warms_up: Any
    n: Any
    fixed_nats: Any


class Tally(NamedTuple):
    """What the steps so far have met.

    Attributes:
        dropped: How many were not finite, and changed nothing.
        least: The least loss. `most` is the greatest.
        undefined: Whether the stand-in for the loss was NaN at finite outputs.
    """

    steps: Any = np.int32(0)
    dropped: Any = np.int32(0)
    least: Any = np.float32(np.inf)
    most: Any = np.float32(-np.inf)
    undefined: Any = np.False_


class State(NamedTuple):
    """`risk` is a running mean of the true loss, on a scale of 0 to 1."""

    point: Point
    optimizer_state: Any = None
    risk: Any = np.float32(0.5)
    tally: Tally = Tally()


def first_state(task: Task, point: Point) -> State:
    return State(point, task.rule(point).init(point))


def step(
    task: Task, settings: Settings, state: State, family: Family, batch: Batch, noise: Noise
) -> State:
    batch, point, done = batch.gathered(), state.point, state.tally.steps / settings.steps
    warmth = jnp.where(settings.warms_up, done / _WARM_UP, 1)
    power = _POWER if task.fitting else jnp.clip(warmth, _POWER, 1)
    weight = _kl_weight(settings, state, warmth < 1)

    def objective(point: Point) -> tuple[Any, Any]:
        if task.fitting:
            point = jax.lax.stop_gradient(point)._replace(shifts=point.shifts)
        drawn, _ = searching_outputs(task.model, posterior_at(point, family, jnp), batch, noise)
        smooth = _losses.stand_in(task.loss, drawn, batch.y, batch.shares, power)
        return smooth if task.fitting else smooth + weight * point.kl, (drawn, smooth)

    (value, (drawn, smooth)), gradient = jax.value_and_grad(objective, has_aux=True)(point)
    extras = {"value": value, "grad": gradient, "value_fn": lambda x: objective(x)[0]}
    if task.optimizer is None:
        extras["progress"] = (state.tally.steps + 1) / (settings.steps + 1)
    updates, moments = task.rule(point).update(gradient, state.optimizer_state, point, **extras)
    moved = optax.tree.add_scale(point, settings.rate, updates)
    # One bad batch must not poison the run.
    finite = jnp.isfinite(value + moved.kl) & ~jnp.isnan(moved.position).any()
    position = _next_position(point.position, moved.position, family, done)
    moved = moved._replace(position=point.position if task.fitting else position)
    point, moments = optax.tree.where(finite, (moved, moments), (point, state.optimizer_state))
    losses = _losses.values(task.loss, drawn, batch.y)
    risk = _running_risk(state, losses, batch.shares, _losses.range_of(task.loss))
    return State(point, moments, risk, _counted(state.tally, finite, losses, drawn, smooth))


def _kl_weight(settings: Settings, state: State, warming: Any) -> Any:
    risk = jnp.clip(state.risk, 1 / settings.n, 0.9)
    # Past 2 nats for each example the bound is nearly 1, and the KL would count for nothing.
    budget = jnp.minimum((state.point.kl + settings.fixed_nats) / settings.n, 2)
    bound = jnp.minimum(unchecked_kl_inverse(risk, budget), 0.999)
    t = jax.scipy.special.logit(bound) - jax.scipy.special.logit(risk)
    return 1 / (settings.n * jnp.maximum(t, jnp.where(warming, 1, 1e-3)))


def _next_position(old: Any, new: Any, family: Family, done: Any) -> Any:
    free = jnp.clip(new, STEP * family.low, STEP * family.high)
    return jnp.where(done >= _FREE_PRIOR, STEP * family.snap(old, jnp), free)


def _running_risk(state: State, losses: Any, shares: Any, loss_range: tuple[float, float]) -> Any:
    (low, high), steps = loss_range, state.tally.steps
    memory = jnp.minimum(steps / (steps + 1), 0.95)
    seen = jnp.sum(shares * (losses - low).mean(1)) / (high - low)
    return memory * state.risk + (1 - memory) * seen


def _counted(tally: Tally, finite: Any, losses: Any, outputs: Any, smooth: Any) -> Tally:
    ordinary = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(outputs)]).all()
    return Tally(
        steps=tally.steps + 1,
        dropped=tally.dropped + ~finite,
        least=jnp.minimum(tally.least, losses.min()),
        most=jnp.maximum(tally.most, losses.max()),
        undefined=tally.undefined | (ordinary & jnp.isnan(smooth)),
    )
