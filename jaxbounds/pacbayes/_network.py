"""One network, drawn from a posterior, and a certificate for those very weights."""

import dataclasses
import math
import os
from typing import Any, ClassVar

import numpy as np

from .._core import generator_for, read_delta, storable, storage
from ..certificates import as_html, as_share, as_text, confirm, confirm_value, in_units, of_network
from . import _monte_carlo
from ._coordinates import Coordinates, carry, log_density
from ._gaussian import coordinates_of


@storable("pacbayes.DrawnNetwork")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DrawnNetwork:
    """With probability at least 1 - delta, the network with ``weights`` has risk at most ``value``.

    `Certificate.draw` makes one. The probability is over the sample and that one draw. On a scale
    where the loss runs from 0 to 1::

        nats  = log_ratio + log(2 sqrt(n) prior_candidates / delta)
        value = kl_inverse(empirical_risk, max(nats, 0) / n)

    Attributes:
        value: The bound, in the units of the loss.
        kind: Always "confidence bound".
        predictor: Which predictor it is for.
        delta: The probability of failure.
        n: The number of rows evaluated.
        log_ratio: The log of the posterior's density over the prior's at the draw. It may be
            negative, and its mean is the KL.
        empirical_risk: The network's mean loss on those rows.
        prior_candidates: The number of priors that the union bound covers.
        loss_range: The least and the greatest loss.
        assumptions: What the library could not check.

    Example:
        >>> x = np.linspace(-1, 1, 500)
        >>> model = jb.pacbayes.Model(lambda key: jnp.zeros(1), lambda w, x: w * x)
        >>> prior, posterior = (jb.pacbayes.Gaussian(jnp.array([m]), std=1.0) for m in (0.0, 3.0))
        >>> cert = jb.pacbayes.certify_posterior(model, posterior, x, x > 0, prior=prior, key=0)
        >>> one = cert.draw(x, x > 0, key=1)
        >>> one.weights.shape, one.empirical_risk, one.value < 0.05
        ((1,), 0.0, True)
    """

    value: float
    predictor: str
    delta: float
    n: int
    log_ratio: float
    empirical_risk: float
    prior_candidates: int
    loss_range: tuple[float, float]
    assumptions: tuple[str, ...]
    _certificate: Any
    # The standard normals of the draw, and the random arrays that they give, rounded to float32.
    _normals: tuple[np.ndarray, ...]
    _weights: tuple[np.ndarray, ...]
    kind: ClassVar[str] = "confidence bound"

    @property
    def standard_error(self) -> None:
        """None, since the value is a bound."""
        return None

    @property
    def weights(self) -> Any:
        """The parameters, as the model takes them, in NumPy arrays."""
        return self._law().parameters(self._weights)

    def predict(self, x: Any, *, progress: bool | None = None) -> Any:
        """The network on the rows of ``x``: labels for the 0-1 loss, and otherwise its outputs."""
        return self._certificate._evaluation.predict(self._law(), x, None, progress)

    def verify(self, x: Any = None, y: Any = None) -> float:
        """The value, computed again from the draw, the posterior and the prior.

        Given the data that was certified, it also evaluates the network again. Raises ValueError
        if the record claims more than they show.
        """
        cert, delta = self._certificate, read_delta(self.delta)
        if (x is None) != (y is None):
            raise ValueError("give both x and y, or neither")
        cert.verify()
        for name in ("n", "prior_candidates", "loss_range"):
            ours, theirs = getattr(self, name), getattr(cert, name)
            confirm(name, ours, theirs, ours == theirs)
        confirm("predictor", self.predictor, _predictor(cert), self.predictor == _predictor(cert))
        weights, ratio = _realize(cert, self._normals)
        for ours, theirs in zip(self._weights, weights, strict=True):
            rounding = 1e-12 * np.abs(theirs).max(initial=0)
            if not np.allclose(ours, theirs, rtol=3e-7, atol=rounding):
                raise ValueError("the weights are not those that were drawn")
        allowed = 1e-6 * (1 + abs(ratio))
        confirm("log_ratio", self.log_ratio, ratio, ratio <= self.log_ratio + allowed)
        value = _value(cert, self.empirical_risk, ratio, delta)
        confirm_value(self, value, self.loss_range)
        low, high = self.loss_range
        own = _value(cert, self.empirical_risk, self.log_ratio, delta)
        agree = abs(own - self.value) <= 1e-9 * (high - low) + 16 * math.ulp(low)
        confirm("beside its empirical_risk, log_ratio and delta, value", self.value, own, agree)
        needed = _assumptions(cert)
        confirm("assumptions", self.assumptions, needed, set(needed) <= set(self.assumptions))
        if x is None:
            return value
        risk = _risk(cert, self._law(), x, y, None)
        cert._confirm_risk(self.empirical_risk, risk, self.n)
        return _value(cert, risk, ratio, delta)

    def save(self, path: str | os.PathLike) -> None:
        """Write the weights and their witness to one .npz. It loads as a `Certificate` does."""
        storage.write(path, self)

    def _law(self) -> Coordinates:
        return _point_mass(self._certificate, self._weights)

    def __repr__(self) -> str:
        return as_text(*of_network(self))

    def _repr_html_(self) -> str:
        return as_html(*of_network(self))


def draw_network(
    cert: Any, x: Any, y: Any, key: Any, delta: float, progress: bool | None
) -> DrawnNetwork:
    generator = generator_for(key, "drawing one network")
    shapes = [x.shape for x in coordinates_of(cert.posterior).means]
    normals = tuple(np.asarray(generator.standard_normal(shape)) for shape in shapes)
    weights, ratio = _realize(cert, normals)
    risk = _risk(cert, _point_mass(cert, weights), x, y, progress)
    return DrawnNetwork(
        value=_value(cert, risk, ratio, delta),
        predictor=_predictor(cert),
        delta=delta,
        n=cert.n,
        log_ratio=ratio,
        empirical_risk=risk,
        prior_candidates=cert.prior_candidates,
        loss_range=cert.loss_range,
        assumptions=_assumptions(cert),
        _certificate=cert,
        _normals=normals,
        _weights=weights,
    )


def _assumptions(cert: Any) -> tuple[str, ...]:
    return (*cert.assumptions, "the key was not picked for its result")


def _predictor(cert: Any) -> str:
    return f"{cert._evaluation.name}, with one fixed draw of the weights"


def _realize(cert: Any, normals: tuple[np.ndarray, ...]) -> tuple[tuple[np.ndarray, ...], float]:
    """The float32 weights, and the log density ratio at the float64 draw, rounded up."""
    posterior, prior = (coordinates_of(x).on_host(np.float64) for x in (cert.posterior, cert.prior))
    parts = zip(posterior.means, posterior.log_stds, normals, strict=True)
    with np.errstate(over="ignore", invalid="ignore"):
        points = [np.asarray(mean + np.exp(log_std) * noise) for mean, log_std, noise in parts]
        # From the normals, since a very narrow posterior would lose them beside its mean.
        unit = posterior.replace(means=[0 * x for x in normals], log_stds=[0 * x for x in normals])
        ours = log_density(unit, normals, np) - sum(x.sum() for x in posterior.log_stds)
        theirs = log_density(prior, carry(points, posterior, prior), np)
        weights = tuple(np.array(x, np.float32) for x in posterior.weights(points, np))
    sizes = sum(np.sum(1 + np.abs(x)) for x in (*posterior.log_stds, *prior.log_stds))
    ratio = float(ours - theirs + 1e-12 * (abs(ours) + abs(theirs) + sizes))
    return weights, math.inf if math.isnan(ratio) else ratio


def _point_mass(cert: Any, weights: tuple[np.ndarray, ...]) -> Coordinates:
    """A law whose mean is these weights. Nothing is drawn from it."""
    law, zeros = coordinates_of(cert.posterior), [np.zeros_like(x) for x in weights]
    return law.replace(means=weights, log_stds=zeros, axes=[None] * len(weights))


def _risk(cert: Any, law: Coordinates, x: Any, y: Any, progress: bool | None) -> float:
    evaluation = cert._evaluation
    with _monte_carlo.predictor_arithmetic():
        task = (evaluation.apply(), evaluation.loss, law, evaluation.read(law, x, y))
        return _monte_carlo.mean_loss(*task, evaluation.rows, None, progress=progress)


def _value(cert: Any, risk: float, ratio: float, delta: float) -> float:
    nats = ratio + cert._inequality.confidence_nats(cert.n, delta) + math.log(cert.prior_candidates)
    share = cert._inequality.bound(as_share(risk, cert.loss_range), max(nats, 0) / cert.n)
    return in_units(share, cert.loss_range)
