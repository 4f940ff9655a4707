"""The priors that `certify` may choose from, all fixed before it sees the certified rows."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from .._core import storable, to_numpy
from ._gaussian import Gaussian, check_comparable, rebuild, take_apart
from ._keys import as_key, seed_for
from ._models import is_module

# A prior's deviations are the centre's times exp(STEP j), from 1/1000 to 11 times them. The grid
# can be coarse because the posterior goes on training after its prior has been moved onto it.
STEP, LOWEST, HIGHEST = 0.3, -23, 8
GRID_SIZE = HIGHEST - LOWEST + 1


@storable("pacbayes.Priors")
@dataclasses.dataclass(frozen=True, eq=False)
class Priors:
    """A centre and the grid of scales around it.

    Attributes:
        centre: The prior at the grid's origin.
        scales: How many scales are chosen: one for all the arrays, or one for each.
        supplied: Whether the centre comes from the user, who vouches for it.
        fitted: False while a centre that is to be learnt on a split has not finished learning.
    """

    centre: Gaussian
    scales: int
    supplied: bool
    fitted: bool

    @property
    def count(self) -> int:
        return GRID_SIZE**self.scales

    def at(self, indices: np.ndarray) -> Gaussian:
        """The prior at these grid points, one for each scale."""
        shifts = np.broadcast_to((STEP * indices).astype(np.float32), len(self.centre._means))
        pairs = zip(self.centre._log_stds, shifts, strict=True)
        return rebuild(self.centre, log_stds=[np.asarray(x + shift) for x, shift in pairs])


def snap(log_scales: Any, xp: Any) -> Any:
    """The nearest grid points."""
    return xp.clip(xp.round(log_scales / STEP), LOWEST, HIGHEST)


def count_scales(centre: Gaussian, n: int, informed: bool) -> int:
    """One scale for each array if the union bound then costs under 0.02 nats for each example.

    A centre that is learnt or supplied already has its arrays in proportion, and its KL is small
    enough for the union bound to matter, so it gets one scale in all.
    """
    arrays = len(centre._means)
    return arrays if not informed and arrays * math.log(GRID_SIZE) <= n / 50 else 1


def in_float32(law: Gaussian) -> Gaussian:
    """The law as it is certified: on the host and rounded, before its KL is taken."""
    law = to_numpy(law)
    with np.errstate(over="ignore"):
        return rebuild(
            law,
            means=[np.array(x, np.float32) for x in law._means],
            log_stds=[np.array(x, np.float32) for x in law._log_stds],
        )


def read_start(model: Any, prior: Gaussian | None, key: Any) -> tuple[Gaussian, Gaussian | None]:
    """The centre of the priors, and a law around the user's own weights if they gave some."""
    with jax.enable_x64(False):
        first, second = (model.init(as_key(seed_for(key, use))) for use in ("init", "init again"))
    drawn = in_float32(Gaussian(first, log_std=0.0))
    constant = [x.size == 0 or bool(np.ptp(x) == 0) for x in drawn._means]
    held = is_module(model) or _ignores_key(drawn._means, take_apart(second)[0], constant)
    if prior is None:
        if held:
            raise ValueError(
                "the model holds weights that were not drawn from the key, so they may have seen "
                "the data: pass prior=Gaussian(weights, std=...) around weights that have not, or "
                "a Model whose init(key) draws them afresh"
            )
        return rebuild(drawn, log_stds=_natural_log_stds(drawn._means, constant)), None
    check_comparable(prior, prior)
    prior = in_float32(prior)
    check_comparable(drawn if held else rebuild(drawn, fixed=prior._fixed), prior)
    moved = not all(map(np.array_equal, drawn._means, prior._means))
    return prior, rebuild(prior, means=drawn._means) if held and moved else None


def _ignores_key(first: Any, second: Any, constant: list[bool]) -> bool:
    """Whether two calls of `init` show weights that came from somewhere other than the key."""
    same = [
        np.array_equal(a, np.asarray(b, np.float32)) for a, b in zip(first, second, strict=True)
    ]
    if all(same):
        # With nothing random in it, a model may hold its training in arrays of one entry.
        return any(np.any(x != 0) for x in first)
    # Beside random arrays, constant ones are biases and gains.
    return any(repeated and not flat for repeated, flat in zip(same, constant, strict=True))


def _natural_log_stds(means: Any, constant: list[bool]) -> list[np.ndarray]:
    """The size of each array's first weights. Constant arrays get the typical size of the rest."""
    sizes = {
        i: math.log(np.mean(np.square(x, dtype=np.float64))) / 2
        for i, x in enumerate(means)
        if not constant[i]
    }
    typical = np.mean(list(sizes.values())) if sizes else -math.log(sum(x.size for x in means)) / 2
    return [np.full(x.shape, sizes.get(i, typical), np.float32) for i, x in enumerate(means)]
