"""Gradient descent as the learner of a problem: its trials, and the gains that steer its twins."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from ..._core import (
    Flag,
    check_nonnegative,
    check_positive,
    check_shape,
    is_traced,
    replace,
    to_numpy,
)
from ...bounds import Params
from ...montecarlo import Law
from .._trial import Setup, Sizes, Trial
from . import _gains
from ._trials import OneRun, Twins
from ._trying import is_stepwise, try_out


class Descending(Setup):
    """Its `learner` is a `GradientDescent`."""

    alone: ClassVar = OneRun

    def tried(self, law: Law, returns: str | None) -> Setup:
        cost = try_out(self.learner, self.n, law.example(), self.loss)
        return replace(self, sizes=Sizes(cost.held, cost.work, self.sizes.example))

    def paired(self, thorough: bool) -> type[Trial]:
        return Twins

    def usual(self) -> tuple[int, int]:
        return 640, 3

    @property
    def steps(self) -> int:
        return self.learner.steps

    @property
    def whole_path(self) -> bool:
        return self.learner.whole_path

    def stepwise(self, law: Law) -> bool:
        with self.flags():
            return is_stepwise(self.learner, self.n, law.example())

    def _learns(self, steering: str) -> bool:
        return steering == "learnt" and not self.whole_path

    def valid(self) -> Flag:
        check_shape(self.learner.noise, (self.steps,), "noise", "one for each step")
        valid = check_nonnegative(self.learner.noise, "noise")
        for name in ("clip", "noise_multiplier"):
            if (value := getattr(self.learner, name)) is not None:
                valid &= check_positive(value, name)
        return valid

    def check_steering(self, steering: str) -> None:
        last = np.arange(self.steps) == self.steps - 1
        if steering != "none" and not is_traced(self.learner._schedule):
            self.check_gains(last | (steering == "whole path"))

    def first_params(self, steering: str) -> Params:
        factors = jnp.ones(_gains.KNOTS, self.learner.noise.dtype)
        return {"factors": factors} if self._learns(steering) else {}

    def check_params(self, steering: str, params: Params) -> None:
        if self._learns(steering):
            _gains.check_params(params, self.steps)
        else:
            super().check_params(steering, params)

    def gains(self, steering: str, params: Params, steps: int | None = None) -> Any:
        noise = jnp.asarray(self.learner._schedule)
        if self._learns(steering):
            return _gains.gains_of(params, noise, np.int32(steps or self.steps))
        return (jnp.arange(self.steps) < (steps or self.steps)) * jnp.full_like(
            noise, steering != "none"
        )

    def check_gains(self, gains: Any) -> Flag:
        noise = self.learner._schedule
        if is_traced(gains, noise):
            return ((gains == 0) | (noise > 0)).all()
        _gains.check_steering(*to_numpy((gains, noise)))
        return True
