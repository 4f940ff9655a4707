"""All that a run reads of its learner."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx

from .._core import Foreign, Values
from ..montecarlo import Opaque
from ._response import Response
from ._steps import Keyed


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
