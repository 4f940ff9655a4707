"""One search for several problems, whose bounds share their prior."""

import dataclasses
import itertools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.special import logsumexp

from ..bounds import Form, Params, Settings, WithPrior
from ._descent import Descent
from ._params import count
from ._result import Result
from ._search import search_length
from ._task import Task, precision


def has_fixed_prior(task: Task) -> bool:
    return isinstance(task.bound, WithPrior) and not _parts(task.first)[0]


class SharedSearch:
    """Minimizes the mean of the bounds over one prior, and over each problem's other parameters."""

    def __init__(self, tasks: list[Task]) -> None:
        self._tasks, self._options = tasks, tasks[0].options
        name = tasks[0].bound._name()
        self._options.refuse_search(sum(task.settings.memory for task in tasks), name)
        priors, own = zip(*(_parts(task.first) for task in tasks), strict=True)
        if not all(priors):
            raise ValueError(
                f"share_prior needs a prior among the parameters, and {name} has none on these "
                "problems. A tail bound's prior is learnt by jb.tails.fit"
            )
        shapes = [[np.shape(x) for x in jax.tree.leaves(prior)] for prior in priors]
        if any(shape != shapes[0] for shape in shapes):
            other = next(shape for shape in shapes if shape != shapes[0])
            raise ValueError(
                "share_prior needs problems with the same hypotheses, but their priors have the "
                f"shapes {shapes[0]} and {other}"
            )
        if len({getattr(task.problem, "_labels", None) for task in tasks} - {None}) > 1:
            raise ValueError(
                "share_prior needs problems that list the same hypotheses in one order, but their "
                "labels differ: reindex their tables"
            )
        for task, other in itertools.permutations(tasks, 2):
            task.problem._refuse_fit_from(other.problem, "share_prior")
        self._first = {"shared": _common_start(priors), "own": own}
        self.length = max(search_length(t.form, t.first, self._options.steps, False) for t in tasks)

    def tighten(self, bar: Any) -> list[Result]:
        tasks, options, first = self._tasks, self._options, self._first
        dtype = options.dtype_for(count(first))
        with precision(dtype):
            places = [task.placement() for task in tasks]

            def start() -> Params:
                each = [p.params(x, dtype) for p, x in zip(places, _each(first), strict=True)]
                return {"shared": _parts(each[0])[0], "own": tuple(_parts(x)[1] for x in each)}

            form = _Mean(tuple(place.form(dtype) for place in places))
            join = options.mesh is None
            descent = Descent(form, options.optimizer, options.search_key, self.length, join)
            outcome = descent.explore([start], bar)
        candidates = [_each(first)] + [
            [place.fetch(x) for place, x in zip(places, _each(found), strict=True)]
            for found in outcome.found
        ]
        totals = [sum(map(Task.judge, tasks, candidate)) for candidate in candidates]
        best = candidates[int(np.argmin(np.nan_to_num(totals, nan=np.inf, posinf=np.inf)))]
        outcome = dataclasses.replace(outcome, found=[])
        return [task.certify(params, outcome) for task, params in zip(tasks, best, strict=True)]


class _Mean(eqx.Module):
    """The mean of several forms' objectives."""

    forms: tuple[Form, ...]

    def settings(self) -> Settings:
        each = [form.settings() for form in self.forms]
        steps, stochastic = max(x.steps for x in each), any(x.stochastic for x in each)
        return each[0]._replace(steps=steps, stochastic=stochastic, stacked=())

    def objective(self, params: Params, key: Array) -> Array:
        # Problems of one shape go through one loop, so that their bound is compiled once.
        groups: list[tuple[Any, Any, list]] = []
        for member in zip(self.forms, params["own"], strict=True):
            arrays, rest = eqx.partition(member, eqx.is_array)
            leaves, structure = jax.tree.flatten(arrays)
            kind = (structure, [(x.shape, x.dtype) for x in leaves], jax.tree.leaves(rest))
            if not any(kind == other for other, _, _ in groups):
                groups.append((kind, rest, []))
            next(members for other, _, members in groups if other == kind).append(arrays)

        def total(rest: Any, members: list) -> Array:
            def one(arrays: Any) -> Array:
                form, own = eqx.combine(arrays, rest)
                return form.objective(own | params["shared"], key)

            if len(members) == 1:
                return one(members[0])
            return jax.lax.map(one, jax.tree.map(lambda *x: jnp.stack(x), *members)).sum()

        return jnp.stack([total(rest, members) for _, rest, members in groups]).sum() / len(
            self.forms
        )


def _parts(params: Params) -> tuple[dict, dict]:
    """The parameters of the prior, which are named "prior" or "prior_...", and the others."""
    named = params if isinstance(params, dict) else {}
    prior = {k: x for k, x in named.items() if str(k).split("_")[0] == "prior"}
    return prior, {k: x for k, x in named.items() if k not in prior}


def _each(params: Params) -> list[Params]:
    return [own | params["shared"] for own in params["own"]]


def _common_start(priors: tuple[dict, ...]) -> dict:
    """The mixture of the problems' own priors if they are free laws, else the first."""
    if "prior_logits" not in priors[0]:
        return priors[0]
    logits = np.array([prior["prior_logits"] for prior in priors])
    logs = logits - logsumexp(logits, -1, keepdims=True)
    return priors[0] | {"prior_logits": logsumexp(logs, 0) - np.log(len(priors))}
