"""One data set, one run, and a steered twin for each number of certified rows."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    compiled,
    generator_for,
    is_traced,
    one_trace,
    or_inf,
    outside_mesh,
    progress_bar,
    read_count,
    read_delta,
    read_flag,
    read_key,
    read_range,
    to_numpy,
    under_trace,
)
from ..descent import (
    KNOTS,
    GradientDescent,
    Omissions,
    Runner,
    check_first_weights,
    fit_gains,
    read_rows,
    seeds_of,
    smooth_run,
    steered,
    training_seeds,
    try_out,
)
from ..measures import unchecked_kl_inverse
from ..montecarlo import Opaque, check_function, excess, one_number, read_law, take
from ._holdout import holdout
from ._independence import Copies, check_unscaled, features_of
from ._inequalities import confidence_nats
from ._run_record import RunCertificate, Twin, excess_losses, kept_rows

# The shares of the rows that are tried by default. Few rows pay more for confidence, and many leave
# the twin too little to learn from.
_SHARES = (1 / 8, 1 / 4, 1 / 2)


@one_trace()
def certify_run(
    learner: GradientDescent | Sequence[GradientDescent],
    data: Any,
    *,
    loss: Callable[[Any, Any], Any],
    loss_range: tuple[float, float],
    delta: float = 0.05,
    key: Array | int | None = None,
    certified: int | Sequence[int] | None = None,
    gain_steps: int = 0,
    comparisons: bool = True,
    copies: Copies = None,
    pretrained: bool = False,
    progress: bool | None = None,
) -> RunCertificate:
    """Train on all the rows, and bound the risk of the weights ``learner.train(data, key=key)``.

    The key chooses m rows. A twin of the run never sees them, shares its noise, and is pushed at
    each step so that it ends at the same weights. L is the log ratio that the pushes cost. For a
    loss in [0, 1], with probability 1 - delta over the data and the noise::

        kl(mean loss on the m rows, risk)  <=  max(0, L + log(2 sqrt(m) choices / delta)) / m

    `choices` counts the values of m and the learners. The learner, with its settings and all that
    its functions close over, must be fixed without these rows. To try k keys, pass ``delta / k``.

    Args:
        learner: a :class:`~jaxbounds.learners.GradientDescent` with noise. Of a list of them, fixed
            beforehand, all are run and the best is kept.
        data: an array, or a tuple or dict of arrays, whose rows are independent examples.
        loss: ``loss(weights, example)``, a number.
        loss_range: the least and the greatest loss on any example.
        delta: the probability that the bound fails.
        key: it fixes the first weights, the batches, the noise and the certified rows. By default
            it is 0, but a learner with `noise_multiplier` then draws the first three from the
            operating system, and the record does not keep them.
        certified: m, or several values to choose among. By default an eighth, a quarter and a
            half of the rows. Each has a twin, which takes about as long as training.
        gain_steps: the steps of a search for gains, on other noise. Each takes about five times as
            long as a run with its twins. With 0 a difference is spread evenly over the steps left.
        comparisons: whether to run two more twins, for the least m: one that follows the whole
            path, and one that is not steered and so has a hold-out bound.
        copies: what rows are that repeat the features or the index of others, if over 1% do:
            ``"independent"`` draws, or copies to ``"merge"``. Then the run is on the first of each.
        pretrained: your word that weights which `init` does not draw from its key were made
            without these rows. Otherwise they are refused, unless they are constant.
        progress: whether to show a progress bar. By default one appears after five seconds.

    Example:
        >>> import optax
        >>> x = np.random.default_rng(0).normal(size=(3000, 2))
        >>> learner = jb.learners.GradientDescent(
        ...     lambda key: jnp.zeros(2),
        ...     lambda w, row: optax.sigmoid_binary_cross_entropy(w @ row[0], row[1]),
        ...     optimizer=optax.sgd(1.0), steps=100, batch_size=100, noise=0.02,
        ... )
        >>> cert = jb.pacbayes.certify_run(
        ...     learner, (x, x[:, 0] > 0), loss=lambda w, row: (w @ row[0] > 0) != row[1],
        ...     loss_range=(0, 1), key=0,
        ... )
        >>> cert.weights.shape, cert.value < 0.06
        ((2,), True)
    """
    learners: list[Any] = list(learner) if isinstance(learner, list | tuple) else [learner]
    for each in learners or [None]:
        _check_learner(each)
    span, delta = _read_loss(loss, loss_range), read_delta(delta)
    gain_steps, rows = read_count(gain_steps, "gain_steps", 0), read_rows(data)
    pretrained, kept = read_flag(pretrained, "pretrained"), kept_rows(data, rows, copies)
    check_unscaled(features_of(rows, data))
    if len(kept) < len(jax.tree.leaves(rows)[0]):
        rows = jax.tree.map(lambda x: x[kept], rows)
    sizes, order = _read_sizes(certified, len(kept)), _order(key, len(kept))
    job = _Job(
        loss, span, delta, key, sizes, order, kept, copies, pretrained, len(learners), progress
    )
    with outside_mesh():
        runners = [Runner(each, rows, loss) for each in learners]
        for runner in runners:
            runner.check_memory(len(sizes) + bool(comparisons) * (2 - runner.learner.whole_path))
            if not pretrained:
                check_first_weights(runner.learner)
        found = (job.certify(x, i, gain_steps, bool(comparisons)) for i, x in enumerate(runners))
        return min(found, key=lambda cert: cert.value)


@dataclasses.dataclass(frozen=True)
class _Job:
    loss: Callable
    span: tuple[float, float]
    delta: float
    key: Any
    sizes: list[int]
    # Each twin leaves out a stretch of this order. `kept` holds the rows' places in the data.
    order: np.ndarray
    kept: np.ndarray
    copies: Copies
    pretrained: bool
    settings: int
    progress: bool | None

    def certify(self, runner: Runner, index: int, gain_steps: int, compare: bool) -> RunCertificate:
        learner, sizes, seeds = runner.learner, self.sizes, training_seeds(runner.learner, self.key)
        ranks = np.argsort(self.order).astype(np.int32)
        # The gains may see the data, the first weights and the batches, but not the run's noise.
        other_noise = np.concatenate([seeds[0, :2], seeds_of(self.key, "gains")[0, 2:]])
        twins = _omissions(sizes, runner.n)
        gains = list(fit_gains(runner, other_noise, (twins, ranks), gain_steps, self.progress))
        if compare:
            noisy = to_numpy(learner._schedule) > 0
            gains += [*([] if learner.whole_path else [1.0 * noisy]), 0.0 * noisy]
        # The comparisons leave out the same rows as the first twin.
        like = np.r_[: len(sizes), [0] * (len(gains) - len(sizes))].astype(int)
        twins = jax.tree.map(lambda x: x[like], twins)._replace(schedule=np.arange(len(like)))
        left_out = [self.order[low:high] for low, high in zip(twins.low, twins.high, strict=True)]
        with progress_bar(learner.steps, f"training, with {len(like)} twins", self.progress) as bar:
            ended = runner.go(seeds, (twins, ranks, np.stack(gains)), bar)
        weights = runner.model(seeds[0], jax.tree.map(lambda x: x[0], ended.weights))
        losses = self.losses(runner, weights, np.arange(runner.n))
        paths = zip(left_out, ended.log_ratio[0], ended.divergence[0], strict=True)
        found = [Twin.of(losses[rows], self.span, ratio, mean) for rows, ratio, mean in paths]
        extras: dict[str, Any] = {}
        if compare:
            other = runner.model(seeds[0], jax.tree.map(lambda x: x[0, -1], ended.twins))
            unseen = self.span[0] + self.losses(runner, other, left_out[0])
            # The best of several learners is chosen on these same rows.
            delta = self.delta / self.settings
            extras = {
                "holdout": holdout(unseen, delta=delta, low=self.span[0], high=self.span[1]),
                "_holdout_weights": other,
                "_holdout_rows": np.sort(self.kept[left_out[0]]),
                "_whole_path": None if learner.whole_path else found[-2],
            }
        return RunCertificate.of(
            found[: len(self.sizes)],
            left_out=[self.kept[rows] for rows in left_out],
            rows=runner.n,
            gains=gains,
            delta=self.delta,
            loss_range=self.span,
            settings=self.settings,
            setting=index,
            steered=not learner.whole_path,
            copies=self.copies,
            pretrained=self.pretrained,
            _weights=weights,
            _loss=Opaque(self.loss),
            **extras,
        )

    def losses(self, runner: Runner, weights: Any, places: np.ndarray) -> np.ndarray:
        return excess_losses(self.loss, self.span, weights, runner.rows, places)


def run_objective(
    learner: GradientDescent,
    data: Any,
    *,
    loss: Callable[[Any, Any], Any],
    loss_range: tuple[float, float],
    delta: float = 0.05,
    key: Array | int = 0,
    certified: int | None = None,
) -> Array:
    """The smooth part of :func:`certify_run`'s value, to tune on rows that are never certified.

    It is that value for one number of certified rows, by default an eighth, with L's mean part,
    ``sum push^2 / (2 noise^2)``, in place of L. It is no bound. It can be differentiated in the
    noise and in all that the learner closes over, such as a step size, so build the learner inside
    the function that you differentiate. Give it a smooth `loss`: a 0-1 loss has no gradient. A run
    that `certify_run` would find faulty gives +inf. The key may be traced.

    Example:
        >>> import optax
        >>> def value(noise):
        ...     learner = jb.learners.GradientDescent(
        ...         lambda key: 0.0, lambda w, z: (w - z) ** 2,
        ...         optimizer=optax.sgd(0.1), steps=9, noise=noise,
        ...     )
        ...     loss = lambda w, z: jnp.tanh(w - z) ** 2
        ...     rows = np.linspace(0, 1, 600)
        ...     return jb.pacbayes.run_objective(learner, rows, loss=loss, loss_range=(0, 1))
        >>> bool(jax.grad(value)(1e-4) < 0)  # More noise would lower it.
        True
    """
    _check_learner(learner, concrete=False)
    (low, high), rows = _read_loss(loss, loss_range), read_law(data).rows
    if rows is None:
        raise ValueError("data must hold arrays with a row for each example, but is a function")
    n = len(jax.tree.leaves(rows)[0])
    try_out(learner, n, jax.tree.map(lambda x: x[0], rows), loss)
    m = _read_sizes(None if certified is None else read_count(certified, "certified"), n)[0]
    seeds, order = _drawn(key, n)

    def value(learner: Any, rows: Any, seeds: Any, twins: tuple, chosen: Any) -> Array:
        twins = (*twins, steered(learner, jnp.ones((1, KNOTS))))
        model, divergence = smooth_run(learner, rows, seeds, twins)
        losses = jax.vmap(lambda row: one_number(loss(model, row), "loss"))(take(rows, chosen))
        shares = excess(losses, (low, high)) / (high - low)
        nats = divergence[0] + confidence_nats(m, delta)
        valid = jnp.isfinite(nats) & (jnp.abs(shares - 0.5) <= 0.5 + 1e-6).all()
        share = unchecked_kl_inverse(jnp.clip(shares.mean(), 0, 1), nats / m)
        return or_inf(valid & (learner._schedule[-1] > 0), low + (high - low) * share)

    delta, twins = read_delta(delta), (_omissions([m], n), order.argsort().astype(np.int32))
    return compiled(value)(learner, rows, seeds, twins, order[:m])


def _check_learner(learner: Any, concrete: bool = True) -> None:
    instead = "hold some rows out of its training, and pass its losses on them to pacbayes.holdout"
    if not isinstance(learner, GradientDescent):
        raise ValueError(
            f"learner must be a GradientDescent, but is {learner!r:.60}. For any other, {instead}"
        )
    if concrete and under_trace(learner):
        raise ValueError("certify_run cannot run under jit, vmap or grad: see run_objective")
    if not (is_traced(schedule := learner._schedule) or schedule.any()):
        raise ValueError(
            "the learner has no noise, so no twin can be steered into its weights: give it noise= "
            f"or noise_multiplier=, or {instead}"
        )


def _read_loss(loss: Any, loss_range: Any) -> tuple[float, float]:
    check_function(loss, "loss", "loss(weights, example)")
    low, high = read_range(loss_range)
    if low == high:
        raise ValueError(f"loss_range must have two different ends, but both are {low:g}")
    return low, high


def _read_sizes(certified: Any, n: int) -> list[int]:
    given = [max(1, round(share * n)) for share in _SHARES] if certified is None else certified
    sizes = sorted({read_count(size, "certified") for size in np.ravel(given).tolist()})
    if not sizes or sizes[-1] > n:
        raise ValueError(f"certified must list numbers of rows from 1 to {n}, but is {sizes}")
    return sizes


def _order(key: Any, n: int) -> np.ndarray:
    """It sees only the key and the number of rows. Stratifying would leak the labels."""
    return generator_for(key, "certified rows").permutation(n)


def _drawn(key: Any, n: int) -> tuple[Any, Any]:
    """The seeds and the order of rows that `certify_run` takes from a key, which may be traced."""

    def draw(key: Any) -> tuple[np.ndarray, np.ndarray]:
        return seeds_of(key)[0], _order(key, n).astype(np.int32)

    if not is_traced(key):
        return draw(key)
    shapes = jax.ShapeDtypeStruct((3, 2), np.uint32), jax.ShapeDtypeStruct((n,), np.int32)
    words = jax.random.key_data(read_key(key))
    return jax.pure_callback(lambda x: draw(np.asarray(x)), shapes, words, vmap_method="sequential")


def _omissions(sizes: list[int], n: int) -> Omissions:
    """The twins' stretches lie apart where they fit, so that one unlucky set spoils no other."""
    counts = np.array(sizes)
    high = np.minimum(np.cumsum(counts), n)
    ends = (high - counts).astype(np.int32), high.astype(np.int32)
    return Omissions(*ends, np.maximum(n - counts, 1) / n, np.arange(len(counts)))
