"""Independent coordinates from unlike spaces."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import Flag, Values, check_nonnegative, namespace, read64, replace, storable, tiny
from ._scipy import read_source
from ._sizes import norm, pad_factor, times
from ._source import Increments, Independent

# This multiple of a law's unit exceeds all of its quantiles that a float can name.
_BEYOND_QUANTILES = 1e7


@storable("concentration.Product")
class Product(Independent):
    """Independent coordinates, at the distance sum_i lipschitz[i] distance_i.

    A statistic that is lipschitz[i]-Lipschitz in coordinate i is 1-Lipschitz in one draw from the
    product. Spaces of one kind and size are batched, so a long list compiles quickly.

    Args:
        spaces: A list of spaces or frozen scipy.stats laws, or one that all coordinates share.
        lipschitz: One constant for each space; 1 by default. A vector in place of a constant
            stands for as many independent coordinates from that space.

    Example:
        >>> c = jb.concentration
        >>> product = c.Product([c.Gaussian(), c.Uniform()], lipschitz=[0.5, [1, 2, 3]])
        >>> print(f"{c.radius(product, delta=0.05, method='subgaussian'):.2f}")
        4.57
    """

    spaces: tuple[Independent, ...]
    lipschitz: tuple[Values, ...]
    _delta: float = eqx.field(static=True, repr=False)

    def __init__(self, spaces: Any, lipschitz: Any = None):
        if not isinstance(spaces, Sequence | np.ndarray):
            spaces, lipschitz = [spaces], [1.0 if lipschitz is None else lipschitz]
        given = list(spaces)
        # A space that is listed twice is read once, and its delta is spent once.
        distinct = {id(space): space for space in given}
        distinct = {key: read_source(space) for key, space in distinct.items()}
        if not given or not all(isinstance(space, Independent) for space in distinct.values()):
            raise ValueError("spaces must be a space or a list of them, such as [Gaussian()]")
        constants: dict[int, list] = defaultdict(list)
        for space, own in zip(given, _read_constants(lipschitz, len(given)), strict=True):
            constants[id(space)].append(own)
        groups: dict[Any, list] = defaultdict(list)
        for key, space in distinct.items():
            member = space, namespace(constants[key]).concatenate(constants[key])
            leaves, structure = jax.tree.flatten(member)
            groups[structure, *map(np.shape, leaves)].append(member)
        batches = [jax.tree.map(lambda *x: namespace(x).stack(x), *g) for g in groups.values()]
        self.spaces, self.lipschitz = zip(*batches, strict=True)
        self._delta = sum(space._spent() for space in distinct.values())

    def _all(self, test: Callable[[Independent], Flag]) -> Flag:
        each = jax.vmap(lambda space: jnp.asarray(test(space)))
        return jnp.concatenate([each(batch) for batch in self.spaces]).all()

    def _valid(self) -> Flag:
        constants = jnp.concatenate([c.ravel() for c in self.lipschitz])
        return self._all(lambda space: space._valid()) & check_nonnegative(constants, "lipschitz")

    def _is_metric(self) -> Flag:
        return self._all(lambda space: space._is_metric())

    def _has_gaussian(self) -> bool:
        return any(batch._has_gaussian() for batch in self.spaces)

    def _spent(self) -> float:
        return self._delta

    def _with_padded_factors(self) -> Self:
        spaces = tuple(batch._with_padded_factors() for batch in self.spaces)
        return replace(self, spaces=spaces, lipschitz=tuple(map(pad_factor, self.lipschitz)))

    def _magnification(self) -> Values:
        pairs = zip(self.spaces, self.lipschitz, strict=True)
        return 1 + sum(constants.sum() * batch._magnification() for batch, constants in pairs)

    def _law(self) -> Increments:
        laws = tuple(jax.vmap(lambda space: space._law())(batch) for batch in self.spaces)
        return _Sum(laws, self.lipschitz)


def _read_constants(lipschitz: Any, count: int) -> list[Values]:
    if not isinstance(lipschitz, list | tuple):
        given = read64(1.0 if lipschitz is None else lipschitz, "lipschitz")
        lipschitz = [given] * count if given.ndim == 0 else list(given)
    if len(lipschitz) != count:
        raise ValueError(f"lipschitz has {len(lipschitz)} entries, but there are {count} spaces")
    constants = [read64(entry, "lipschitz").ravel() for entry in lipschitz]
    for entry in constants:
        check_nonnegative(entry, "lipschitz")
    return constants


def _weigh(sizes: Array, units: Array, constants: Array) -> Array:
    """Each space's size times each of its constants.

    A traced 0 was raised by `pad_factor`, and should still switch off an infinite size. In case it
    had underflowed, a multiple of the unit stands in that exceeds every quantile of such a law.
    """
    sizes, stand_in = sizes[:, None], jax.lax.stop_gradient(_BEYOND_QUANTILES * units[:, None])
    ignored = jnp.isinf(sizes) & (constants < 4 * tiny(constants))
    return times(jnp.where(ignored, stand_in, sizes), constants).ravel()


class _Sum(Increments):
    """The martingale increments of the coordinates, whose log-MGF bounds add."""

    laws: tuple[Increments, ...]
    lipschitz: tuple[Array, ...]

    def _weighted(self, size: Callable[[Increments], Any]) -> Any:
        """The sizes of every coordinate, times its constant."""
        units = [jax.vmap(lambda law: law._unit())(batch) for batch in self.laws]

        def weigh(*batches: Array) -> Array:
            return jnp.concatenate(list(map(_weigh, batches, units, self.lipschitz)))

        return jax.tree.map(weigh, *(jax.vmap(size)(batch) for batch in self.laws))

    def _scales(self, p: Array | int) -> dict[str, Array]:
        scales = self._weighted(lambda law: law._scales(p))
        return {name: norm(each, p if name == "orlicz" else 2) for name, each in scales.items()}

    def _mean_distance(self) -> Array:
        return self._weighted(lambda law: law._mean_distance()).sum()

    def _unit(self) -> Array:
        return self._weighted(lambda law: law._unit()).max()

    def _concentrated(self) -> Increments:
        laws = tuple(jax.vmap(lambda law: law._concentrated())(batch) for batch in self.laws)
        return _Sum(laws, self.lipschitz)

    def _log_mgf(self, lam: Array) -> Array:
        each = jax.vmap(lambda law, constants: jax.vmap(law._log_mgf)(lam * constants).sum())
        totals = [each(*batch).sum() for batch in zip(self.laws, self.lipschitz, strict=True)]
        return jnp.stack(totals).sum()
