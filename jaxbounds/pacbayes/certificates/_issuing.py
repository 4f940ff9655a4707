"""Certificates for a posterior that is already trained, or for counts from another framework."""

from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from ..._core import read64, read_count, read_delta, read_range, require, seed_for
from ...certificates import (
    DEFAULT,
    Copies,
    Inequality,
    certified_value,
    fixed_nats,
    read_optional,
    split_delta,
)
from .._formulas import check_kl
from ..drawing import _monte_carlo
from ..drawing._examples import Examples, read_examples
from ..drawing._monte_carlo import Draws
from ..inputs._losses import BoundedLoss, range_of, read_loss
from ..inputs._models import BuiltIn, Model, read_model
from ..laws._coordinates import Coordinates, exact_kl
from ..laws._gaussian import Gaussian, check_comparable, law_of, read_law
from ._certificate import RANDOM_PREDICTOR, Certificate
from ._witness import Evaluation, counted_assumptions


def draws_for(examples: Examples, n: int, nats: float, delta: float, each: int | None) -> Draws:
    return _monte_carlo.plan_draws(examples, n, nats / n, split_delta(delta)["Monte Carlo"], each)


def evaluate(
    inequality: Inequality,
    evaluation: Evaluation,
    posterior: Coordinates,
    prior: Coordinates,
    examples: Examples,
    *,
    candidates: int,
    delta: float,
    draws: int | None,
    batch_size: int | None,
    progress: bool | None,
) -> Certificate:
    """The certificate of exactly these parameters on exactly the rows that `evaluation` names."""
    check_comparable(posterior, prior)
    rows, kl = evaluation.rows, exact_kl(posterior, prior)
    nats = kl + fixed_nats(inequality, len(rows), candidates, delta)
    plan = draws_for(examples, len(rows), nats, delta, draws)
    task = (evaluation.apply(), evaluation.loss, posterior, examples, rows, evaluation.seed)
    risk = _monte_carlo.mean_loss(*task, draws=plan, batch_size=batch_size, progress=progress)
    record = {
        "empirical_risk": risk,
        "loss_range": range_of(evaluation.loss),
        "independent_draws": plan.independent(len(rows)),
        "n": len(rows),
        "kl": kl,
        "prior_candidates": candidates,
        "delta": delta,
    }
    value, slack = certified_value(inequality, **record)
    return Certificate(
        value=value,
        predictor=RANDOM_PREDICTOR.format(evaluation.name),
        draws=plan.each,
        group_size=plan.group_size,
        slack=slack,
        assumptions=evaluation.assumptions(bool(posterior.fixed), candidates),
        posterior=law_of(posterior),
        prior=law_of(prior),
        _evaluation=evaluation,
        _inequality=inequality,
        **record,
    )


def certify_posterior(
    model: BuiltIn | Model | Any,
    posterior: Gaussian,
    x: Any,
    y: Any,
    *,
    prior: Gaussian,
    key: PRNGKeyArray | int,
    delta: float = 0.05,
    loss: BoundedLoss | None = None,
    prior_candidates: int = 1,
    draws: int | None = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    copies: Copies = None,
) -> Certificate:
    """Certify a posterior that you trained yourself. `Certificate` gives the inequality.

    The posterior may depend on the data in any way. The prior may not depend on ``x`` and ``y``,
    and the record lists that as assumed: leave out any rows that it was learnt on.

    Args:
        model: An `MLP`, a `ConvNet`, a `Model`, or a module, whose own weights are then ignored.
        posterior: A `Gaussian` or a `CorrelatedGaussian`. It is rounded to float32 before its KL is
            taken.
        x: The features, with a row for each example.
        y: The labels, or the targets of ``loss``.
        prior: The prior.
        key: The key for the Monte Carlo draws. Trying several and keeping the best voids the bound.
        delta: The probability that the certificate fails.
        loss: A `BoundedLoss`; by default the 0-1 loss.
        prior_candidates: If the prior was picked from a list fixed before the data, its length.
        draws: Weight draws for each example; by default enough to add about 1% to the slack.
        batch_size: Examples evaluated at once; by default about 64 MB of them on a CPU, and a
            share of its memory on an accelerator.
        mesh: Devices to spread the examples over.
        progress: Whether to show a bar; by default only after five seconds.
        copies: Needed if over 1% of the rows equal an earlier one: "independent" if they are equal
            by chance, or "merge" to keep the first of each.

    Example:
        >>> x = np.linspace(-1, 1, 500)
        >>> model = jb.pacbayes.Model(lambda key: jnp.zeros(1), lambda w, x: w * x)
        >>> prior = jb.pacbayes.Gaussian(jnp.zeros(1), std=1.0)
        >>> posterior = jb.pacbayes.Gaussian(jnp.array([3.0]), std=1.0)
        >>> cert = jb.pacbayes.certify_posterior(
        ...     model, posterior, x, x > 0, prior=prior, key=jax.random.key(0)
        ... )
        >>> print(f"{cert.kl:.1f} {cert.value:.2f}")
        4.5 0.03
    """
    model, loss, delta = read_model(model), read_loss(loss), read_delta(delta)
    options = {
        "candidates": read_count(prior_candidates, "prior_candidates"),
        "draws": read_optional(draws, "draws"),
        "batch_size": read_optional(batch_size, "batch_size"),
    }
    seed = seed_for(key, "evaluating")
    laws = read_law(posterior, "posterior"), read_law(prior, "prior")
    with _monte_carlo.predictor_arithmetic():
        check_comparable(*laws)
        law, centre = (each.on_host(np.float32) for each in laws)
        examples = read_examples(model.apply, law, loss, x, y, mesh).without_copies(copies)
        certified = np.ones(len(examples), bool)
        evaluation = Evaluation.of(model, loss, law, examples, certified, seed, copies)
        return evaluate(
            DEFAULT, evaluation, law, centre, examples, delta=delta, progress=progress, **options
        )


def certify_counts(
    errors: float,
    *,
    n: int,
    draws: int,
    kl: float,
    delta: float = 0.05,
    shared_draws: bool = True,
    prior_candidates: int = 1,
    low: float | None = None,
    high: float | None = None,
) -> Certificate:
    """Certify from numbers measured in another framework. `Certificate` gives the inequality.

    Args:
        errors: The number of errors, or the sum of the losses, over all ``n * draws`` predictions.
            It is a total, and never a rate.
        n: The number of examples evaluated. The prior must not have seen any of them.
        draws: The number of weight draws for each example, made after the posterior was chosen.
        kl: KL(posterior || prior), in nats.
        delta: The probability that the certificate fails.
        shared_draws: True if each draw of the weights served several examples, as in a pass over
            the data; then only ``draws`` terms are independent. False if every prediction had a
            draw of its own, which makes ``n * draws`` of them and a much tighter bound.
        prior_candidates: If the prior was picked from a list fixed before the data, its length.
        low: The least value that the loss can take; by default 0.
        high: The greatest; by default 1. A sum of losses other than 0 and 1 needs a stated range.

    Example:
        >>> cert = jb.pacbayes.certify_counts(6_333_900, n=30_000, draws=10_000, kl=179.137)
        >>> print(f"{cert.empirical_risk:.4f} {cert.value:.4f}")
        0.0211 0.0481
    """
    n, draws = read_count(n, "n"), read_count(draws, "draws")
    candidates = read_count(prior_candidates, "prior_candidates")
    loss_range = read_range(
        (0 if low is None else low, 1 if high is None else high),
        "the range of the loss",
        strict=True,
    )
    total, kl = float(read64(errors, "errors", 0)), read64(kl, "kl", 0)
    require(isinstance(shared_draws, bool | np.bool_), "shared_draws must be True or False")
    check_kl(kl)
    _check_total(total, n * draws, loss_range, stated=(low, high) != (None, None))
    record = {
        "empirical_risk": total / (n * draws),
        "loss_range": loss_range,
        "independent_draws": draws if shared_draws else n * draws,
        "n": n,
        "kl": max(float(kl), 0.0),
        "prior_candidates": candidates,
        "delta": read_delta(delta),
    }
    value, slack = certified_value(DEFAULT, **record)
    return Certificate(
        value=value,
        predictor=RANDOM_PREDICTOR.format("your model"),
        draws=draws,
        slack=slack,
        assumptions=counted_assumptions(candidates),
        **record,
    )


def _check_total(total: float, terms: int, loss_range: tuple[float, float], stated: bool) -> None:
    low, high = loss_range
    wanted = f"errors must be a total over all {terms} predictions"
    require(low <= total / terms <= high, f"{wanted}, each in [{low:g}, {high:g}]")
    if total.is_integer():
        return
    if terms > 1 and low <= total <= high:
        raise ValueError(
            f"{wanted}, but {total:g} looks like a rate or a mean: multiply it by n * draws. If it "
            "is the total, round it up"
        )
    if not stated:
        raise ValueError(
            f"{wanted}, and {total!r} is no count: round a count up, or state the range of a "
            "real-valued loss with low= and high="
        )
