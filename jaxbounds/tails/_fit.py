"""Drawing one sample of a finite problem, and fitting what a tail bound fixes before the data."""

from collections.abc import Iterable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from .._core import (
    Values,
    cast,
    check_shape,
    eps,
    float64,
    is_floating,
    is_traced,
    one_trace,
    read_count,
    read_key,
    refuse_above,
    replace,
    to_numpy,
)
from ..bounds import (
    BuiltIn,
    Form,
    Params,
    Problem,
    Settings,
    bind,
    call_family,
    form_of,
    steps_within,
)
from ..finite import MAX_DENSE, FiniteProblem
from ..measures import normalize
from ..optimize import tighten
from ._base import ObservedBound, as_rows
from ._marks import sample_marks
from ._problem import ObservedProblem
from ._transductive import AudibertBousquet, Spreads, Transductive, TransductiveBound, nested_nets

_Bound = TypeVar("_Bound", bound=ObservedBound)

# The share of a fitted law that stays uniform when the fit has seen every possible sample.
_LEAST_SMOOTHING = 1e-6


def observe(problem: FiniteProblem, *, key: Array | int) -> ObservedProblem:
    """One run of a learner: a sample, its posterior, a draw from that, and a ghost sample.

    The result's tables of losses are [hypothesis, sample].

    Args:
        problem: a concrete problem from :meth:`FiniteProblem.from_learner`. Its largest scale
            becomes the result's.
        key: a JAX random key or a seed.

    >>> jb.tails.observe(jb.examples.finite("mode-erm"), key=0).losses.shape
    (4, 12)
    """
    if not isinstance(problem, FiniteProblem):
        raise ValueError(f"problem must be a FiniteProblem, but is {problem!r:.60}")
    if is_traced(problem, key):
        raise ValueError("observe cannot run under jit, vmap or grad")
    return _draw_sample(problem._for_certificate(), _generator(key))


@one_trace()
def fit(
    bound: _Bound,
    data: FiniteProblem | ObservedProblem | Iterable[ObservedProblem],
    *,
    draws: int = 64,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    key: Array | int | None = None,
    progress: bool | None = None,
) -> _Bound:
    """The bound, with the arguments that were left out chosen to minimize its mean on `data`.

    Those are its prior, references, level weights, theta and partitions; any that were given are
    kept. A family from ``with_prior`` is learnt, and is the result's ``family``. After a fit on m
    samples, a share 1 / (m + 1) of each free law stays uniform, for what they did not show.

    `data` must be independent of the sample that is then certified: fitting on that sample voids
    the guarantee. The fitted bound refuses what it recognizes from `data`: the same table of
    losses, even shuffled, or a large part of it, unless an independent sample could repeat that;
    and a problem with no losses if it is the same object. It cannot see other kinds of dependence.
    A poor fit only loosens the bound.

    Args:
        bound: a bound of this module.
        data: a :class:`FiniteProblem`, whose law is used, or other samples with the same
            hypotheses, each with the posterior that the learner gave on it.
        draws: how many samples a transductive bound draws from a :class:`FiniteProblem`. The other
            bounds use its law exactly.
        optimizer, steps, key, progress: as in :func:`jaxbounds.tighten`.

    >>> bound = jb.tails.fit(jb.tails.RelativeEntropy(), jb.examples.finite("mode-erm"))
    >>> bound.prior.round(2).tolist()
    [0.39, 0.29, 0.19, 0.13]
    """
    if not isinstance(bound, ObservedBound):
        raise ValueError(f"bound must be one of jb.tails, but is {bound!r:.60}")
    if is_traced(bound, data, key):
        raise ValueError("fit cannot run under jit, vmap or grad")
    draws = read_count(draws, "draws")
    labels, fitted_on, given, samples = bound._labels, bound._fitted_on, [], []
    bare = replace(bound, _labels=None, _fitted_on=())
    if not isinstance(data, FiniteProblem):
        given = _read_samples(data)
        labels = labels or given[0]._labels
        samples = [sample._in_order_of(labels, "the bound or the first") for sample in given]
        found, pilots = _sampled_pilots(bare, samples)
    elif isinstance(bound, TransductiveBound):
        law, rng = data._for_certificate(), _generator(key, stream=1)
        drawn = [_draw_sample(law, rng) for _ in range(draws)]
        found, pilots = _sampled_pilots(bare, drawn)
    else:
        law = data._for_certificate()
        found, pilots = bare, _exact_pilots(bare, law.posterior, law.weights)
    if found._left_out():
        mean = Fit(found)
        best = tighten(mean, pilots, optimizer=optimizer, steps=steps, progress=progress).params
        with float64():
            form, best = cast((_FitForm(mean, pilots), best), np.float64)
            found = replace(found, **to_numpy(form.arguments(best) | {"family": form.family(best)}))
    if found is bare:
        return bound
    tables = [table for sample in samples for table in bound._samples(sample)]
    fitted_on = tuple(sorted(sample_marks(given, tables).union(fitted_on)))
    return replace(found, _labels=labels, _fitted_on=fitted_on)


def _read_samples(data: Any) -> list[ObservedProblem]:
    samples: list = list(data) if isinstance(data, Iterable) else [data]
    if not samples or not all(isinstance(sample, ObservedProblem) for sample in samples):
        raise ValueError("data must be a FiniteProblem, or one or more ObservedProblems")
    return [sample._for_certificate() for sample in samples]


def _generator(key: Array | int | None, stream: int = 0) -> np.random.Generator:
    # `fit` has a stream of its own, so that it never sees the sample of `observe` with its key.
    return np.random.default_rng([stream + 1, *np.asarray(jax.random.key_data(read_key(key)))])


class _Pilots(Problem):
    """The samples to fit on, called pilots, as one form whose arrays have a leading axis."""

    forms: Any
    weights: Values
    # The share of each fitted law that stays uniform, for what no pilot showed.
    smoothing: Values


class Fit(BuiltIn):
    """The mean of a tail bound, as a function of the arguments that were left out of it."""

    bound: ObservedBound


def _draw_sample(problem: FiniteProblem, rng: np.random.Generator) -> ObservedProblem:
    counts, p_z, loss = (problem._need(name) for name in ("counts", "p_z", "loss"))
    scenario = rng.choice(len(counts), p=normalize(problem.weights))
    sample = rng.permutation(np.repeat(np.arange(len(p_z)), counts[scenario].round().astype(int)))
    ghost, posterior = rng.choice(len(p_z), len(sample), p=p_z), problem.posterior[scenario]
    return ObservedProblem(
        posterior,
        loss[:, sample],
        ghost_losses=loss[:, ghost],
        scale=problem._need("scales").max(),
        draw=rng.choice(len(posterior), p=posterior),
    )


def _exact_pilots(bound: ObservedBound, posteriors: np.ndarray, weights: np.ndarray) -> _Pilots:
    """Pilots for a subgaussian bound, whose best arguments depend on the posteriors alone."""
    form = bind(bound, ObservedProblem(posteriors[0], n=1, scale=1))
    ones = np.ones_like(weights)
    problem = replace(form.problem, posterior=posteriors, n=ones, scale=ones)
    return _Pilots(replace(form, bound=None, problem=problem), weights, np.array(_LEAST_SMOOTHING))


def _sampled_pilots(bound: _Bound, samples: list[ObservedProblem]) -> tuple[_Bound, _Pilots]:
    """Pilots of equal weight, and the bound with the partitions that suit them if it needs some."""
    size, weights = len(samples[0].posterior), np.full(len(samples), 1 / len(samples))
    for sample in samples:
        check_shape(sample.posterior, (size,), "each posterior in data", "that of the first")
    posteriors = np.stack([sample.posterior for sample in samples])
    smoothing = np.array(1 / (len(samples) + 1))
    if not isinstance(bound, TransductiveBound):
        return bound, replace(_exact_pilots(bound, posteriors, weights), smoothing=smoothing)

    if isinstance(bound, Transductive):
        entries, hint = len(samples) * bound.levels * size**2, "use fewer samples or levels"
        refuse_above(entries, MAX_DENSE, "the entries of all samples' couplings", hint)
    if isinstance(bound, AudibertBousquet) and bound.representatives is None:
        bound = replace(bound, representatives=_partitions(bound, samples, posteriors))

    def stripped(sample: ObservedProblem) -> Form:
        problem = ObservedProblem(sample.posterior, n=sample.n)
        return replace(bind(bound, sample), bound=None, problem=problem)

    forms = jax.tree.map(lambda *leaves: np.stack(leaves), *map(stripped, samples))
    return bound, _Pilots(forms, weights, smoothing)


def _partitions(bound: AudibertBousquet, samples: list, posteriors: np.ndarray) -> np.ndarray:
    """Nets under the mean spread, around the hypothesis that is nearest to the posteriors."""
    spreads = [Spreads(sample, bound.sharp and bound.paired) for sample in samples]

    def distances_from(w: Any) -> np.ndarray:
        return np.sum([each.to(np.full(posteriors.shape[1], w)) for each in spreads], 0)

    likeliest = np.argsort(-posteriors.sum(0), kind="stable")[:64]
    root = min(likeliest, key=lambda w: posteriors.sum(0) @ distances_from(w))
    return nested_nets(distances_from, root, bound.levels)


@form_of(Fit, _Pilots)
class _FitForm(Form[Fit, _Pilots]):
    def _each(self, bound: ObservedBound, call: Any, *batched: Any) -> Any:
        def one(form: Form, *rest: Any) -> Any:
            return call(replace(form, bound=bound), *rest)

        return eqx.filter_vmap(one)(self.problem.forms, *batched)

    def _average(self, values: Array) -> Array:
        return jnp.tensordot(self.problem.weights, values, 1)

    def init(self) -> Params:
        given, logits, free = self.bound.bound, {}, None
        bound = replace(given, family=None)
        for name in given._left_out():
            if name == given._prior_name and given.family is not None:
                logits[name] = jax.tree.leaves(eqx.filter(given.family, is_floating))
                continue
            if name == "references":
                # Their guess is the mean of these very couplings.
                free = self._each(bound, lambda form: form.init())
                guess = self._average(self._each(bound, lambda f, p: f.couplings(p), free))
            else:
                guess = self._average(self._each(bound, lambda f, name=name: f.guess(name)))
            if name == "theta":
                logits[name] = jax.scipy.special.logit(guess)
            else:
                logits[name] = jnp.log(guess + 1e-3 / guess.size)
            bound = replace(bound, **self.arguments({"fixed": logits}))
        return {"fixed": logits, "free": free or self._each(bound, lambda form: form.init())}

    def family(self, params: Params) -> Any:
        """The bound's family, with the parameters that are learnt."""
        bound = self.bound.bound
        if bound.family is None:
            return None
        arrays, rest = eqx.partition(bound.family, is_floating)
        learnt = jax.tree.structure(arrays).unflatten(params["fixed"][bound._prior_name])
        return eqx.combine(learnt, rest)

    def arguments(self, params: Params) -> dict[str, Array]:
        """The bound's arguments, from their logits."""

        def argument(name: str, logits: Array) -> Array:
            if name == "theta":
                return jnp.clip(jax.nn.sigmoid(logits), eps(logits), 1 - eps(logits))
            if name == self.bound.bound._prior_name and (family := self.family(params)) is not None:
                return jax.nn.softmax(jnp.asarray(call_family(family)[0]))
            law = jax.nn.softmax(as_rows(logits))
            # No divergence is taken from a chain's end, so it may have zeros.
            ends_chain = name == "prior" and isinstance(self.bound.bound, Transductive)
            share = 0 if ends_chain else self.problem.smoothing
            return ((1 - share) * law + share / law.shape[-1]).reshape(logits.shape)

        return {name: argument(name, logits) for name, logits in params["fixed"].items()}

    def settings(self) -> Settings:
        work = sum(leaf.size for leaf in jax.tree.leaves(self.problem.forms))
        steps = steps_within(work * getattr(self.bound.bound, "levels", 1), 300, 2e7, 30)
        return super().settings()._replace(steps=steps, shards=False)

    def __call__(self, params: Params) -> Array:
        bound = replace(self.bound.bound, **self.arguments(params), family=None)
        return self._average(self._each(bound, lambda f, p: f.mean_value(p), params["free"]))
