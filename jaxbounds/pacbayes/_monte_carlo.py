"""Evaluating a random predictor, with one fresh draw of the weights for each example.

The kl tail bound needs independent terms only, not identical ones. So n examples with k draws each
are worth n k draws, as long as every example gets the same number.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core import progress_bar, to_numpy
from . import _losses
from ._draws import Sampler
from ._examples import Batch, Examples
from ._gaussian import Gaussian
from ._keys import normals
from ._losses import BoundedLoss

# Numbers held by one call on one device: 64 MB in float32.
_MEMORY = 2**24
# Draws of one example in one call. They share the first layer's mean and variance.
_DRAWS_AT_ONCE = 32
# Up to this many weights that must be drawn whole, the search too draws them for each example.
_FEW_WEIGHTS = 256


@contextlib.contextmanager
def float32() -> Iterator[None]:
    """The arithmetic of a certified predictor: float32 whatever the flags, and never TF32."""
    with jax.enable_x64(False), jax.default_matmul_precision("highest"):
        yield


def default_draws(examples: Examples, n: int, budget: float, delta: float) -> int:
    """Draws for each example that make their own slack about 1% of the rest, if that is cheap."""
    wanted = 1e4 * -math.log(delta) / budget
    affordable = min(4e6, 1e9 / examples.sampler.normals)
    return max(1, min(1000, math.ceil(min(wanted, affordable) / n)))


def outputs(
    apply: Any, law: Gaussian, batch: Batch, seed: Any, draws: Any, *, searching: bool = False
) -> Any:
    """Outputs [rows, draws, ...]. In a search the rows share any large arrays drawn whole."""
    example = jax.ShapeDtypeStruct(batch.x.shape[1:], batch.x.dtype)
    sampler = Sampler(apply, law, example, careful=not searching)
    if searching and (sampler.whole > _FEW_WEIGHTS or (sampler.whole and sampler.convolves)):
        whole, axis = normals(~seed, jnp.zeros(1, jnp.uint32), draws, sampler.whole)[0], None
        units = normals(seed, batch.rows, draws, sampler.normals - sampler.whole)
    else:
        noise, axis = normals(seed, batch.rows, draws, sampler.normals), 0
        whole, units = noise[..., : sampler.whole], noise[..., sampler.whole :]
    each_draw = jax.vmap(sampler, (None, None, 0, 0))
    return jax.vmap(each_draw, (None, 0, axis, 0))(law, batch.x, whole, units)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _drawn_losses(apply: Any, loss: Any, law: Gaussian, batch: Batch, seed: Any, draws: Any) -> Any:
    drawn = outputs(apply, law, batch, seed, draws)
    return _losses.over_draws(lambda *pair: _losses.value(loss, *pair))(drawn, batch.y)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _mean_losses(apply: Any, loss: Any, law: Gaussian, batch: Batch, seed: Any, draws: Any) -> Any:
    weights = law.mean
    return jax.vmap(lambda x, y: _losses.value(loss, apply(weights, x), y)[None])(batch.x, batch.y)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _predictions(apply: Any, labels: bool, law: Gaussian, batch: Batch, seed: Any) -> Any:
    drawn = outputs(apply, law, batch, seed, jnp.zeros(1, jnp.uint32))
    drawn = jax.tree.map(lambda leaf: leaf[:, 0], drawn)
    return jnp.argmax(jax.vmap(_losses.as_logits)(drawn), axis=-1) if labels else drawn


def _even_part(total: int, most: int) -> int:
    """The size of the fewest equal parts, none above `most`, that cover `total`."""
    return math.ceil(total / math.ceil(total / max(1, most)))


def _batch_size(examples: Examples, count: int, draws: int, limit: int | None) -> int:
    if limit is not None:
        return min(count, limit)
    each = draws * examples.sampler.footprint + examples.x[0].size
    return _even_part(count, min(1024, max(1, _MEMORY // each)) * examples.devices.count)


def mean_loss(
    apply: Any,
    loss: BoundedLoss | None,
    law: Gaussian,
    examples: Examples,
    rows: np.ndarray,
    seed: np.ndarray | None,
    *,
    draws: int = 1,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> float:
    """The mean loss over `rows` and their draws, or that of the mean weights if `seed` is None."""
    at_once = _even_part(draws, min(_DRAWS_AT_ONCE, _MEMORY // examples.sampler.footprint))
    size = _batch_size(examples, len(rows), at_once, batch_size)
    evaluate = _mean_losses if seed is None else _drawn_losses
    law, totals = examples.devices.copy(law), []
    with float32(), progress_bar(len(rows) * draws, "evaluating", progress) as bar:
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            batch = examples.batch(part, size)
            for first in range(0, draws, at_once):
                numbers = np.arange(first, first + at_once, dtype=np.uint32)
                values = to_numpy(evaluate(apply, loss, law, batch, seed, numbers))
                values = values[: len(part), : draws - first].astype(np.float64)
                _losses.check_range(_losses.range_of(loss), values.min(), values.max())
                totals.append(np.clip(values, *_losses.range_of(loss)).sum())
                bar.update(values.size)
    return math.fsum(totals) / (len(rows) * draws)


def predict(
    apply: Any,
    labels: bool,
    law: Gaussian,
    examples: Examples,
    seed: np.ndarray,
    progress: bool | None,
) -> Any:
    size = _batch_size(examples, len(examples), 1, None)
    law, parts = examples.devices.copy(law), []
    with float32(), progress_bar(len(examples), "predicting", progress) as bar:
        for start in range(0, len(examples), size):
            rows = np.arange(start, min(start + size, len(examples)))
            batch = examples.batch(rows, size)
            parts.append(to_numpy(_predictions(apply, labels, law, batch, seed)))
            bar.update(len(rows))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[: len(examples)], *parts)
