"""`certify`: choose a prior validly, minimize the certificate, then evaluate it afresh."""

import dataclasses
from typing import Any

import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from .._core import generator_for, read64, read_delta, read_flag, require, seed_for
from ..certificates import DEFAULT, Copies, HoldOut, from_excess, read_optional
from ..optimize import read_optimizer
from .certificates._certificate import Certificate
from .certificates._issuing import evaluate
from .certificates._witness import Evaluation, restore
from .drawing import _monte_carlo
from .drawing._examples import Examples, check_model, read_examples
from .inputs._losses import BoundedLoss, range_of, read_loss
from .inputs._models import BuiltIn, Model, read_model
from .laws._first_weights import read_start
from .laws._gaussian import Gaussian, coordinates_of, law_of
from .laws._prior_grid import Priors, count_choices
from .laws._structured import StructuredPrior, impose
from .search import _warnings
from .search._descent import Search
from .search._stages import Candidate, Plan, best, train
from .search._turning import layers_of


def certify(
    model: BuiltIn | Model | Any,
    x: Any,
    y: Any,
    *,
    key: PRNGKeyArray | int,
    delta: float = 0.05,
    prior_fraction: float = 0.0,
    prior: Gaussian | StructuredPrior | None = None,
    loss: BoundedLoss | None = None,
    start: Certificate | None = None,
    optimizer: optax.GradientTransformation | optax.MultiSteps | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    draws: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    correlated: bool = True,
    copies: Copies = None,
) -> Certificate:
    """Train a random network, and bound its true risk with probability 1 - delta.

    It minimizes the PAC-Bayes-kl bound (see `Certificate`) over a Gaussian posterior, then
    evaluates the result with fresh draws. The examples must be i.i.d. The prior's scale comes from
    a grid that a union bound covers. Its mean is ``init(key)`` times a factor from another such
    grid, or is learnt on a random part of the rows, which then do not count towards n. Ctrl-C ends
    the training and still returns a certificate. Each call spends its own delta: the best of k
    calls holds at k times delta.

    Args:
        model: An `MLP`, a `ConvNet`, a `Model`, or an Equinox or nnx module. Weights that it
            already holds may have seen the data, so they need ``prior``, and serve as the
            posterior's first mean.
        x: The features, with a row for each example. They are not rescaled.
        y: Labels (integers, strings or a Categorical), or the targets of ``loss``. If both x and
            y have an index, they are matched by it.
        key: The source of all randomness.
        delta: The probability that the certificate fails.
        prior_fraction: The share of the rows on which the prior's mean is learnt.
        prior: A `SmoothPrior`, a `CovariancePrior`, or a `Gaussian` to centre the priors on. The
            record lists a covariance or a centre as assumed independent of the data.
        loss: A `BoundedLoss`; by default the 0-1 loss.
        start: A certificate of the same model and data to go on from. It supplies the split, the
            priors and, unless you give another, the loss.
        optimizer: Any optax optimizer; by default Adam with a cosine decay. It sees the means in
            units of the prior's deviation.
        steps: Steps for the posterior, as many for a learnt prior, and a fifth as many to choose a
            smooth one; by default 40 sqrt(rows), and a quarter of that on an accelerator.
        batch_size: Examples in a step; by default about 4 sqrt(rows). That is four times as
            many on an accelerator, and down to a quarter on a CPU for a costly model.
        draws: Weight draws for each example in the evaluation; by default enough to add about 1%
            to the slack.
        mesh: Devices to spread the examples over. Every process passes the same arguments.
        progress: Whether to show a bar; by default only after five seconds.
        correlated: Whether the weights of each dense layer may be correlated in the posterior; see
            `CorrelatedGaussian`. A layer that cannot be is left diagonal. False is quicker, and
            usually much looser. A correlated ``start`` stays so.
        copies: Needed if over 1% of the rows repeat the features or the index of an earlier one:
            "independent" if that is by chance, or "merge" to keep the first of each.

    Raises:
        ValueError: Before training, for bad labels or features, copies of rows, or a model that is
            in training mode or ends in a sigmoid. For a loss outside its range, or a surrogate
            that is NaN, at the first batch that shows it.

    Warns:
        UserWarning: If many steps are dropped, or features of very unlike size have left the
            model at the majority class. The certificate is then true, but loose.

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
    batch_size, optimizer = read_optional(batch_size, "batch_size"), read_optimizer(optimizer)
    fraction = float(read64(prior_fraction, "prior_fraction", 0))
    require(0 <= fraction < 1, "prior_fraction must be at least 0 and less than 1")
    correlated = read_flag(correlated, "correlated")
    with _monte_carlo.predictor_arithmetic():
        if start is None:
            evaluation, examples, plan = _begin(
                model, x, y, key, fraction, prior, loss, mesh, copies
            )
        elif prior is not None or fraction > 0:
            raise ValueError("start fixes the priors: leave out prior and prior_fraction")
        else:
            evaluation, examples, plan = _go_on(start, model, x, y, key, loss, mesh, copies)
        task = (model.apply, evaluation.loss, DEFAULT, examples.on_accelerator(), key)
        search = Search(*task, optimizer, steps, batch_size, progress)
        certified = evaluation.certified_rows
        priors, candidates, interrupted = train(search, plan, certified, delta, correlated)
        try:
            cert = _finish(search, evaluation, priors, candidates, delta, draws)
        except KeyboardInterrupt:
            # One draw each saves the training. No draw so far was shown, so none is selected.
            cert, interrupted = _finish(search, evaluation, priors, candidates, delta, 1), True
    if evaluation.loss is None and not interrupted:
        _warnings.majority_class(examples, evaluation.rows, cert.empirical_risk)
    return dataclasses.replace(cert, interrupted=interrupted)


def _begin(
    model: Any,
    x: Any,
    y: Any,
    key: Any,
    fraction: float,
    prior: Any,
    loss: Any,
    mesh: Any,
    copies: Copies,
) -> tuple[Evaluation, Examples, Plan]:
    structure = prior if isinstance(prior, StructuredPrior) else None
    supplied: Any = prior if structure is None else structure.around
    centre, weights = read_start(model, supplied, key)
    examples = read_examples(model.apply, centre, loss, x, y, mesh).without_copies(copies)
    learnt = round(fraction * len(examples))
    if fraction > 0 and not 0 < learnt < len(examples):
        raise ValueError(f"prior_fraction leaves one side of {len(examples)} rows empty")
    if learnt and weights is not None:
        raise ValueError(
            "a prior is learnt from the mean of prior, not from the model's own weights: make "
            "them equal, or leave out prior_fraction"
        )
    gains = None
    if structure is not None:
        layers = layers_of(examples.sampler)
        centre, gains = impose(structure, centre, layers, examples.labels.x_columns)
    # The split sees only the key and the number of rows. Stratifying would leak labels.
    certified = generator_for(key, "split").permutation(len(examples)) >= learnt
    informed = learnt > 0 or supplied is not None
    scales, shrinks = count_choices(centre, len(examples) - learnt, informed)
    priors = Priors(law_of(centre), scales, supplied is not None, learnt == 0, shrinks)
    if structure is not None and gains is None:
        priors = dataclasses.replace(priors, structure="with your covariance", vouched=True)
    seed = seed_for(key, "evaluating")
    evaluation = Evaluation.of(model, loss, centre, examples, certified, seed, copies)
    return evaluation, examples, Plan(priors, weights=weights, gains=gains)


def _go_on(
    start: Any, model: Any, x: Any, y: Any, key: Any, loss: Any, mesh: Any, copies: Copies
) -> tuple[Evaluation, Examples, Plan]:
    if not isinstance(start, Certificate) or not start._evaluation or not start._evaluation.priors:
        raise ValueError("start must be a certificate that certify returned")
    # This gives a loaded certificate its model, and checks the model of any other.
    evaluation, posterior = Certificate(**restore(vars(start), model))._parts()
    # Chained to the old seed, so that the draws are new even if the key is not.
    seed = seed_for(np.concatenate([seed_for(key, "evaluating"), evaluation.seed]), "going on")
    copies = copies or evaluation.copies
    changes = {
        "loss": loss or evaluation.loss,
        "seed": seed,
        "redraw_variance": 0.0,
        "copies": copies,
    }
    evaluation = dataclasses.replace(evaluation, **changes)
    assert evaluation.priors is not None
    plan = Plan(evaluation.priors, Candidate(posterior, evaluation.indices))
    examples = evaluation.read(posterior, x, y, mesh).without_copies(copies)
    check_model(model.apply, posterior, evaluation.loss, examples)
    return evaluation, examples, plan


def _finish(
    search: Search,
    evaluation: Evaluation,
    priors: Priors,
    candidates: list[Candidate],
    delta: float,
    draws: int | None,
) -> Certificate:
    rows = evaluation.rows
    posterior, indices = best(search, priors, candidates, rows, delta, draws)
    cert = evaluate(
        search.inequality,
        dataclasses.replace(evaluation, priors=priors, indices=indices),
        posterior,
        priors.at(indices),
        search.examples,
        candidates=priors.count,
        delta=delta,
        draws=draws,
        batch_size=None,
        progress=search.progress,
    )
    learnt = len(rows) < len(search.examples)
    return dataclasses.replace(
        cert, holdout=_holdout(search, priors, rows, delta) if learnt else None
    )


def _holdout(search: Search, priors: Priors, rows: np.ndarray, delta: float) -> HoldOut:
    task = (search.apply, search.loss, coordinates_of(priors.centre), search.examples, rows)
    excess = _monte_carlo.excess_losses(*task, None, progress=search.progress)
    return from_excess(excess, range_of(search.loss), delta, zero_one=search.loss is None)
