"""`certify`: choose a prior validly, minimize the certificate, then evaluate it afresh."""

import dataclasses
import math
from typing import Any

import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from .._core import read64, require
from . import _monte_carlo
from ._certificate import Certificate, Evaluation, HoldOut
from ._evaluate import draws_for, evaluate, read_delta, read_optional
from ._examples import Examples, read_examples
from ._gaussian import Gaussian, rebuild
from ._keys import generator_for, seed_for
from ._losses import BoundedLoss, range_of, read_loss
from ._models import MLP, Model, read_model
from ._priors import LOWEST, Priors, count_scales, read_start, snap
from ._record import certified_value, confidence_nats, exact_kl, holdout_value, split_delta
from ._search import Search, point_of, posterior_at

# A posterior, and the grid points of its prior.
Candidate = tuple[Gaussian, np.ndarray]


def certify(
    model: MLP | Model | Any,
    x: Any,
    y: Any,
    *,
    key: PRNGKeyArray,
    delta: float = 0.05,
    prior_fraction: float = 0.0,
    prior: Gaussian | None = None,
    loss: BoundedLoss | None = None,
    start: Certificate | None = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    draws: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Certificate:
    """Train a random network, and bound its true risk with probability 1 - delta.

    It minimizes the PAC-Bayes-kl bound (see `Certificate`) over a diagonal Gaussian posterior,
    then evaluates the result with fresh draws. The examples must be i.i.d. The prior's scale comes
    from a grid that a union bound pays for. Its mean is ``init(key)``, or is learnt on a random
    part of the rows, which then do not count towards n. Ctrl-C ends the training and still returns
    a certificate. Each call spends its own delta: the best of k calls holds at k times delta.

    Args:
        model: An `MLP`, a `Model`, or an Equinox module. Weights that it already holds may have
            seen the data, so they need ``prior``, and serve as the posterior's first mean.
        x: The features, with a row for each example. They are not rescaled.
        y: Labels from 0, or the targets of ``loss``.
        key: The source of all randomness.
        delta: The probability that the certificate fails.
        prior_fraction: The share of the rows on which the prior's mean is learnt.
        prior: A `Gaussian` to centre the priors on. The record lists it as assumed independent
            of the data.
        loss: A `BoundedLoss`; by default the 0-1 loss.
        start: A certificate of the same model and data to go on from. It supplies the split, the
            priors and, unless you give another, the loss.
        optimizer: Any optax optimizer; by default Adam with a cosine decay. It sees the means in
            units of the prior's deviation.
        steps: Steps for the posterior, and as many for a learnt prior; by default 40 sqrt(rows).
        batch_size: Examples in a step; by default about 4 sqrt(rows).
        draws: Weight draws for each example in the evaluation; by default enough to add about 1%
            to the slack.
        mesh: Devices to spread the examples over. Every process passes the same arguments.
        progress: Whether to show a bar; by default only after five seconds.

    Raises:
        ValueError: For labels out of range, NaN features or lengths that differ, before training;
            for a loss outside its range, at the first batch that shows it.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> x, y = load_digits(return_X_y=True)
        >>> model, key = jb.pacbayes.MLP((64, 16, 10)), jax.random.key(0)
        >>> cert = jb.pacbayes.certify(model, x[:1200], y[:1200], key=key, steps=400, draws=4)
        >>> cert.n, cert.empirical_risk < cert.value < 0.7
        (1200, True)
    """
    model, loss, delta = read_model(model), read_loss(loss), read_delta(delta)
    steps, draws = read_optional(steps, "steps", 0), read_optional(draws, "draws")
    batch_size = read_optional(batch_size, "batch_size")
    fraction = float(read64(prior_fraction, "prior_fraction", 0))
    require(0 <= fraction < 1, "prior_fraction must be at least 0 and less than 1")
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError("optimizer must be an optax optimizer, such as optax.adam(0.01)")
    with _monte_carlo.float32():
        if start is None:
            evaluation, examples, first = _begin(model, x, y, key, fraction, prior, loss, mesh)
        elif prior is not None or fraction > 0:
            raise ValueError("start fixes the priors: leave out prior and prior_fraction")
        else:
            evaluation, examples, first = _go_on(start, model, x, y, key, loss, mesh)
    search = Search(
        model.apply, evaluation.loss, examples, key, optimizer, steps, batch_size, progress
    )
    priors, candidates, interrupted = _train(search, evaluation, first, delta)
    rows = np.flatnonzero(evaluation.certified_rows)

    def finish(candidates: list[Candidate], draws: int | None) -> Certificate:
        posterior, indices = _best(search, priors, candidates, rows, delta, draws)
        cert = evaluate(
            dataclasses.replace(evaluation, priors=priors, indices=indices),
            posterior,
            priors.at(indices),
            examples,
            candidates=priors.count,
            delta=delta,
            draws=draws,
            batch_size=None,
            progress=progress,
        )
        holdout = _holdout(search, priors, rows, delta) if len(rows) < len(examples) else None
        return dataclasses.replace(cert, holdout=holdout, interrupted=interrupted)

    try:
        return finish(candidates, draws)
    except KeyboardInterrupt:
        # One draw each saves the training. The draws so far were never shown, so none is selected.
        interrupted = True
        return finish(candidates, 1)


def _begin(
    model: Any, x: Any, y: Any, key: Any, fraction: float, prior: Any, loss: Any, mesh: Any
) -> tuple[Evaluation, Examples, Candidate | None]:
    centre, weights = read_start(model, prior, key)
    examples = read_examples(model.apply, centre, loss, x, y, mesh)
    learnt = round(fraction * len(examples))
    if fraction > 0 and not 0 < learnt < len(examples):
        raise ValueError(f"prior_fraction leaves one side of {len(examples)} rows empty")
    if learnt and weights is not None:
        raise ValueError(
            "a prior is learnt from the mean of prior, not from the model's own weights: make "
            "them equal, or leave out prior_fraction"
        )
    # The split sees only the key and the number of rows. Stratifying would leak labels.
    certified = generator_for(key, "split").permutation(len(examples)) >= learnt
    scales = count_scales(centre, len(examples) - learnt, learnt > 0 or prior is not None)
    priors = Priors(centre, scales, supplied=prior is not None, fitted=learnt == 0)
    seed = seed_for(key, "evaluating")
    evaluation = Evaluation(model, loss, examples.fingerprint(), certified, seed, priors)
    return evaluation, examples, None if weights is None else (weights, np.zeros(scales, int))


def _go_on(
    start: Any, model: Any, x: Any, y: Any, key: Any, loss: Any, mesh: Any
) -> tuple[Evaluation, Examples, Candidate | None]:
    if not isinstance(start, Certificate) or not start._evaluation or not start._evaluation.priors:
        raise ValueError("start must be a certificate that certify returned")
    # This gives a loaded certificate its model, and checks the model of any other.
    evaluation, posterior = Certificate(**Certificate._restore(vars(start), model))._parts()
    # Chained to the old seed, so that the draws are new even if the key is not.
    seed = seed_for(np.concatenate([seed_for(key, "evaluating"), evaluation.seed]), "going on")
    evaluation = dataclasses.replace(evaluation, loss=loss or evaluation.loss, seed=seed)
    return evaluation, evaluation.read(posterior, x, y, mesh), (posterior, evaluation.indices)


def _train(
    search: Search, evaluation: Evaluation, first: Candidate | None, delta: float
) -> tuple[Priors, list[Candidate], bool]:
    """The priors, the posteriors worth evaluating, and whether the user interrupted."""
    priors, interrupted = evaluation.priors, False
    assert priors is not None
    origin = np.zeros(priors.scales, int)
    if not priors.fitted:
        centre, rows = priors.centre, np.flatnonzero(~evaluation.certified_rows)
        point, interrupted = search.run(point_of(centre, centre, origin), centre, rows, None)
        centre = rebuild(centre, means=posterior_at(point, centre, np)._means)
        priors, first = dataclasses.replace(priors, centre=centre, fitted=not interrupted), None
    informed = priors.supplied or not evaluation.certified_rows.all()
    # The search is noisy and may end worse than it began, or than an informed prior as it stands.
    candidates = [] if first is None else [first]
    if informed:
        candidates.append((priors.at(origin + LOWEST), origin + LOWEST))
    if not interrupted:
        rows = np.flatnonzero(evaluation.certified_rows)
        posterior, indices = first or (priors.centre, origin)
        point = point_of(posterior, priors.at(indices), indices)
        nats = confidence_nats(len(rows), split_delta(delta)["sample"]) + math.log(priors.count)
        point, interrupted = search.run(point, priors.centre, rows, nats, warm_up=not informed)
        indices = snap(point.log_scales, np).astype(int)
        candidates.insert(0, (posterior_at(point, priors.at(indices), np), indices))
    return priors, candidates, interrupted


def _best(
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
    draws = min(4, draws or draws_for(search.examples, len(rows), kls[0], priors.count, delta))
    values = []
    for (posterior, _), kl in zip(candidates, kls, strict=True):
        task = (search.apply, search.loss, posterior, search.examples, rows)
        seed = seed_for(search.key, "choosing")
        value, _ = certified_value(
            empirical_risk=_monte_carlo.mean_loss(
                *task, seed, draws=draws, progress=search.progress
            ),
            loss_range=range_of(search.loss),
            terms=len(rows) * draws,
            n=len(rows),
            kl=kl,
            prior_candidates=priors.count,
            delta=delta,
        )
        values.append(value)
    return candidates[int(np.argmin(values))]


def _holdout(search: Search, priors: Priors, rows: np.ndarray, delta: float) -> HoldOut:
    task = (search.apply, search.loss, priors.centre, search.examples, rows)
    risk = _monte_carlo.mean_loss(*task, None, progress=search.progress)
    value = holdout_value(risk, range_of(search.loss), len(rows), delta, search.loss is None)
    return HoldOut(value, risk, len(rows), delta)
