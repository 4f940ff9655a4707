"""Bounds that compile at once, and a way to interrupt a search."""

import itertools
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np

import jaxbounds as jb
from jaxbounds.optimize import _loop

CHAIN = jb.Chain(levels=2)


class Tilted(eqx.Module):
    """A family of priors over four hypotheses, with leaves that are not parameters."""

    slope: np.ndarray
    places: np.ndarray = eqx.field(default_factory=lambda: np.arange(4))
    link: object = jnp.tanh

    def __call__(self):
        return self.link(self.slope) * self.places


class Bowl(jb.Bound):
    """1 at its minimum, and NaN past a cliff beside it."""

    assumptions: ClassVar = "none"

    def init(self, problem):
        return {"x": 0.0}

    def __call__(self, problem, params):
        return jnp.where(params["x"] > 2.5, jnp.nan, 1 + (params["x"] - 2) ** 2)


def interrupt_at(block, monkeypatch):
    calls = itertools.count(1)

    def check():
        if next(calls) == block:
            raise KeyboardInterrupt

    monkeypatch.setattr(_loop, "check_interrupt", check)
