"""The range of the loss, and tables of losses. Losses are measured from the range's lower end."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import check_finite, eps, is_traced, read, read64
from ..finite import comparable_losses
from ._code import Opaque
from ._data import Law, read_law

Range = tuple[float, float]
# A loss may pass an end of its range by this share of the range, as rounding does.
SLACK = 1e-6


def read_range(loss_range: Any) -> Range | None:
    if loss_range is None:
        return None
    if is_traced(loss_range):
        raise ValueError("loss_range must be concrete: it is fixed before any run")
    ends = list(loss_range) if np.ndim(loss_range) == 1 else []
    if len(ends) != 2:
        raise ValueError(f"loss_range must be (least, greatest), but is {loss_range!r:.60}")
    filled = [x if x is not None else y for x, y in zip(ends, (-math.inf, math.inf), strict=True)]
    low, high = read64(filled, "loss_range").tolist()
    if not (low <= high and low < math.inf and high > -math.inf):
        raise ValueError(f"loss_range must be (least, greatest), but is ({low:g}, {high:g})")
    return low, high


def origin_of(loss_range: Range | None) -> float:
    return loss_range[0] if loss_range and math.isfinite(loss_range[0]) else 0.0


def excess(losses: Any, loss_range: Range | None) -> Array:
    """The losses less the range's origin, as floats, with no digit lost to a large origin."""
    losses, origin = jnp.asarray(losses), origin_of(loss_range)
    if loss_range and jnp.issubdtype(losses.dtype, jnp.floating):
        spacing = eps(losses) * 2.0 ** (math.frexp(origin)[1] - 1)
        if origin and 0 < loss_range[1] - origin < spacing:
            raise ValueError(
                f"the loss is {losses.dtype}, which cannot tell the ends of loss_range apart: "
                f"subtract {origin:.10g} from the loss and from its range"
            )
    if jnp.issubdtype(losses.dtype, jnp.signedinteger) and abs(origin) < 2**31:
        losses, origin = losses - np.int32(origin), origin - int(origin)
    losses = losses.astype(jnp.result_type(float))
    leading = float(np.asarray(origin, losses.dtype))
    if leading == origin:
        return losses - leading
    # The barrier stops the compiler from adding the two parts first.
    return jax.lax.optimization_barrier(losses - leading) - (origin - leading)


def table_range(table: Any, stated: Range | None) -> Range | None:
    """The stated range, checked against a table, whose own extremes stand in for missing ends."""
    if is_traced(table):
        return stated
    least, greatest = float(table.min()), float(table.max())
    low, high = stated or (-math.inf, math.inf)
    low, high = (low if low > -math.inf else least), (high if high < math.inf else greatest)
    slack = SLACK * abs(high - low)
    if least < low - slack or greatest > high + slack:
        raise ValueError(
            f"the table's losses run from {least:.10g} to {greatest:.10g}, outside loss_range "
            f"{stated}: widen the range"
        )
    return low, high


def read_table(data: Any, stated: Range | None) -> tuple[Law, Range | None]:
    """The law of a row of losses, and their range.

    A row is kept in three parts: the losses less what they share, their rounding errors, and the
    shared part less the origin. The learners read the first two, so no offset reaches their risks.
    """
    if not callable(data):
        table = read(data, "the table of losses in data", 2)
        check_finite(table, "the table of losses in data")
        loss_range = table_range(table, stated)
        return Law(_parts(table, loss_range)), loss_range

    shape = read_law(data).example()
    if len(getattr(shape, "shape", ())) != 1:
        raise ValueError("for Gibbs or ERM the sampler must return one loss for each hypothesis")

    def sample(key: Array) -> tuple:
        row = jnp.asarray(data(key))
        if jnp.issubdtype(row.dtype, jnp.floating):
            return _parts(row, stated)
        least = row.astype(int).min()
        return *_parts(excess(row - least, None), None)[:2], excess(least, stated)

    return Law(None, Opaque(sample)), stated


def _parts(losses: Any, loss_range: Range | None) -> tuple:
    if is_traced(losses):
        own, errors = comparable_losses(losses, jnp.result_type(float))
        return own, errors, excess(losses.min(-1), loss_range) - own.min(-1)
    own, errors = comparable_losses(losses, np.float64)
    return own, errors, (np.float64(losses.min(-1)) - origin_of(loss_range)) - own.min(-1)
