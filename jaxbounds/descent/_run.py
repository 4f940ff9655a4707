"""One run of gradient descent: its own randomness, its batches and its steps."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import Foreign, Values, as_key
from ..montecarlo import Opaque, Words, entries, take, with_example, words
from ._batches import Batch, Poisson, Shuffled
from ._steering import (
    Goal,
    Lane,
    OnGradient,
    OnGradientAffine,
    OnWeights,
    Proposal,
    Response,
    Settled,
    largest,
)
from ._steps import GradientStep, Keyed, Model, OwnStep


class Code(NamedTuple):
    """What a file cannot hold of a learner."""

    init: Callable
    # The objective, or with no optimizer the user's step.
    function: Keyed
    optimizer: Any = None
    # What gives the first state of the user's step.
    state: Callable | None = None
    noise_scale: Any = None
    # With noise on the gradient, what it does to the weights, if they can be steered.
    response: Response | None = None


class Recipe(eqx.Module):
    """The fields of `GradientDescent`, which documents them and checks them."""

    noise: Values
    steps: int = eqx.field(static=True)
    batch_size: int | None = eqx.field(static=True)
    _functions: Opaque = eqx.field(static=True, repr=False)
    clip: Values | None = None
    noise_multiplier: Values | None = None
    sampling: str = eqx.field(static=True, default="shuffle")
    # Whether an epoch's short last batch is divided by its own size. In DP-SGD it is not, since the
    # noise would then give the number of rows away.
    _own_sizes: bool = eqx.field(static=True, default=True, repr=False)

    @property
    def whole_path(self) -> bool:
        """Whether only the whole path of weights can be bounded, as with noise before Adam."""
        return self.noise_multiplier is not None and self._code.response is None

    @property
    def _code(self) -> Code:
        if isinstance(self._functions, Foreign):
            raise ValueError("a file cannot hold your data and learner: load it with like=problem")
        return self._functions.value

    @property
    def _schedule(self) -> Values:
        """The noise that a twin is steered within at each step, up to a constant factor."""
        if self.noise_multiplier is None:
            return self.noise
        slopes = 1 if self._code.response is None else self._code.response.slopes
        return self._deviations * slopes

    @property
    def _deviations(self) -> Values:
        """The deviation of DP-SGD's noise on the sum of each step's gradients."""
        return self.noise + self.noise_multiplier * self.clip  # pyright: ignore[reportOptionalOperand]


# Up to this product of batch size and weights, each twin gets its own copy of the batch.
_COPIED = 2**12
# A run has diverged once its objective on so many examples is this many times what the start and
# the noise explain, and its weights the root of that.
_WATCHED, _GROWTH = 64, 1e6
# The batch order reads its seed's columns below this, and the examples' keys those from it on.
_KEY_COLUMNS = np.uint32(2**31)


def _repeated(array: Array, lead: tuple) -> Array:
    strong = jax.lax.convert_element_type(array, array.dtype) if array.weak_type else array
    return jnp.broadcast_to(strong, (*lead, *array.shape))


def _irregular_signs(shape: tuple[int, ...]) -> jax.Array:
    """A fixed pattern of signs that looks random."""
    return jnp.sign(jnp.cos(jnp.arange(np.prod(shape), dtype=float) ** 2)).reshape(shape)


class Run:
    """It is built under a trace, from three seeds: of the first weights, the batches, the noise.

    `branching` says that a branch is worth its while: nothing maps over runs, which would take
    both sides, and the step holds no convolution, which a CPU runs slowly inside one.
    """

    def __init__(self, learner: Recipe, n: int, seeds: Words, branching: bool = False) -> None:
        code = learner._code
        self.n, self._order_seed, self._noise_seed = n, seeds[1], seeds[2]
        self.model = model = Model(code.init(as_key(seeds[0])))
        self.weights, self.keyed = model.weights, code.function.takes_key or model.has_streams
        size = learner.batch_size or n
        self.batches: Any = (
            Poisson(n, size, learner.steps)
            if learner.sampling == "poisson"
            else Shuffled(n, size, learner._own_sizes)
        )
        self._scale = None if code.noise_scale is None else model.spread(code.noise_scale)
        if code.optimizer is None:
            self.move: Any = OwnStep(model, code.function, code.state)
        else:
            usual = self.batches.usual if branching else None
            self.move = GradientStep(model, code.function, code.optimizer, learner.clip, usual)
        if learner.noise_multiplier is None:
            self.steering: Any = OnWeights(self.move, learner.noise, self._scale)
        elif code.response is None:
            self.steering = OnGradient(self.move, learner._deviations, size)
        else:
            self.steering = OnGradientAffine(self.move, learner._deviations, size, code.response)

    def start(self, lanes: int | None = None) -> Lane:
        """The lane before the first step, or so many copies of it along a leading axis."""
        lane = Lane(self.weights, self.move.start(), jnp.zeros(()), self.steering.meeting)
        lead = (lanes,) * (lanes is not None)
        # A weak type would change in the first step, and a program would be compiled twice.
        return jax.tree.map(lambda x: _repeated(jnp.asarray(x), lead), lane)

    def propose(self, lane: Lane, batch: Batch) -> Proposal:
        return self.steering.propose(lane, batch)

    def unsteered(self, own: Proposal, step: Any, normal: Any) -> Lane:
        return self.steering.settle(own, own.point, jnp.zeros(()), step, normal)[0]

    def steered(
        self, own: Proposal, goal: Any, gain: Array, meets: Array, step: Array, normal: Any
    ) -> Settled:
        """A twin after a step. One that `meets` the run keeps to it from the meeting on."""
        if isinstance(goal, Goal):
            gain = jnp.where(meets & (step >= goal.meeting), 1, gain)
        return self.steering.settle(own, goal, gain, step, normal)

    def next_places(self, step: Array, order: Array) -> tuple[Array, Array]:
        """What the next step needs, and the places in the sample of this step's batch."""
        return self.batches.next(self._order_seed, step, order)

    def batch(self, step: Array, sample: Any, places: Array) -> Batch:
        size, filled = self.batches.sizes(step, places)
        rows, keys = take(sample, places), self._keys(step, len(places))
        return Batch(rows, places < self.n, size, size, filled, keys, step, self.batches.short)

    def on_all(self, step: Array, batch: Batch, rows: Any) -> Batch:
        """A batch of all these rows, with the noise of `batch`."""
        count = len(jax.tree.leaves(rows)[0])
        shuffled = isinstance(self.batches, Shuffled)
        divisor = self.batches.divisor(batch, count, None) if shuffled else count
        keys = self._keys(step, count)
        return Batch(rows, jnp.ones(count, bool), divisor, batch.size, count, keys, step)

    def _keys(self, step: Any, count: int) -> Words | None:
        if not self.keyed:
            return None
        return words(self._order_seed, step, _KEY_COLUMNS + jnp.arange(count, dtype=jnp.uint32))

    def without(self, batch: Batch, omitted: Array, share: Any) -> Batch:
        """The batch less some slots. A Poisson batch's divisor is multiplied by `share`."""
        counted = batch.counted & ~omitted
        divisor = self.batches.divisor(batch, counted.sum(), share)
        return batch._replace(counted=counted, divisor=divisor)

    def less_one(self, step: Array, sample: Any, order: Array) -> tuple[Array, Callable]:
        """What the next step needs, and for any row the batch of shuffled training without it.

        The last row of an epoch's order takes that row's place, which leaves the others in a
        uniform order. So they have the batches, and the epochs, of a data set that never held it.
        """
        other = copy.copy(self)
        other.batches = self.batches.less_one()
        if other.batches.per_epoch > 1:
            order, places = other.next_places(step, order)
            batch, last = other.batch(step, sample, places), take(sample, order[self.n - 1])
            return order, lambda row: self.swapped(batch, places == row, last)
        # Rows that fill only one batch are not shuffled.
        places = jnp.arange(self.n, dtype=jnp.int32)
        if not self.move.takes_masks:
            return order, lambda row: other.batch(step, sample, places[:-1] + (places[:-1] >= row))
        batch = other.batch(step, sample, places)._replace(filled=self.n)
        return order, lambda row: batch._replace(counted=places != row)

    def swapped(self, batch: Batch, chosen: Array, example: Any) -> Batch:
        """The batch with `example` in the chosen slot, if there is one."""
        if len(chosen) * entries(self.weights) <= _COPIED or not self.move.takes_masks:
            return batch._replace(rows=with_example(batch.rows, chosen, example))
        # One batch for all twins makes their products one large one.
        keys = None if batch.keys is None else batch.keys[chosen.argmax()][None]
        rows = jax.tree.map(lambda x: x[None], example)
        extra = batch._replace(rows=rows, counted=chosen.any()[None], keys=keys)
        return batch._replace(counted=batch.counted & ~chosen, extra=extra)

    def noise(self, step: Any) -> Any:
        """Standard normal entries in the shape of the weights."""
        leaves, structure = jax.tree.flatten(self.weights)
        key, size = jax.random.fold_in(as_key(self._noise_seed), step), entries(leaves)
        # One flat draw compiles several times faster than one for each leaf. The branch is always
        # taken: it stops XLA from computing the draw again for each twin.
        flat = jax.lax.cond(
            step >= 0, lambda: jax.random.normal(key, (size,)), lambda: jnp.zeros(size)
        )
        parts = jax.lax.split(flat, [x.size for x in leaves])
        return structure.unflatten(p.reshape(x.shape) for p, x in zip(parts, leaves, strict=True))

    def faults(self, lane: Lane, sample: Any, steps: Any) -> dict[str, Array]:
        """What is wrong with a run that ended, after so many steps, in this lane."""
        last = jax.lax.stop_gradient(lane.weights)
        meeting = steps - 1 if lane.meeting is None else jnp.minimum(lane.meeting, steps - 1)
        found = {"noise lost": self._noise_lost(last, meeting)}
        return found | ({"exploded": self._exploded(last, sample)} if self.move.takes_masks else {})

    def unmet(self, last: Any, twins: Any) -> Array:
        """Whether any of the twins, which have a leading axis, ended away from the first run."""
        apart = jax.tree.map(lambda w, v: jnp.abs(v - w) / jnp.finfo(w.dtype).eps, last, twins)
        # The last step's sums are rounded at the size of the weights, or of its noise.
        return largest(apart) > 64 * (largest(last) + self.steering.reach())

    def _noise_lost(self, last: Any, step: Any) -> Array:
        deviations = self.steering.deviations(step, last)
        if deviations is None:
            return jnp.bool_(False)
        scale = jax.tree.map(lambda _: 1, last) if self._scale is None else self._scale
        lost = jax.tree.map(
            lambda w, deviation, x: (x > 0) & (deviation < 4 * jnp.finfo(w.dtype).eps * jnp.abs(w)),
            *(last, deviations, scale),
        )
        return largest(lost)

    def _exploded(self, last: Any, sample: Any) -> Array:
        reach = jax.lax.stop_gradient(self.steering.reach())
        wandered = jax.tree.map(
            lambda w: w + (reach * _irregular_signs(w.shape)).astype(w.dtype), self.weights
        )
        points = jax.tree.map(lambda *x: jnp.stack(x), last, self.weights, wandered)
        rows, count = jax.tree.map(lambda x: x[:_WATCHED], sample), min(self.n, _WATCHED)
        batch = Batch(rows, jnp.ones(count, bool), count, count, count, self._keys(0, count))
        values = jax.vmap(self.move.values, (0, None))(jax.lax.stop_gradient(points), batch)
        usual = jnp.abs(values[1:]).mean()
        far = largest(last) > _GROWTH**0.5 * largest(wandered)
        return far & (usual > 0) & (values[0].mean() > _GROWTH * usual)
