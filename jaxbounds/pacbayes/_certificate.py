"""The certificate: a record of a bound and of everything it was computed from."""

import dataclasses
import os
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._core import storage
from . import _display, _monte_carlo
from ._examples import Examples, read_examples, read_features
from ._gaussian import Gaussian, rebuild, take_apart
from ._keys import as_key, seed_for
from ._losses import BoundedLoss
from ._models import read_model
from ._priors import Priors
from ._record import certified_value, exact_kl, split_delta


@storage.storable("pacbayes.HoldOut")
@dataclasses.dataclass(frozen=True)
class HoldOut:
    """A bound on the risk of the learnt prior's mean network, from the rows that it never saw.

    It is a separate guarantee, for another predictor and with a delta of its own. Whoever picks
    the better of it and its certificate spends both deltas.

    Attributes:
        value: The binomial tail bound for the 0-1 loss, or Hoeffding's kl bound for another.
        empirical_risk: The mean network's loss on those rows.
        n: Their number.
        delta: The probability that this bound fails.

    Example:
        >>> jb.pacbayes.HoldOut(value=0.1, empirical_risk=0.05, n=100, delta=0.05).kind
        'confidence bound'
    """

    value: float
    empirical_risk: float
    n: int
    delta: float
    kind: ClassVar[str] = "confidence bound"


@storage.storable("pacbayes.Evaluation")
@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """What it takes to draw the same losses again, and to go on training."""

    model: Any
    loss: Any
    fingerprint: str
    certified_rows: np.ndarray
    seed: np.ndarray
    priors: Priors | None = None
    indices: Any = None

    def read(self, law: Gaussian, x: Any, y: Any, mesh: Any = None) -> Examples:
        """The examples, which must be those certified: others would not respect the split."""
        if isinstance(self.loss, storage.Foreign):
            raise ValueError("a file cannot hold a loss: load it with like=(model, loss)")
        examples = read_examples(self.apply(), law, self.loss, x, y, mesh)
        if examples.fingerprint() != self.fingerprint:
            raise ValueError("x and y must be the data of this certificate, in the same order")
        return examples

    def apply(self) -> Any:
        if isinstance(self.model, storage.Foreign):
            raise ValueError("a file cannot hold your own model: load it with like=model")
        return self.model.apply


@storage.storable("pacbayes.Certificate")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """With probability at least 1 - delta, the true risk of ``predictor`` is at most ``value``.

    The probability is over the sample and the Monte Carlo draws. On a scale where the loss runs
    from 0 to 1::

        risk  = kl_inverse(empirical_risk, log(1 / deltas["Monte Carlo"]) / independent_draws)
        value = kl_inverse(risk, (kl + log(2 sqrt(n) prior_candidates / deltas["sample"])) / n)

    Attributes:
        value: The bound, in the units of the loss.
        kind: Always "confidence bound".
        predictor: Which predictor it is for. It is not the network with the mean weights.
        delta: The probability of failure. ``deltas`` divides it among its sources.
        n: The number of rows evaluated, which excludes those that the prior was learnt on.
        kl: KL(posterior || prior), in nats.
        empirical_risk: The mean loss over the rows and their draws.
        draws: The number of weight draws for each row.
        independent_draws: How many of all the draws are independent.
        prior_candidates: The number of priors that the union bound pays for.
        loss_range: The least and the greatest loss.
        slack: What each source adds, in turn, on the way from ``empirical_risk`` to ``value``.
        assumptions: What the library could not check.
        holdout: With a learnt prior, its own `HoldOut` bound; otherwise None.
        interrupted: Whether the run was cut short. The bound holds all the same.
        posterior: The `Gaussian` that is certified; None if only counts were given.
        prior: Its prior, likewise.

    Example:
        >>> cert = jb.pacbayes.certify_counts(5000, n=1000, draws=100, kl=20.0, shared_draws=False)
        >>> print(f"{cert.empirical_risk:.3f} {cert.value:.3f} {cert.verify():.3f}")
        0.050 0.121 0.121
    """

    value: float
    predictor: str
    delta: float
    n: int
    kl: float
    empirical_risk: float
    draws: int
    independent_draws: int
    prior_candidates: int
    loss_range: tuple[float, float]
    slack: dict[str, float]
    assumptions: tuple[str, ...]
    holdout: HoldOut | None = None
    interrupted: bool = False
    posterior: Gaussian | None = None
    prior: Gaussian | None = None
    _evaluation: Evaluation | None = None
    kind: ClassVar[str] = "confidence bound"

    @property
    def deltas(self) -> dict[str, float]:
        """The parts of delta spent on the sample and on the Monte Carlo draws."""
        return split_delta(self.delta)

    def predict(self, x: Any, key: PRNGKeyArray, *, progress: bool | None = None) -> Any:
        """The certified predictor on the rows of ``x``, each with a fresh draw of the weights.

        Args:
            x: The features, with a row for each example.
            key: The key for the draws.
            progress: Whether to show a bar; by default only after five seconds.

        Returns:
            NumPy labels for the 0-1 loss; for a loss of your own, the outputs that it is given.
        """
        evaluation, posterior = self._parts()
        with _monte_carlo.float32():
            examples = read_features(evaluation.apply(), posterior, x)
        labels, seed = evaluation.loss is None, seed_for(key, "predicting")
        return _monte_carlo.predict(evaluation.apply(), labels, posterior, examples, seed, progress)

    def verify(self, x: Any = None, y: Any = None) -> float:
        """The value, computed again, with the KL taken afresh from the posterior and the prior.

        Given the data ``x`` and ``y`` that was certified, it also repeats the Monte Carlo draws.
        Without them it takes ``empirical_risk`` from the record.
        """
        kl, risk, n = self.kl, self.empirical_risk, self.n
        if (x is None) != (y is None):
            raise ValueError("give both x and y, or neither")
        if self.posterior is not None and self.prior is not None:
            kl = exact_kl(self.posterior, self.prior)
        if x is not None:
            evaluation, posterior = self._parts()
            with _monte_carlo.float32():
                examples = evaluation.read(posterior, x, y)
            rows = np.flatnonzero(evaluation.certified_rows)
            task = (evaluation.apply(), evaluation.loss, posterior, examples, rows)
            risk, n = _monte_carlo.mean_loss(*task, evaluation.seed, draws=self.draws), len(rows)
        return certified_value(
            empirical_risk=risk,
            loss_range=self.loss_range,
            terms=self.independent_draws,
            n=n,
            kl=kl,
            prior_candidates=self.prior_candidates,
            delta=self.delta,
        )[0]

    def save(self, path: str | os.PathLike) -> None:
        """Write the record, the posterior and the prior to one .npz, for ``jaxbounds.load``.

        A file holds no code. To predict with a model of your own, load it with ``like=model``; to
        evaluate a loss of your own again, with ``like=(model, loss)``.
        """
        storage.write(path, self)

    def _parts(self) -> tuple[Evaluation, Gaussian]:
        if self._evaluation is None or self.posterior is None:
            raise ValueError("this certificate was made from counts, so it has no model")
        return self._evaluation, self.posterior

    def __repr__(self) -> str:
        return _display.as_text(self)

    def _repr_html_(self) -> str:
        return _display.as_html(self)

    @staticmethod
    def _restore(fields: dict[str, Any], like: Any) -> dict[str, Any]:
        evaluation = fields.get("_evaluation")
        if evaluation is None:
            return fields
        model, loss = evaluation.model, evaluation.loss
        if type(like) is tuple and len(like) == 2 and isinstance(like[1], BoundedLoss):
            like, loss = like
            if evaluation.loss is None or (loss.low, loss.high) != fields["loss_range"]:
                raise ValueError("the loss in like= is not the one that was certified")
        if like is not None:
            model = read_model(like)
        if isinstance(model, storage.Foreign):
            return fields
        with jax.enable_x64(False):
            means, fixed, layout = take_apart(model.init(as_key(evaluation.seed)))
        saved = fields["posterior"]
        if [x.shape for x in means + fixed] != [x.shape for x in saved._means + saved._fixed]:
            raise ValueError("like does not have the parameters of the model that was certified")
        priors = evaluation.priors
        if priors is not None:
            priors = dataclasses.replace(priors, centre=rebuild(priors.centre, layout=layout))
        return fields | {
            "posterior": rebuild(saved, layout=layout),
            "prior": rebuild(fields["prior"], layout=layout),
            "_evaluation": dataclasses.replace(evaluation, model=model, loss=loss, priors=priors),
        }
