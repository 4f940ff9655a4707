"""The stages of `certify`'s search: a prior's structure, a learnt prior, and the posterior."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from ..._core import generator_for, seed_for
from ...certificates import certified_value, fixed_nats
from ..certificates._issuing import draws_for
from ..drawing import _monte_carlo
from ..inputs._losses import range_of
from ..laws._coordinates import Coordinates, exact_kl
from ..laws._gaussian import coordinates_of, law_of
from ..laws._prior_grid import Priors, position_of
from ..laws._structured import Gains
from ._descent import Progress, Search
from ._step import point_of, posterior_at
from ._turning import along, better_axes, first_axes, layers_of

# The steps that choose a prior's structure, as a share of those that train the posterior.
_STRUCTURE_STEPS = 0.2


class Candidate(NamedTuple):
    """A posterior, and the grid point of its prior."""

    posterior: Coordinates
    indices: np.ndarray


class Plan(NamedTuple):
    """The priors, and what the search starts from.

    Attributes:
        first: A posterior to go on from.
        weights: The model's own random arrays, to centre the first posterior on.
        gains: The parameters of the prior's structure that are still to be chosen.
    """

    priors: Priors
    first: Candidate | None = None
    weights: Any = None
    gains: Gains | None = None


def train(
    search: Search, plan: Plan, certified: np.ndarray, delta: float, correlated: bool
) -> tuple[Priors, list[Candidate], bool]:
    """The priors, the posteriors worth evaluating, and whether the user interrupted."""
    priors, first, pilot, interrupted = plan.priors, plan.first, None, False
    rows, held_out = np.flatnonzero(certified), np.flatnonzero(~certified)
    informed = priors.supplied or len(held_out) > 0
    if plan.gains is not None:
        seen = held_out if len(held_out) else rows
        priors, pilot, interrupted = _choose_structure(search, priors, plan.gains, seen, delta)
        priors = dataclasses.replace(priors, structures=1) if len(held_out) else priors
    if plan.weights is not None:
        first = Candidate(_around(coordinates_of(priors.centre), plan.weights), priors.origin)
    if not priors.fitted and not interrupted:
        priors, interrupted = _learn_prior(search, priors, held_out)
        first = pilot = None
    # The search is noisy and may end worse than it began, or than an informed prior as it stands.
    candidates = [] if first is None else [first]
    if informed:
        candidates.append(Candidate(priors.at(priors.narrowest), priors.narrowest))
    start = first or pilot or Candidate(priors.at(priors.origin), priors.origin)
    if interrupted:
        return priors, candidates or [start], True
    nats = fixed_nats(search.inequality, len(rows), priors.count, delta)
    warm_up = not informed and pilot is None
    last, interrupted = _train_posterior(search, priors, start, rows, nats, correlated, warm_up)
    return priors, [last, *candidates], interrupted


def _on_grid(found: Progress) -> Candidate:
    indices = found.family.snap(found.point.position, np).astype(int)
    point = found.point._replace(position=position_of(indices))
    return Candidate(posterior_at(point, found.family, np), indices)


def _choose_structure(
    search: Search, priors: Priors, gains: Gains, rows: np.ndarray, delta: float
) -> tuple[Priors, Candidate, bool]:
    """A short search with a diagonal posterior, in which the structure's parameters move too."""
    family, (low, high) = priors.family(), np.array(gains.grids, np.float32).T
    family = dataclasses.replace(
        family, low=np.append(family.low, low), high=np.append(family.high, high), structure=gains
    )
    priors = dataclasses.replace(priors, structures=math.prod(map(int, high - low + 1)))
    origin = np.zeros(len(family.low), np.float32)
    steps = math.ceil(_STRUCTURE_STEPS * search.effort(len(rows)).steps)
    # The user's optimizer may have a schedule for the full number of steps.
    short = dataclasses.replace(search, steps=steps, optimizer=None)
    start = Progress(point_of(family.at(origin, np), family, origin), family)
    nats = fixed_nats(search.inequality, len(rows), priors.count, delta)
    found = short.run("choosing the prior", start, rows, nats, warm_up=not priors.supplied)
    posterior, indices = _on_grid(found)
    position = position_of(indices)
    centre = gains.trimmed(gains(family.centre, position, np), position).on_host(np.float32)
    priors = dataclasses.replace(priors, centre=law_of(centre), structure=gains.describe(position))
    pilot = Candidate(gains.trimmed(posterior, position), indices[: -len(low)])
    return priors, pilot, found.interrupted


def _around(centre: Coordinates, weights: Any) -> Coordinates:
    """The centre's deviations around the nearest weights that the prior allows."""
    pairs = zip(weights, centre.axes, strict=True)
    means = [x if axes is None else axes.project(x.astype(float), np)[0] for x, axes in pairs]
    return centre.replace(means=means).on_host(np.float32)


def _learn_prior(search: Search, priors: Priors, rows: np.ndarray) -> tuple[Priors, bool]:
    family = priors.family()
    start = Progress(point_of(family.centre, family, position_of(priors.origin)), family)
    found = search.run("learning the prior", start, rows, None)
    centre = family.centre.replace(means=posterior_at(found.point, family, np).means)
    fitted = dataclasses.replace(priors, centre=law_of(centre), fitted=not found.interrupted)
    return fitted, found.interrupted


def _train_posterior(
    search: Search,
    priors: Priors,
    start: Candidate,
    rows: np.ndarray,
    nats: float,
    correlated: bool,
    warm_up: bool,
) -> tuple[Candidate, bool]:
    plain, generator = priors.family(), generator_for(search.key, "turning")

    def onto(axes: Any, posterior: Coordinates, position: np.ndarray) -> Progress:
        family = dataclasses.replace(plain, centre=along(plain.centre, axes))
        return Progress(point_of(along(posterior, axes), family, position), family)

    def turn(now: Progress) -> Progress:
        posterior = posterior_at(now.point, now.family, np)
        axes = better_axes(search.apply, search.loss, posterior, search.examples, rows, generator)
        return onto(axes, posterior, now.point.position)

    axes = start.posterior.axes
    if _is_turned(axes, plain.centre.axes):
        correlated = True
    elif correlated:
        axes, _ = first_axes(plain.centre, layers_of(search.examples.sampler))
        correlated = _is_turned(axes, plain.centre.axes)
    first = onto(axes, start.posterior, position_of(start.indices))
    turning = turn if correlated else None
    found = search.run("training", first, rows, nats, turn=turning, warm_up=warm_up)
    return _on_grid(found), found.interrupted


def _is_turned(axes: Any, plain: Any) -> bool:
    def sides(each: Any) -> list:
        return [getattr(x, side, None) for x in each for side in ("inputs", "outputs")]

    return not all(map(np.array_equal, sides(axes), sides(plain)))


def best(
    search: Search,
    priors: Priors,
    candidates: list[Candidate],
    rows: np.ndarray,
    delta: float,
    draws: int | None,
) -> Candidate:
    """The candidate that looks best on draws of its own, which the certificate will not use."""
    if len(candidates) == 1:
        return candidates[0]
    kls = [exact_kl(posterior, priors.at(indices)) for posterior, indices in candidates]
    nats = kls[0] + fixed_nats(search.inequality, len(rows), priors.count, delta)
    plan = draws_for(search.examples, len(rows), nats, delta, draws)
    plan = plan._replace(each=min(4, plan.each))
    seed, values = seed_for(search.key, "choosing"), []
    for (posterior, _), kl in zip(candidates, kls, strict=True):
        task = (search.apply, search.loss, posterior, search.examples, rows, seed)
        value, _ = certified_value(
            search.inequality,
            empirical_risk=_monte_carlo.mean_loss(*task, draws=plan, progress=search.progress),
            loss_range=range_of(search.loss),
            independent_draws=plan.independent(len(rows)),
            n=len(rows),
            kl=kl,
            prior_candidates=priors.count,
            delta=delta,
        )
        values.append(value)
    return candidates[int(np.argmin(values))]
