"""Evaluating a random predictor, with one fresh draw of the weights for each example.

The kl tail bound needs independent terms only, not identical ones. So n examples with k draws each
are worth n k draws, as long as every example gets the same number. Where a draw costs more than
the model's pass, b examples share it, and their losses are worth n k / b draws.

Where the units are groups of rows, a group's rows must share each draw, of every weight. The
betting bound is convex in the group's loss, and a draw for each row would average its spread away.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core import (
    block_size,
    compiled,
    materialized,
    one_trace,
    outside_mesh,
    place,
    progress_bar,
    to_numpy,
)
from ..certificates import Histogram, Losses, Units, check_range, pooled
from ..montecarlo import even_part
from . import _losses
from ._coordinates import Coordinates
from ._examples import Batch, Examples
from ._formulas import split_delta
from ._losses import Loss
from ._sampler import Sampler, TracedModel
from ._unbounded import Limited, LogLoss

# Bytes that a block of rows and draws holds on a CPU.
_BLOCK = 2**26
# Draws of one example in one block. They share the first layer's mean and variance.
_DRAWS_AT_ONCE = 32
# Blocks that the device goes through in one call. Ctrl-C is seen between calls.
_BLOCKS_AT_ONCE = 128
# The normals that an evaluation may draw by default. That takes a CPU core a few seconds.
_AFFORDABLE = 1e9
# The default count of draws follows the KL. So that calls share their code, it is filled up to a
# power of two with draws that are dropped, if those hold at most so many numbers.
_SPARE = 5e7
# The losses that are held at one time, where each draw's is needed.
_HELD = 2**23


@contextlib.contextmanager
def predictor_arithmetic() -> Iterator[None]:
    """The span of one public call: float32 whatever the flags, never TF32, and no outer mesh."""
    with (
        one_trace(),
        outside_mesh(),
        jax.enable_x64(False),
        jax.default_matmul_precision("highest"),
    ):
        yield


def rows_at_once(numbers_each: int) -> int:
    """How many items of so many float32 numbers make a block on one device."""
    # On a CPU more than 1024 rows gain nothing.
    return block_size(max(4 * numbers_each, _BLOCK / 1024), on_cpu=_BLOCK)


class Draws(NamedTuple):
    """How many draws each unit gets, how many units in a row share each, and the first's number."""

    each: int = 1
    group_size: int = 1
    first: int = 0

    def independent(self, n: int) -> int:
        """A short last group counts in proportion to its rows, as docs/proofs.md shows."""
        return n * self.each // min(self.group_size, n)


_ONE = Draws()


def plan_draws(
    model: TracedModel, law: Coordinates, units: Units, nats: float, delta: float, each: int | None
) -> Draws:
    """By default, as many as make their own slack about 1% of the rest, if that is cheap.

    Sharing a draw loses independent terms, so a group is only as large as it must be for the
    draws of one pass over the rows to be cheap, or to cost no more than the model.
    """
    sampler, n = _sampler(model, law, units.groups is not None), len(units)
    cost = model.footprint * units.rows / n
    group = min(n, max(1, math.ceil(sampler.whole / max(cost, _AFFORDABLE / 4 / n))))
    wanted = min(4e6, 1e4 * -math.log(split_delta(delta)["Monte Carlo"]) / (nats / n)) * group
    # Eight passes are little beside a search, whatever they cost.
    affordable = max(8 * n, _AFFORDABLE / (sampler.normals / group + cost / 8 + 1))
    return Draws(each or min(1000, math.ceil(min(wanted, affordable) / n)), group)


def _sampler(model: TracedModel, law: Coordinates, whole: bool) -> Sampler:
    """With `whole` no layer's activations are drawn, so that rows can share one network."""
    return Sampler(model, law, tuple(range(len(law.means))) if whole else ())


def normals(seed: Any, rows: Any, draws: Any, count: int) -> Float[Array, "rows draws count"]:
    """Standard normals that depend on the seed, the row and the draw, but not on the batching.

    Threefry takes the row and the draw into its key, and gives two numbers for each value of its
    counter. Each stage is materialized, and the costly ones take flat arrays: XLA vectorizes those.
    """
    pairs = jnp.arange((count + 1) // 2, dtype=jnp.uint32)
    words = jnp.broadcast_arrays(seed[0] + rows[:, None, None], seed[1] + draws[:, None], pairs)

    def normal(bits: Array) -> Array:
        # The 2^24 odd multiples of 2^-24 in (-1, 1), all of which float32 holds exactly.
        uniform = ((bits.astype(jnp.int32) >> 7) | 1).astype(jnp.float32) * 2.0**-24
        return math.sqrt(2) * jax.lax.erf_inv(uniform)

    def joined() -> Array:
        return jnp.concatenate([x.reshape(words[0].shape) for x in halves], -1)[..., :count]

    flat = [word.ravel() for word in words]
    hashed = materialized(lambda: _threefry(*flat), seed[0])
    halves = materialized(lambda: [*map(normal, hashed)], seed[0])
    return materialized(joined, seed[0])


def _threefry(first: Array, second: Array, counter: Array) -> tuple[Array, Array]:
    """The words of `jax.random.fold_in` for a key of two words, which on a CPU is a slow loop."""
    keys = first, second, first ^ second ^ np.uint32(0x1BD11BDA)
    left, right = first, counter + second
    for block in range(1, 6):
        for turn in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            left += right
            right = (right << turn | right >> (32 - turn)) ^ left
        left, right = left + keys[block % 3], right + keys[(block + 1) % 3] + block
    return left, right


class _Query(NamedTuple):
    """What is computed of each draw: "losses", "labels" or "outputs". `Sampler` has `uneven`."""

    result: str
    model: TracedModel
    loss: Loss
    uneven: tuple[int, ...]


def _block(query: _Query, law: Coordinates, batch: Batch, seed: Any, draws: Any) -> Any:
    """Results [rows, draws, ...] for a batch [groups, rows]. No seed is one draw, at the means."""
    if seed is None:
        x = jax.lax.collapse(batch.x, 0, 2)
        outputs = query.model.on_rows(law.weights(law.means, jnp), law.fixed, x)
        outputs = jax.tree.map(lambda leaf: leaf[:, None], outputs)
    else:
        sampler = Sampler(query.model, law, query.uneven)

        def draw(x: Any, noise: Any) -> Any:
            return sampler(law, x, noise[: sampler.whole], noise[sampler.whole :])[0]

        noise = normals(seed, batch.tags[:, 0], draws, sampler.normals)
        outputs = jax.vmap(jax.vmap(jax.vmap(draw, (None, 0)), (0, None)))(batch.x, noise)
        outputs = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), outputs)
    if query.result == "labels":
        return jnp.argmax(jax.vmap(jax.vmap(_losses.as_logits))(outputs), axis=-1)
    if query.result == "losses":
        targets = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), batch.y)
        return _losses.values(query.loss, outputs, targets)
    return outputs


def _blocks(query: _Query, law: Coordinates, batch: Batch, seed: Any, draws: Any) -> Any:
    """`_block` for each block of a batch [groups, blocks, rows] and each row of `draws`."""
    batch, (groups, blocks, _), rounds = batch.gathered(), batch.rows.shape, len(draws)

    def one(index: Any) -> Any:
        parts = batch.x, batch.y, batch.tags
        x, y, tags = jax.tree.map(lambda leaf: leaf[:, index // rounds], parts)
        return _block(query, law, batch._replace(x=x, y=y, tags=tags), seed, draws[index % rounds])

    def by_row(leaf: Any) -> Any:
        rest = leaf.shape[3:]
        leaf = leaf.reshape(blocks, rounds, groups, -1, draws.shape[1], *rest)
        return jnp.moveaxis(leaf, (0, 1), (1, 3)).reshape(batch.rows.size, draws.size, *rest)

    return jax.tree.map(by_row, jax.lax.map(one, jnp.arange(blocks * rounds)))


def _cut_up(
    result: str, sampler: Sampler, examples: Examples, n: int, draws: Draws, limit: int | None
) -> tuple[tuple[int, int, int], np.ndarray]:
    """How n rows and their draws are divided among the calls to the device.

    The first result is the shape of one call's rows, [groups in a block, blocks, rows in a group].
    The second holds the draws' numbers, [calls for the same rows, rounds in a call, draws in one].
    """
    model, group, inputs = examples.model, draws.group_size, examples.x[0].size
    held = sampler.footprint + (group - 1) * model.footprint
    rounded = 1 << (draws.each - 1).bit_length()
    each = rounded if n * (rounded - draws.each) * held / group <= _SPARE else draws.each
    at_once = even_part(each, min(_DRAWS_AT_ONCE, rows_at_once(held)))
    numbers = np.arange(each + -each % at_once, dtype=np.uint32).reshape(1, -1, at_once)
    numbers += draws.first
    groups, most = math.ceil(n / group), rows_at_once(at_once * held + group * inputs)
    size = (
        min(groups, max(1, limit // group)) if limit else even_part(groups, most * examples.devices)
    )
    if model.is_slow_in_loops:
        return (size, 1, group), numbers.swapaxes(0, 1)
    outputs = sum(x.size for x in jax.tree.leaves(model.trace.output))
    kept = numbers.size * (outputs if result == "outputs" else 1)
    fitting = block_size(4 * size * group * (inputs + kept), on_cpu=_BLOCK)
    most_blocks = max(1, min(_BLOCKS_AT_ONCE // numbers.shape[1], fitting))
    blocks = even_part(math.ceil(groups / size), most_blocks)
    return (size, blocks, group), numbers


def _results(
    result: str,
    law: Coordinates,
    examples: Examples,
    rows: np.ndarray,
    seed: np.ndarray | None,
    draws: Draws = _ONE,
    limit: int | None = None,
    networks: np.ndarray | None = None,
) -> Iterator[tuple[np.ndarray, Any]]:
    """Parts of `rows`, each with its NumPy results [rows, draws, ...].

    `networks` numbers the draw of the weights for each of the examples, where rows must share one.
    """
    sampler = _sampler(examples.model, law, networks is not None)
    query = _Query(result, examples.model, examples.loss, sampler.uneven)
    shape, numbers = _cut_up(result, sampler, examples, len(rows), draws, limit)
    size, law = math.prod(shape), place(law.merged(), examples.mesh)
    run = compiled(_blocks, runs=len(rows) / size * len(numbers))

    def start(part: np.ndarray) -> tuple[np.ndarray, list]:
        batch = examples.batch(part, *shape, tags=part if networks is None else networks[part])
        return part, [run(query, law, batch, seed, each) for each in numbers]

    calls = (start(rows[first : first + size]) for first in range(0, len(rows), size))
    # Each result is read after the next call has begun, so that the device never waits.
    for call, _ in itertools.pairwise(itertools.chain(calls, [None])):
        assert call is not None
        part, found = call[0], jax.tree.map(lambda *x: np.hstack(x), *to_numpy(call[1]))
        yield part, jax.tree.map(operator.itemgetter(np.s_[: len(part), : draws.each]), found)


class Measured(NamedTuple):
    """The mean loss of some units, and the histograms of their shares: in all, and by part."""

    mean: float
    whole: Histogram
    parts: dict[Any, Histogram] | None


def measure(
    law: Coordinates,
    examples: Examples,
    rows: np.ndarray,
    seed: np.ndarray | None,
    *,
    draws: Draws = _ONE,
    averaged: bool = False,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Measured:
    """The losses on these rows, in order, under the draws from a seed or else at the law's mean.

    A histogram is of each draw's loss on each unit, or if `averaged` of the means over the draws.
    """
    step, found = draws.each if averaged else max(1, _HELD // len(rows)), []
    with progress_bar(len(rows) * draws.each, "evaluating", progress) as bar:
        for first in range(0, draws.each, step):
            some = Draws(min(step, draws.each - first), draws.group_size, first)
            losses = losses_of(law, examples, rows, seed, some, averaged, batch_size, bar)
            found.append((some.each, losses.mean, losses.whole(), losses.parts()))
    counts, means, wholes, parts = zip(*found, strict=True)
    weights = np.array(counts) / draws.each
    by_part = parts[0] and {x: pooled([each[x] for each in parts], weights) for x in parts[0]}
    mean = means[0] + float(weights @ (np.array(means) - means[0]))
    return Measured(mean, pooled(wholes, weights), by_part)


def losses_of(
    law: Coordinates,
    examples: Examples,
    rows: np.ndarray,
    seed: np.ndarray | None,
    draws: Draws = _ONE,
    averaged: bool = True,
    limit: int | None = None,
    bar: Any = None,
) -> Losses:
    """Shares [rows, draws], or if `averaged` their means over the draws."""
    units, laid_out, networks = examples.units.take(rows), rows, None
    if seed is not None and units.groups is not None:
        networks = np.zeros(len(examples), np.uint32)
        networks[rows] = units.groups // draws.group_size
        laid_out, length = _in_pieces(rows, networks[rows], rows_at_once(examples.model.footprint))
        draws = draws._replace(group_size=length)
    shares = np.empty(len(rows) if averaged else (len(rows), draws.each))
    result = "losses" if examples.exact_y is None else "outputs"
    for part, found in _results(result, law, examples, laid_out, seed, draws, limit, networks):
        found = _shares(examples, part, found)
        shares[np.searchsorted(rows, part)] = found.mean(1) if averaged else found
        if bar is not None:
            bar.update(found.size * len(rows) // len(laid_out))
    return Losses(shares, units, examples.loss_range)


def _in_pieces(rows: np.ndarray, networks: np.ndarray, longest: int) -> tuple[np.ndarray, int]:
    """The rows in pieces of one length, each within one network's rows, whose last repeats."""
    sizes = np.bincount(networks)
    length = min(math.ceil(sizes.mean()), longest)
    padded, ends = sizes + -sizes % length, np.cumsum(sizes)
    places = np.arange(padded.sum()) + np.repeat(ends - sizes - np.cumsum(padded) + padded, padded)
    places = np.minimum(places, np.repeat(ends - 1, padded))
    return rows[np.argsort(networks, kind="stable")[places]], length


def _shares(examples: Examples, rows: np.ndarray, found: Any) -> np.ndarray:
    """From the losses of these rows' draws, or the outputs if the loss must be taken in float64."""
    loss, exact, base = examples.loss, examples.exact_y, examples.base
    if exact is not None:
        targets = exact[rows] if base is None else (exact[rows], base[rows])
        found = _losses.in_float64(loss, found, targets)
    found, (low, high) = found.astype(np.float64), _losses.range_of(loss)
    if not isinstance(loss, Limited):
        check_range((low, high), found.min(), found.max())
        shares = np.clip(found - low, 0, high - low) / (high - low)
        return shares if base is None else shares - base[rows, None]
    if not np.isfinite(found).all():
        raise ValueError("the loss is NaN or inf on some rows: check the model's outputs")
    # The log loss passes its ceiling only by rounding.
    if not isinstance(loss.loss, LogLoss) and (most := np.abs(found).max()) > high * (1 + 1e-3):
        raise ValueError(
            f"the loss changed by {most:.6g}, where its constant of {loss.loss.constant:g} allows "
            f"{high:.6g}: state a constant that holds for every output and target"
        )
    return np.clip(found, low, high) / high


def predict(
    result: str, law: Coordinates, examples: Examples, seed: Any, progress: bool | None
) -> Any:
    """The "labels" or the "outputs" with one draw for each row. No seed is the mean."""
    parts = []
    with progress_bar(len(examples), "predicting", progress) as bar:
        for rows, found in _results(result, law, examples, np.arange(len(examples)), seed):
            parts.append(found)
            bar.update(len(rows))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:, 0], *parts)
