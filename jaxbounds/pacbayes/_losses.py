"""The losses that can be certified: the 0-1 loss, and a user's loss with a stated range."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core import cast, compiled, float64, read_range
from ..measures import safe_sqrt
from ..montecarlo import one_number

# The surrogate's temperature over the logits' noise. A softmax acts as further noise, of deviation
# 1.28 times its temperature, so this inflates the noise that the search sees by 5%.
_TEMPERATURE = 0.25
_EPS = float(np.finfo(np.float32).eps)


@dataclasses.dataclass(frozen=True, eq=False)
class BoundedLoss:
    """A loss of your own, with the range that it keeps to on every possible example.

    Args:
        function: Maps the model's output for one example, and its target, to a number.
        low: The least value it can take.
        high: The greatest. Only a loss that is always 0 or 1 may leave it out. A value outside the
            range raises ValueError when it is met.
        surrogate: A differentiable stand-in with the same arguments and scale, for a function
            with no useful gradient. Only the search uses it, so it need not be bounded.

    Example:
        >>> loss = jb.pacbayes.BoundedLoss(lambda out, y: jnp.minimum((out - y) ** 2, 4), high=4)
        >>> loss.low, loss.high
        (0.0, 4.0)
    """

    function: Callable[[Any, Any], Any]
    _: dataclasses.KW_ONLY
    low: float = 0.0
    high: float = None  # pyright: ignore[reportAssignmentType]
    surrogate: Callable[[Any, Any], Any] | None = None
    is_stated: bool = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.function) or not (self.surrogate is None or callable(self.surrogate)):
            raise ValueError("function and surrogate must be functions of (output, target)")
        object.__setattr__(self, "is_stated", self.high is not None)
        low, high = read_range(
            (self.low, self.high if self.is_stated else 1), "the range of the loss", strict=True
        )
        object.__setattr__(self, "low", low)
        object.__setattr__(self, "high", high)


def read_loss(loss: Any) -> BoundedLoss | None:
    if loss is not None and not isinstance(loss, BoundedLoss):
        raise ValueError("loss must state its range: pass BoundedLoss(function, low=, high=)")
    return loss


def range_of(loss: BoundedLoss | None) -> tuple[float, float]:
    return (0.0, 1.0) if loss is None else (loss.low, loss.high)


def needs_float64(loss: BoundedLoss | None, targets: np.ndarray) -> bool:
    """Whether the loss or its targets have an offset, beside which float32 would blur them."""
    if loss is None:
        return False
    least, most = (x.astype(np.float64) for x in (targets.min(0), targets.max(0)))
    offset = (most > least) & (np.abs(most) > 1e3 * (most - least))
    blurred = bool(np.any(offset)) or float(np.max(np.abs([least, most]))) > 1 / _EPS
    return blurred or max(abs(loss.low), abs(loss.high)) > 16 * (loss.high - loss.low)


def in_float64(loss: BoundedLoss, outputs: Any, targets: np.ndarray) -> np.ndarray:
    """The losses of NumPy outputs [rows, draws, ...] and targets [rows, ...]."""
    with float64():
        targets = targets.astype(np.int64 if targets.dtype.kind in "biu" else np.float64)
        return np.asarray(_values(loss, cast(outputs, np.float64), targets))


def values(loss: BoundedLoss | None, outputs: Any, targets: Any) -> Array:
    """The losses of outputs [rows, draws, ...] and targets [rows, ...]."""
    return _over_draws(lambda output, target: value(loss, output, target))(outputs, targets)


_values = compiled(values)


def as_logits(output: Array) -> Array:
    """One logit for each class. A single logit is that of class 1 against class 0."""
    output = jnp.ravel(output)
    return jnp.concatenate([jnp.zeros_like(output), output]) if output.size == 1 else output


def value(loss: BoundedLoss | None, output: Any, target: Array) -> Array:
    """The loss of one output, in its own units."""
    if loss is None:
        logits = as_logits(output)
        return ((jnp.argmax(logits) != target) | jnp.isnan(logits).any()).astype(jnp.float32)
    return _scalar(loss.function(output, target))


def _scalar(number: Any) -> Array:
    return one_number(number, "the loss").astype(float)


def _over_draws(function: Callable[[Any, Array], Array]) -> Callable[[Any, Array], Array]:
    """`function` mapped over outputs [rows, draws, ...] and targets [rows, ...]."""
    return jax.vmap(jax.vmap(function, (0, None)))


def surrogate_loss(
    loss: BoundedLoss | None, outputs: Any, targets: Array, shares: Array, power: Array | float
) -> Array:
    """A smooth surrogate for the mean loss on a scale of 0 to 1, from several draws of each row.

    For the 0-1 loss it is (1 - p^power) / power, where p is the softmax of the right class. That is
    bounded at power 1, and nears the log loss, which gives up on no class, as the power falls to 0.
    """
    if loss is not None:
        smooth = loss.surrogate or loss.function
        each = _over_draws(lambda output, y: _scalar(smooth(output, y)))(outputs, targets)
        return jnp.sum(shares * each.mean(1)) / (loss.high - loss.low)
    logits: Float[Array, "rows draws classes"] = jax.vmap(jax.vmap(as_logits))(outputs)
    # The 0-1 loss ignores the logits' scale, and so does a temperature that follows their noise.
    # With a fixed one, small logits cost KL to enlarge, and large ones drive the units to zero.
    centred = logits - logits.mean(-1, keepdims=True)
    variances = jnp.var(centred, axis=1, ddof=1).sum(-1) / (logits.shape[-1] - 1)
    noise = safe_sqrt(jnp.sum(shares * variances))
    logits = logits / jnp.where(noise > 0, _TEMPERATURE * noise, 1)
    right = targets[:, None, None] == jnp.arange(logits.shape[-1])
    hits = jnp.sum(jnp.where(right, jax.nn.log_softmax(logits), 0), axis=-1)
    return jnp.sum(shares * (-jnp.expm1(power * hits) / power).mean(1))
