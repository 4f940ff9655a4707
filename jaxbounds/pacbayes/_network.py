"""One network, drawn from a posterior, and a certificate for those very weights."""

import dataclasses
import math
from typing import Any

import numpy as np

from .._core import generator_for, storable
from ..certificates import (
    Lines,
    RiskRecord,
    Summary,
    are_given,
    as_share,
    confirm,
    in_units,
    one_draw_bound,
)
from ._coordinates import Coordinates, carry, log_density
from ._gaussian import coordinates_of


@storable("pacbayes.DrawnNetwork")
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DrawnNetwork(RiskRecord):
    """With probability at least 1 - delta, the network with ``weights`` has risk at most ``value``.

    `Certificate.draw` makes one, and its file loads as a `Certificate`'s does. The probability is
    over the sample and that one draw. On a scale where the loss runs from 0 to 1::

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

    predictor: str
    log_ratio: float
    prior_candidates: int
    assumptions: tuple[str, ...]
    _certificate: Any
    # The standard normals of the draw, and the random arrays that they give, rounded to float32.
    _normals: tuple[np.ndarray, ...]
    _weights: tuple[np.ndarray, ...]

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
        has_data, value = are_given(x, y), super().verify()
        if not has_data:
            return value
        cert = self._certificate
        risk = cert._evaluation.mean_loss(self._law(), x, y, None)
        cert._confirm_risk(self.empirical_risk, risk, self.n)
        return _value(cert, risk, _realize(cert, self._normals)[1], self.delta)

    def _verified_value(self) -> float:
        cert, (low, high) = self._certificate, self.loss_range
        cert.verify()
        for name in ("n", "prior_candidates", "loss_range"):
            self._confirm(name, getattr(cert, name))
        self._confirm("predictor", _predictor(cert))
        weights, ratio = _realize(cert, self._normals)
        for ours, theirs in zip(self._weights, weights, strict=True):
            rounding = 1e-12 * np.abs(theirs).max(initial=0)
            if not np.allclose(ours, theirs, rtol=3e-7, atol=rounding):
                raise ValueError("the weights are not those that were drawn")
        allowed = 1e-6 * (1 + abs(ratio))
        self._confirm("log_ratio", ratio, ratio <= self.log_ratio + allowed)
        value = _value(cert, self.empirical_risk, ratio, self.delta)
        self._confirm_value(value, low)
        own = _value(cert, self.empirical_risk, self.log_ratio, self.delta)
        agree = abs(own - self.value) <= 1e-9 * (high - low) + 16 * math.ulp(low)
        confirm("beside its empirical_risk, log_ratio and delta, value", self.value, own, agree)
        self._confirm_assumptions(_assumptions(cert))
        return value

    def _law(self) -> Coordinates:
        return _point_mass(self._certificate, self._weights)

    def _summary(self) -> Summary:
        return Summary("PAC-Bayes, one draw", "fixed", self._certificate._summary().rows)

    def _lines(self) -> Lines:
        ratio = f"{self.log_ratio:.5g} nats, of the posterior's density to the prior's"
        return [
            ("predictor", self.predictor),
            ("n", str(self.n)),
            self._risk_line(),
            ("log ratio", ratio),
            ("choice of prior", f"{math.log(self.prior_candidates):.3g} nats"),
        ]


def draw_network(
    cert: Any, x: Any, y: Any, key: Any, delta: float, progress: bool | None
) -> DrawnNetwork:
    generator = generator_for(key, "drawing one network")
    shapes = [x.shape for x in coordinates_of(cert.posterior).means]
    normals = tuple(np.asarray(generator.standard_normal(shape)) for shape in shapes)
    weights, ratio = _realize(cert, normals)
    risk = cert._evaluation.mean_loss(_point_mass(cert, weights), x, y, None, progress=progress)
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


def _value(cert: Any, risk: float, ratio: float, delta: float) -> float:
    share = as_share(risk, cert.loss_range)
    bound = one_draw_bound(share, ratio, cert.n, cert.prior_candidates, delta)
    return in_units(bound, cert.loss_range)
