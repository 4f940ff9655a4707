"""`SelfNormalizedChain` and `WeightInformation` on a training problem: chains on the weights.

In the prior's standard coordinates a run's weights are x. Level k *looks* at them through noise:
it sees s_k x + B(s_k), for a Brownian motion B and a precision s_k on each axis that rises with k.
Its network is built from that look alone. With r_k the look's density over its prior density, h_k
the change in the losses from the network before it, and fixed slopes t_k::

    E gap  <=  E [ R + sum_k (log r_k / (n t_k) + t_k (V_S + 2 V)(h_k) / 6) / (1 - n / N) ]

R pays for the step from the finest network to the weights. docs/proofs.md has the proof.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array

from .._core import (
    as_key,
    bisect,
    block_size,
    cast,
    eps,
    matmul,
    refuse_memory,
    replace,
    round_up,
    tiny,
    to_numpy,
    tracing,
)
from ..bounds import Params, SelfNormalizedChain, Settings, form_of
from ..descent import is_stepwise
from ..gaussian import Normal, read_normal
from ..measures import or_one
from ..montecarlo import Opaque, Report, Words, below, origin_of, take, words
from ._bounds import WeightInformation
from ._frame import (
    FactoredCovariance,
    Shapes,
    blocks_of,
    fitted_frame,
    is_dense,
    rotation,
    sensitivities,
    times,
    transposed,
    unflattened,
)
from ._problem import TrainingProblem
from ._runs import Runs, RunsForm
from ._setup import FIT_SEED, map_rows
from ._simulate import LOOP_COST

# R may be this share of the bound, and of what R would be with no level.
_LAST_STEP = 0.05
# The runs that fit aim this much lower, since those that report differ from them.
_AIM = 0.9 * _LAST_STEP
# How sharply an axis stops being looked at, once it matters less than a level's noise.
_SHARPNESS = 8
# No look is so precise that rounding would take its noise, or so coarse that it is no number.
_LEAST_PRECISION, _MOST_PRECISION = 1e-12, 1e10
# The number of the random word that gives a run's looks. No trial takes it.
_LOOKS_WORD = 16
# The runs that choose the slopes, and the most times that they make the looks finer.
_JUDGES, _REFINEMENTS = 96, 12
# The runs and the rows in a step of the search, and those for a convolution or many weights.
_BATCH, _SMALL_BATCH, _MANY_WEIGHTS = (8, 512), (2, 256), 2**14
# The steps of a search. It may always take so many multiplications.
_LEAST_STEPS, _MOST_STEPS, _FREE_WORK = 60, 300, 2**37


class _Looks(NamedTuple):
    """What the parameters say of the prior and the levels, from the coarsest level on."""

    encode: Callable[[Array], Array]
    decode: Callable[[Array], Array]
    # Each axis' part [D] of the loss' variance, to first order, and its precisions [K, D].
    sensitivities: Array
    precisions: Array


class _Settled(NamedTuple):
    """Changes to some parameters, about the value that they give, and whether R has its share."""

    changes: Params
    value: float
    is_fine: bool


@form_of(SelfNormalizedChain, TrainingProblem)
@form_of(WeightInformation, TrainingProblem)
class ChainForm(RunsForm[SelfNormalizedChain | WeightInformation]):
    # The shapes of the learner's weights.
    like: Opaque = eqx.field(static=True)
    # Whether the loss has no slope in the weights, as the 0-1 loss has none.
    flat: bool = eqx.field(static=True)
    # The numbers that the loss computes on one row.
    footprint: int = eqx.field(static=True)
    # Whether it holds a convolution. That is slow on a batch of filters, so networks take turns.
    convolves: bool = eqx.field(static=True)
    given_prior: Normal | None

    reads: ClassVar = ("losses", "trained", "weights")

    def __init__(self, bound: Any, problem: TrainingProblem) -> None:
        self.bound, self.problem, self.fitting, self.given_prior = bound, problem, None, None
        RunsForm.__check_init__(self)
        if not problem._weight_count:
            raise ValueError(
                "this bound follows the weights, so it needs a JAX learner that returns them. "
                "Wasserstein() takes any learner"
            )
        setup, law = problem._setup, problem._job.law
        with setup.flags():
            self.like = Opaque(like := problem._model_like)
            given = jax.ShapeDtypeStruct((problem._weight_count,), jnp.result_type(float))

            def loss(vector: Array, example: Any) -> Array:
                return setup.loss_of(self._model(vector), example)

            self.flat = not _has_slope(loss, given, law.example())
            traced = tracing.trace(
                lambda x, row: setup.loss_of(setup.model_of(eqx.combine(x, like)), row),
                eqx.filter(like, lambda x: isinstance(x, jax.ShapeDtypeStruct)),
                law.example(),
            )
        self.footprint, self.convolves = traced.footprint, traced.convolves
        needed = 8 * given.size * (2 * self.fitting_count() + 3 * self._sketches + 16 * self.levels)
        refuse_memory(needed, f"a chain on {given.size:,} weights", "use Wasserstein()")

    @property
    def levels(self) -> int:
        return getattr(self.bound, "levels", 1)

    @property
    def count(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def shapes(self) -> Shapes:
        return blocks_of(self.like.value)

    def given(self, logits: Any, normal: Any) -> Self:
        # An array that is shaped like the weights stands for their vector.
        normal = normal and tuple(x.ravel() if x.size == self.count else x for x in normal)
        return replace(self, given_prior=read_normal(normal, self.count, definite=True))

    def block(self) -> int:
        rows = min(self.rows, self.problem._setup.rows_at_once)
        entries = (self.levels + 1) * (rows * self.footprint + 8 * self.count)
        return 1 if self.convolves else block_size(4 * entries, on_cpu=2**26)

    def axis_runs(self, runs: Runs) -> int:
        return super().axis_runs(runs) if is_dense(self.shapes) else 0

    def _model(self, vector: Array) -> Any:
        return self.problem._setup.model_of(unflattened(vector, self.like.value))

    def _in_own_dtype(self) -> contextlib.AbstractContextManager:
        """The user's code runs under the flag that the problem was built under."""
        return contextlib.nullcontext() if self.problem._wide else jax.enable_x64(False)

    def _losses(self, networks: Array, rows: Any) -> Array:
        """The losses [K + 1, rows]. Any fixed function of a look will do, so faults are mended."""
        setup, dtype = self.problem._setup, networks.dtype
        networks = networks if setup.wide else networks.astype(np.float32)
        networks = jax.lax.stop_gradient(networks) if self.flat else networks
        with self._in_own_dtype():

            def losses(vector: Array) -> Array:
                loss = functools.partial(setup.loss_of, self._model(vector))
                return map_rows(loss, rows, setup.rows_at_once)

            found = map_rows(losses, networks, 1 if self.convolves else len(networks))
        found = jnp.where(jnp.isfinite(found), found, 0).astype(dtype)
        low, high = setup.loss_range or (-math.inf, math.inf)
        return jnp.clip(found, *(end - origin_of(setup.loss_range) for end in (low, high)))

    @property
    def _sketches(self) -> int:
        return max(256, 4 * self.count) if is_dense(self.shapes) else 128

    def _gradients(self, weights: Array) -> Array:
        """Vectors whose second moment is the covariance, over the rows, of the loss' gradient.

        Each is the gradient, at some run's weights, of a few rows' losses less as many others'. If
        the loss has no slope the objective stands in for it, and else all weights count alike.
        """
        setup, rows = self.problem._setup, self.problem._job.law.rows
        function = setup.objective_of if self.flat else setup.loss_of
        each, key = 4 if is_dense(self.shapes) else 64, as_key(FIT_SEED)
        if function is None:
            return jax.random.normal(key, (self._sketches, self.count), weights.dtype)
        places = np.random.default_rng(0).integers(self.rows, size=(self._sketches, each))
        runs = np.arange(self._sketches) % len(weights)

        def contrast(vector: Array, places: Array) -> Array:
            model = self._model(vector)
            losses = jax.vmap(function, (None, 0))(model, take(rows, places))
            return losses[::2].sum() - losses[1::2].sum()

        own = weights if setup.wide else weights.astype(np.float32)
        size = block_size(4 * (each * self.footprint + 2 * self.count), on_cpu=2**25)
        size = 1 if self.convolves else size
        with self._in_own_dtype():
            given = runs.astype(np.int32), places.astype(np.int32)
            found = map_rows(lambda x: jax.grad(contrast)(own[x[0]], x[1]), given, size)
        return jnp.where(jnp.isfinite(found), found, 0).astype(weights.dtype) / math.sqrt(each)

    def init(self) -> Params:
        runs, shapes = self.fitting_runs(), self.shapes
        weights, zeros = runs["weights"], jnp.zeros_like(runs["weights"][0])
        gradients = self._gradients(weights)
        if self.given_prior is None:
            frame = fitted_frame(weights, self.axis_runs(runs), gradients, shapes)
            params = {"shifts": zeros, "log_deviations": zeros}
        else:
            prior = cast(self.given_prior, zeros.dtype)
            root = prior.factor()
            gradients = gradients * root if root.ndim == 1 else matmul(gradients, root)
            encoder = rotation(gradients, shapes)
            logs = sensitivities(gradients, transposed(encoder), 1.0, shapes) - _log_size(prior)
            frame, params = {"encoder": encoder, "log_sensitivities": logs}, {}
        losses = runs["losses"]
        frame["unit"] = or_one(jnp.abs(losses - losses[0]).mean())
        levels = jnp.zeros(self.levels, zeros.dtype)
        params |= {"frame": frame, "log_attention": zeros, "log_gains": levels[1:]}
        params |= self._first_schedule(self._log_sensitivities(params))
        params["log_slopes"] = levels
        held = jax.tree.map(lambda x: x[-self._batch[0] :], runs)
        found = self._on_rows(params, held, as_key(FIT_SEED))
        return params | {"log_slopes": self._log_slopes(found, jnp)}

    def _first_schedule(self, logs: Array) -> Params:
        """Noise at which the variance that the looks leave falls by one factor at each level."""
        # R follows the root of that variance, and a search can afford to go a little further.
        last = 2 * math.log(_AIM)
        goals = jax.nn.logsumexp(logs) + last * (np.arange(self.levels, 0, -1) / self.levels)
        goals = goals.astype(logs.dtype)

        def leaves_more(noise: Array) -> Array:
            return jax.nn.logsumexp(jnp.minimum(logs, noise[:, None]), 1) > goals

        least, most = goals - math.log(len(logs)), jnp.full_like(goals, logs.max())
        noises = bisect(leaves_more, unsafe=least, safe=most, steps=20)
        return {"log_noise": noises[0], "log_spacings": jnp.log(jnp.diff(noises))}

    def _log_sensitivities(self, params: Params) -> Array:
        logs = params["frame"]["log_sensitivities"] + params["log_attention"]
        if self.given_prior is None:
            return logs + 2 * params["log_deviations"]
        return logs + _log_size(cast(self.given_prior, logs.dtype))

    def looks(self, params: Params) -> _Looks:
        frame, shapes, logs = params["frame"], self.shapes, self._log_sensitivities(params)
        if self.given_prior is None:
            stretch = jnp.exp(params["log_deviations"])

            def encode(weights: Array) -> Array:
                along = times(weights - frame["mean"], frame["encoder"], shapes)
                return (along / frame["deviations"] - params["shifts"]) / stretch

            def decode(points: Array) -> Array:
                along = (points * stretch + params["shifts"]) * frame["deviations"]
                return frame["mean"] + times(along, frame["decoder"], shapes)
        else:
            prior = cast(self.given_prior, logs.dtype)
            root = prior.factor()

            def encode(weights: Array) -> Array:
                x = weights - prior.mean
                x = x / root if root.ndim == 1 else solve_triangular(root, x, lower=True)
                return times(x, frame["encoder"], shapes)

            def decode(points: Array) -> Array:
                moved = times(points, transposed(frame["encoder"]), shapes)
                return prior.mean + (moved * root if root.ndim == 1 else matmul(moved, root.T))

        # Reverse water-filling: a level leaves the same variance on each axis that has more.
        spacings = jnp.cumsum(jnp.exp(params["log_spacings"]))
        noises = params["log_noise"] + jnp.append(spacings[::-1], 0)
        nats = jax.nn.softplus(_SHARPNESS * (logs - noises[:, None])) / _SHARPNESS
        precisions = jnp.expm1(jnp.minimum(nats, math.log(_MOST_PRECISION)))
        return _Looks(encode, decode, jax.nn.softmax(logs), precisions)

    def of_run(
        self, params: Params, run: Runs, seed: Words, chosen: Any = None
    ) -> dict[str, Array]:
        """With `chosen`, the means over the rows are estimated from those at these places."""
        looks, n = self.looks(params), self.problem.n
        point = looks.encode(run["weights"])
        steps = jnp.maximum(jnp.diff(looks.precisions, axis=0, prepend=0), _LEAST_PRECISION)
        key = as_key(words(seed, run["number"], jnp.uint32(_LOOKS_WORD)))
        motion = jnp.cumsum(jnp.sqrt(steps) * jax.random.normal(key, steps.shape, steps.dtype), 0)
        precisions = jnp.cumsum(steps, 0)
        # log r is the divergence `nats`, plus a part `luck` whose mean over the noise is 0.
        nats = (jnp.log1p(precisions) + precisions * (point**2 - 1) / (1 + precisions)).sum(1) / 2
        nats = jnp.maximum(nats, 0) + 8 * eps(nats) * jnp.log1p(precisions).sum(1)
        luck = ((2 * point * motion - motion**2 + precisions) / (1 + precisions)).sum(1) / 2
        # Without its gain, this is the prior's mean of the weights, given the look.
        points = (precisions * point + motion) / (1 + precisions)
        gains = jnp.exp(jnp.append(params["log_gains"][::-1], 0))
        points = jnp.pad(points * gains[:, None], ((1, 0), (0, 0)))

        rows, own = self.problem._job.law.rows, (run["losses"], run["trained"])
        rows, (own, trained) = (rows, own) if chosen is None else take((rows, own), chosen)
        unit = jnp.abs(params["frame"]["unit"])
        losses = self._losses(looks.decode(points), rows)
        inside, outside = trained * self.rows / n, (1 - trained) * self.rows / (self.rows - n)
        last, alone = (((inside + outside) * jnp.abs(own - losses[k])).mean() for k in (-1, 0))
        changes = jnp.diff(losses, axis=0) if self.has_centre else losses[1:]
        changes = (changes - changes.mean(1, keepdims=True)) / unit
        spreads = ((2 + inside) * changes**2).mean(1) + tiny(changes) / eps(changes)
        if self.flat:
            # A step function changes on a share of the rows that grows as the distance moved.
            moves = jnp.diff(jnp.vstack([points, point]), axis=0)
            distances = jnp.sqrt(matmul(moves**2, looks.sensitivities) + _LEAST_PRECISION**2)
            growth = distances / jax.lax.stop_gradient(distances)
            last, spreads = last * growth[-1], spreads * (growth[:-1] if self.has_centre else 1)
            # The runs that choose a slope may see no change where a later run has one.
            flip = self.width / unit if math.isfinite(self.width) else 1
            spreads += 3 * flip**2 / (_JUDGES * self.rows)

        nats, spreads, slopes = nats[::-1], spreads[::-1], jnp.exp(params["log_slopes"])
        factor = unit / (1 - n / self.rows)
        shares = jnp.append(last, factor * (nats / (n * slopes) + slopes * spreads / 6))
        found = {"shares": shares, "nats": nats, "spreads": spreads, "last": last, "alone": alone}
        luck = factor * (luck[::-1] / (n * slopes)).sum()
        return found | {"term": round_up(shares.sum(), 1024), "luck": luck}

    @property
    def has_centre(self) -> bool:
        """Whether the coarsest level starts from the prior's mean, and not from a loss of 0."""
        return isinstance(self.bound, SelfNormalizedChain)

    def _log_slopes(self, found: dict, xp: Any) -> Any:
        # The floors keep the slope of a level that holds nothing finite.
        nats, spreads = (found[name].mean(0) for name in ("nats", "spreads"))
        return xp.log(6 * xp.maximum(nats, 0.01) / self.problem.n / xp.maximum(spreads, 1e-12)) / 2

    @property
    def _batch(self) -> tuple[int, int]:
        """The runs and the rows of a step of the search."""
        runs, rows = _SMALL_BATCH if self.convolves or self.count > _MANY_WEIGHTS else _BATCH
        return runs, min(rows, self.rows)

    def _on_rows(self, params: Params, runs: Runs, key: Array) -> dict[str, Array]:
        """`of_run` for a few runs, on a sample of the rows."""
        seed = jnp.resize(jax.random.key_data(key), (2,))
        bits = words(seed, 2**31 - 1, jnp.arange(self._batch[1]))
        chosen = below(bits, self.rows) if len(bits) < self.rows else None
        most = 1 if self.convolves else self._batch[0]
        return map_rows(lambda run: self.of_run(params, run, seed, chosen), runs, most)

    def objective(self, params: Params, key: Array) -> Array:
        found = self._on_rows(params, self.batch(key, self._batch[0]), key)
        value, last, alone = (found[name].mean() for name in ("term", "last", "alone"))
        # The value is raised where R is above its share.
        allowed = or_one(_AIM * jax.lax.stop_gradient(jnp.minimum(alone, value)))
        return value * (1 + 4 * jnp.log(jnp.maximum(last / allowed, 1)) ** 2)

    def score(self, params: Params, key: Array) -> float:
        return self._settled(params).value

    def settle(self, params: Params, key: Array) -> Params:
        if not (found := self._settled(params)).is_fine:
            warnings.warn(
                "no level comes near the learner's own losses, so the step from the finest one, "
                "result.shares()[0], is over its usual share of this bound. It is still true",
                stacklevel=2,
            )
        return params | found.changes

    def _settled(self, params: Params) -> _Settled:
        """Looks that are fine enough for R to have its stated share, and the best slopes there.

        If none are, it takes those with the least value.
        """
        # The large arrays are put on the device once.
        placed, runs, tried = cast(params, np.float64), self.held_runs(_JUDGES), []
        noise, unit = to_numpy((params["log_noise"], params["frame"]["unit"]))
        n, factor = self.problem.n, abs(unit) / (1 - self.problem.n / self.rows)
        for _ in range(_REFINEMENTS):
            found = self.measured(placed | {"log_noise": jnp.asarray(noise)}, runs, FIT_SEED)
            nats, spreads, last = (found[x].mean(0) for x in ("nats", "spreads", "last"))
            value = last + factor * np.sqrt(2 * nats * spreads / (3 * n)).sum()
            changes = {"log_noise": np.asarray(noise), "log_slopes": self._log_slopes(found, np)}
            if not np.isfinite([value, *changes["log_slopes"]]).all():
                break
            allowed = _AIM * min(found["alone"].mean(), value)
            tried.append(_Settled(changes, float(value), last <= allowed))
            if last <= allowed:
                return tried[-1]
            noise = noise - min(2 * np.log(last / max(allowed, 1e-3 * last)) + 0.1, 4)
        return min(tried, key=lambda x: x.value, default=_Settled({}, math.inf, True))

    def report(self, params: Params, key: Array, pilot: bool = False) -> Report:
        terms, means = self.reported(params, key)
        n, unit, logs = self.problem.n, *to_numpy((params["frame"]["unit"], params["log_slopes"]))
        added = abs(unit) * np.exp(-logs).sum() / (n * (1 - n / self.rows))
        ceiling = ((1 + self.has_centre) * self.width + added) * (1 + 1e-12)
        parts = {name: means[name] for name in ("shares", "nats")}
        return Report(terms, float(ceiling), self.jump, 0.0, self.problem._loss_width, parts)

    def prior(self, params: Params) -> tuple[Any, Any]:
        if self.given_prior is not None:
            return tuple(self.given_prior)
        frame, looks = params["frame"], self.looks(params)
        mean = looks.decode(jnp.zeros_like(params["shifts"]))
        deviations = frame["deviations"] * jnp.exp(params["log_deviations"])
        if not is_dense(self.shapes):
            return mean, FactoredCovariance(deviations, frame["decoder"], self.shapes)
        root = times(jnp.diag(deviations), frame["decoder"], self.shapes)
        return mean, matmul(root.T, root)

    def settings(self) -> Settings:
        problem, setup = self.problem, self.problem._setup
        step = 3 * math.prod(self._batch) * (self.levels + 1) * (self.count + 8 * self.footprint)
        step *= LOOP_COST if is_stepwise(self.convolves) else 1
        # The search takes about as long as the runs that report.
        work = max(_FREE_WORK, 3 * problem.runs * setup.steps * setup.sizes.work)
        steps = int(np.clip(work // step, _LEAST_STEPS, _MOST_STEPS))
        rates = {"shifts": 0.03, "log_deviations": 0.1, "log_attention": 0.3, "log_gains": 0.1}
        length = int(np.clip(_FREE_WORK // 8 // step, 1, 20))
        chosen = {"steps": steps, "rates": rates | {"prior": 0.5}, "block_length": length}
        return super().settings()._replace(narrow=not setup.wide, **chosen)


def _has_slope(function: Callable, *arguments: Any) -> bool:
    try:
        return any(tracing.trace(jax.grad(function), *arguments).live().arguments)
    except (ValueError, NotImplementedError):
        # A while loop or a callback has no gradient.
        return False


def _log_size(prior: Normal) -> Array:
    variances = prior.covariance if prior.covariance.ndim == 1 else jnp.diagonal(prior.covariance)
    return jnp.log(variances).mean()
