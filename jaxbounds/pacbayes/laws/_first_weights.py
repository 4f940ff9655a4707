"""The centre of the priors, from a model's first weights, which must not have seen the data."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._core import (
    as_key,
    check_untied,
    closes_over_arrays,
    is_constant,
    is_pattern,
    naming_the_mode,
    refuse_memory,
    seed_for,
    statistics_positions,
)
from ..inputs._layout import Slot, is_key, known, named_positions, paths_of, take_apart
from ..inputs._models import BuiltIn, is_module
from ._coordinates import Coordinates
from ._gaussian import Gaussian, around, check_comparable, read_law

# The search and the KL hold at least so many bytes at once, in copies of the means and deviations.
_BYTES_FOR_A_WEIGHT = 80


class Start(NamedTuple):
    """The centre of the priors, and the user's own random arrays if the search starts from them."""

    centre: Coordinates
    weights: tuple[np.ndarray, ...] | None


def read_start(model: Any, prior: Gaussian | None, key: Any) -> Start:
    first, second = (_first_weights(model, key, use) for use in ("init", "init again"))
    named = named_positions(first, getattr(model, "fixed", None))
    fixed = named | statistics_positions(first)
    given = None if prior is None else read_law(prior, "prior")
    if given is not None:
        fixed |= set(known(given.layout).positions(Slot.FIXED))
    count = sum(x.size for x in take_apart(first, fixed)[0])
    what, hint = f"training {count:,} random weights", "use a smaller model, or fix some arrays"
    refuse_memory(_BYTES_FOR_A_WEIGHT * count, what, hint, on_host=True)
    drawn, again = (around(x, fixed).on_host(np.float32) for x in (first, second))
    check_comparable(drawn, drawn)
    constant = [is_constant(x) for x in drawn.means]
    held = is_module(model) or _ignores_key(drawn, again, constant)
    if given is None:
        unexplained = _unexplained(drawn, again, named)
        held = held or _closes_over_arrays(model, known(drawn.layout).positions(Slot.RANDOM))
        if held or unexplained:
            which = "" if held else f" ({paths_of(first)[unexplained[0]]})"
            raise ValueError(
                f"the model holds weights that were not drawn from the key{which}, so they may "
                "have seen the data: pass prior=Gaussian(weights, std=...) around weights that "
                "have not, or a Model whose init(key) draws them afresh. Arrays that have not, "
                "and should stay as they are, can be named in Model(..., fixed=...)"
            )
        return Start(drawn.replace(log_stds=_natural_log_stds(drawn.means, constant)), None)
    centre = _with_fixed(given.on_host(np.float32), fixed)
    check_comparable(centre, centre)
    means = centre.weights(centre.means, np)
    plain = centre.replace(means=means, log_stds=means, axes=[None] * len(means))
    # The model's fixed arrays are replaced by the prior's, unless its weights are to be used too.
    kept = [
        ours if held and not is_key(ours) else theirs
        for ours, theirs in zip(drawn.fixed, centre.fixed, strict=False)
    ]
    check_comparable(drawn.replace(fixed=kept), plain)
    moved = not all(map(np.array_equal, drawn.means, means))
    return Start(centre, drawn.means if held and moved else None)


def _first_weights(model: Any, key: Any, use: str) -> Any:
    with naming_the_mode():
        weights = model.init(as_key(seed_for(key, use)))
    check_untied(weights)
    return weights


def _with_fixed(law: Coordinates, fixed: set[int]) -> Coordinates:
    """The law with the arrays at these positions held at their means."""
    keep = [i for i, at in enumerate(law.layout.positions(Slot.RANDOM)) if at not in fixed]
    if len(keep) == len(law.means):
        return law
    if any(axes is not None for axes in law.axes):
        raise ValueError("a correlated prior must already fix the arrays that the model names")
    split = around(law.parameters(law.means), fixed)
    return split.replace(log_stds=[law.log_stds[i] for i in keep])


def _ignores_key(first: Coordinates, second: Coordinates, constant: list[bool]) -> bool:
    """Whether two calls of `init` show weights that came from somewhere other than the key."""
    same = list(map(np.array_equal, first.means, second.means))
    pairs = zip(first.fixed, second.fixed, strict=True)
    if all(same) and all(is_key(a) or np.array_equal(a, b) for a, b in pairs):
        # With nothing random in it, a model may hold its training in arrays of one entry.
        return any(np.any(x != 0) for x in first.means)
    # Beside random arrays, constant ones are biases and gains.
    return any(repeated and not flat for repeated, flat in zip(same, constant, strict=True))


def _unexplained(first: Coordinates, second: Coordinates, named: set[int]) -> list[int]:
    """The positions of the fixed arrays that could hold training, but for those in `named`."""
    arrays = zip(first.layout.positions(Slot.FIXED), first.fixed, second.fixed, strict=True)
    return [
        position
        for position, a, b in arrays
        if not (position in named or is_key(a)) and np.array_equal(a, b) and not is_pattern(a)
    ]


def _closes_over_arrays(model: Any, positions: tuple[int, ...]) -> bool:
    """Whether the random arrays are drawn around others, such as those of an earlier training."""

    def draw(seed: Any) -> list:
        leaves = jax.tree.leaves(model.init(as_key(seed)))
        return [leaves[i] for i in positions]

    try:
        return not isinstance(model, BuiltIn) and closes_over_arrays(draw)
    except Exception:
        # An init need not be a JAX function, and then only its results can be compared.
        return False


def _natural_log_stds(means: Any, constant: list[bool]) -> list[np.ndarray]:
    """The size of each array's first weights. Constant arrays get the typical size of the rest."""
    sizes = {
        i: math.log(np.mean(np.square(x, dtype=np.float64))) / 2
        for i, x in enumerate(means)
        if not constant[i]
    }
    typical = np.mean(list(sizes.values())) if sizes else -math.log(sum(x.size for x in means)) / 2
    return [np.full(x.shape, sizes.get(i, typical), np.float32) for i, x in enumerate(means)]
