"""For each kind of problem: problems of one shape, and truths that are worked out here."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.special import erf
from scipy import special
from scipy.special import dawsn, softmax

import jaxbounds as jb
from jaxbounds.bounds import bind
from jaxbounds.report import listed_for
from tests.shared.finite import OPPOSITES, N, ordinary, random_problems, truths

# A unit and an offset for the loss, or for the points of a space.
CHANGES = [(1e-25, 0), (1e25, 0), (1e-40, 0), (1, 1e6), (0.5, -1.7e9)]


class Kind:
    name: str
    has_units = True
    # The steps of the float32 descent.
    descent = 30
    # That of a finite difference, and the share by which it may miss the gradient.
    step, slack = 1e-7, 1e-3
    may_be_infinite = ()
    # The share by which float32 may differ from float64.
    agreement = 1e-2

    def pair(self, unit, offset):
        """An ordinary problem, and one with zero mass or ties."""
        raise NotImplementedError

    def more(self):
        return []

    def plain_truths(self, bound):
        """What `bound` bounds on `pair(1, 0)` and on `more()`."""
        raise NotImplementedError

    @functools.cached_property
    def problems(self):
        changed = [x for change in CHANGES * self.has_units for x in self.pair(*change)]
        return [*self.pair(1, 0), *changed, *self.more()]

    def truths(self, bound):
        plain = np.asarray(self.plain_truths(bound), np.float64)
        changed = [unit * plain[:2] for unit, _ in CHANGES * self.has_units]
        return np.concatenate([plain[:2], *changed, plain[2:]])

    def rows(self):
        return [row for row in listed_for(self.pair(1, 0)[0]) if not row.per_sample]


class Finite(Kind):
    name, descent = "finite", 150

    def pair(self, unit, offset):
        return [
            self._made(
                unit * ordinary().loss + offset, ordinary().p_z, jb.learners.Gibbs(6 / unit)
            ),
            self._made(unit * 0.03 * OPPOSITES + offset, [0.5, 0.5, 0], jb.learners.ERM()),
        ]

    @functools.cache  # noqa: B019
    def more(self):
        # Offsets for each hypothesis, for each symbol, for both, and for two clusters.
        rows, columns = np.array([[0], [1e6], [-1e7], [1e6]]), np.array([1e6, 0, -3e5])
        clusters = np.array([[1], [0], [1], [0]]) * columns
        chosen = np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0.5, 0, 0.5, 0]])
        return random_problems()[1:] + [
            self._made(0.03 * OPPOSITES + offset, [0.5, 0.5, 0], lambda counts: counts @ chosen / N)
            for offset in (rows, columns, rows + columns, clusters, clusters[::-1])
        ]

    def _made(self, loss, p_z, learner):
        return jb.FiniteProblem.from_learner(loss, p_z, N, learner)

    def plain_truths(self, bound):
        return truths([*self.pair(1, 0), *self.more()], bound)


class Gaussian(Kind):
    """The loss is -sum_j a_j sin(w_j - mean) sign(z_j), for standard normal samples z."""

    name = "gaussian"
    # The divergence of optimal couplings of moving Gaussians is infinite.
    may_be_infinite = (jb.GeodesicChain(entropic=False),)
    a, n = np.array([1, 1.5]), 10
    gains, variances = np.array([[0.3, 0.1], [0.3, 0]]), np.array([[0.2, 0.5], [0.2, 0]])

    def pair(self, unit, offset):
        def problem(gain, variance):
            constants = {"scale": unit * np.hypot(*self.a), "lipschitz": 2**0.5, "mean": offset}
            metric = (unit * self.a) ** 2
            made = jb.GaussianProblem(
                np.diag(gain), variance, metric, self.n, exchangeable=True, **constants
            )
            return eqx.tree_at(
                lambda p: p.lower_scale, made, made.scale, is_leaf=lambda x: x is None
            )

        return [*map(problem, self.gains, self.variances)]

    def plain_truths(self, bound):
        # Given the first sample, the others and the noise damp the sine. E|gen| is no smaller.
        damping = np.exp(-(self.gains**2 * (1 - 1 / self.n) + self.variances) / 2)
        return (damping * 2 / np.sqrt(np.pi) * dawsn(self.gains / np.sqrt(2 * self.n))) @ self.a


class Circle(Kind):
    name, has_units = "circle", False
    # Its information is infinite.
    may_be_infinite = (jb.MutualInformation(), jb.Decorrelation(), jb.Decorrelation(relaxed=True))
    chances = np.array([0.2, 1e-6])

    def pair(self, unit, offset):
        return [*map(jb.examples.circle, self.chances)]

    def plain_truths(self, bound):
        blind = np.sqrt(2 / np.pi) * (bound.target == "E|gen|")
        return self.chances * np.sqrt(np.pi / 2) + (1 - self.chances) * blind


class Observed(Kind):
    """Forty samples of 16 coins, and three hypotheses. A bound may fail on a share delta."""

    name = "observed"
    table, law = np.array([[0, 1], [1, 0], [0.3, 0.6]]), np.array([0.5, 0.5])

    @functools.cached_property
    def samples(self):
        losses = self.table.T[np.random.default_rng(1).integers(2, size=(40, 2, 16))].swapaxes(2, 3)
        posteriors = softmax(-10 * losses[:, 0].mean(-1), -1)
        posteriors[1] = [0.6, 0.4, 0]
        return losses[:, 0], losses[:, 1], posteriors

    def _made(self, which, unit=1, offset=0):
        losses, ghost, posterior = (x[which] for x in self.samples)
        options = {"ghost_losses": unit * ghost + offset, "loss_range": (offset, offset + unit)}
        draw = np.random.default_rng(which).choice(3, p=posterior)
        return jb.tails.ObservedProblem(posterior, unit * losses + offset, draw=draw, **options)

    def pair(self, unit, offset):
        return [self._made(which, unit, offset) for which in range(2)]

    def more(self):
        return [*map(self._made, range(2, 40))]

    def plain_truths(self, bound):
        losses, ghost, posteriors = self.samples
        gaps = abs(self.table @ self.law - losses.mean(-1))
        if bound.target == "transductive gap":
            first = self._made(0)
            narrow = jax.tree.map(jnp.asarray, bind(bound, first))
            prior = narrow.prior(bound.init(first))
            return np.sum((posteriors - np.asarray(prior)) * (ghost - losses).mean(-1), -1)
        if bound.target == "|gen| of one draw":
            return [gaps[which, int(self._made(which).draw)] for which in range(40)]
        return np.sum(posteriors * gaps, -1)


class Space(Kind):
    """The process <t, G> on four points of the plane, for a standard normal G."""

    name = "space"
    points = np.random.default_rng(0).normal(size=(4, 2))[[[0, 1, 2, 3], [0, 1, 2, 2]]]

    def pair(self, unit, offset):
        return [jb.suprema.MetricSpace.from_points(unit * x + offset) for x in self.points]

    def plain_truths(self, bound):
        angles = np.linspace(0, 2 * np.pi, 10_000, endpoint=False)
        return np.sqrt(np.pi / 2) * (self.points @ [np.cos(angles), np.sin(angles)]).max(1).mean(1)


class Sampled(Kind):
    """Stored posteriors of finite problems. The estimates are far enough above their gaps."""

    name = "sampled"

    @functools.cached_property
    def sources(self):
        learner = jb.learners.Gibbs(6, prior=[0.5, 0.3, 0.2, 0])
        source = ordinary()
        return source, jb.FiniteProblem.from_learner(source.loss, source.p_z, N, learner)

    def pair(self, unit, offset):
        def problem(source):
            runs = np.random.default_rng(0).choice(source.posterior, 256, p=source.weights)
            process = {"metric": unit * source.metric, "scales": unit * source.scales}
            ends = (offset, offset + unit)
            return jb.SampledProblem.from_posteriors(runs, N, loss_range=ends, **process)

        return [*map(problem, self.sources)]

    def plain_truths(self, bound):
        return truths(self.sources, bound)


class Training(Kind):
    """Two noisy steps towards the mean of three fair signs. Its range is static: it has no unit."""

    name, has_units = "training", False
    # The learner runs in float32.
    step, descent = 1e-3, 5
    NOISES, RUNS, SWAPS = (0.3, 1.0), 4000, 7

    def pair(self, unit, offset):
        return self._made([-1.0, 1.0], runs=self.RUNS, swaps=self.SWAPS, replace=True)

    def rows(self):
        return [row for row in super().rows() if not isinstance(row.bound, Splits.BOUNDS)]

    def _made(self, rows, **options):
        learner = jb.learners.GradientDescent(
            lambda key: jnp.zeros(()), lambda w, z: -w * z, optimizer=optax.sgd(0.5), steps=2
        )
        problem = jb.TrainingProblem(rows, learner, 3, loss=self.loss, loss_range=(0, 1), **options)
        return [eqx.tree_at(lambda x: x.learner.noise, problem, np.full(2, x)) for x in self.NOISES]

    @staticmethod
    def loss(weights, sign):
        return (1 - erf(weights * sign)) / 2

    def plain_truths(self, bound):
        """The gap, less three standard errors of Coupling's estimate, whose mean is the gap itself.

        The values are means over runs. Both moments are exact, by quadrature over the noise.
        """
        normal, weights = np.polynomial.hermite_e.hermegauss(60)
        ones = np.arange(4)[:, None]
        chances = np.array([1, 3, 3, 1])[:, None] / 8 * weights / weights.sum()

        def truth(noise):
            output = (2 * ones - 3) / 3 + 2**0.5 * noise * normal
            # A fresh sign z that replaces the other sign moves the output by 2 z / 3.
            drops = [
                (special.erf(z * output + 2 / 3) - special.erf(z * output)) / 2 for z in (1, -1)
            ]
            mean, square = ((drops[0] ** k * (3 - ones) + drops[1] ** k * ones) / 6 for k in (1, 2))
            gap = np.sum(chances * mean)
            variance = np.sum(chances * ((mean - gap) ** 2 + (square - mean**2) / self.SWAPS))
            return gap - 3 * math.sqrt(variance / self.RUNS)

        return [*map(truth, self.NOISES)]


class Splits(Training):
    """The same learner on three of six rows, for the bounds that read every row."""

    name, RUNS = "splits", 600
    # Transport has a kink for each row of each run, and a chain draws other looks in each dtype.
    step, slack, agreement = 1e-4, 3e-3, 3e-2
    BOUNDS = jb.Wasserstein | jb.SelfNormalizedChain | jb.WeightInformation | jb.MeasuredGap

    def pair(self, unit, offset):
        return self._made([-1.0, 1.0] * 3, runs=self.RUNS)

    def rows(self):
        return [row for row in Kind.rows(self) if isinstance(row.bound, self.BOUNDS)]

    def plain_truths(self, bound):
        """The gap by quadrature. MeasuredGap's mean is the gap, and gets three standard errors."""
        normal, weights = np.polynomial.hermite_e.hermegauss(60)
        means = np.array([-1, -1 / 3, 1 / 3, 1])[:, None]
        chances = np.array([1, 9, 9, 1])[:, None] / 20 * weights / weights.sum()

        def truth(noise):
            # The mean of the other rows' signs is minus that of the sample's.
            gaps = means * special.erf(means + 2**0.5 * noise * normal)
            gap, errors = np.sum(chances * gaps), 3 * isinstance(bound, jb.MeasuredGap)
            return gap - errors * math.sqrt(np.sum(chances * (gaps - gap) ** 2) / self.RUNS)

        return [*map(truth, self.NOISES)]


KINDS = FINITE, GAUSSIAN, CIRCLE, OBSERVED, SPACE, SAMPLED, TRAINING, SPLITS = [
    kind() for kind in (Finite, Gaussian, Circle, Observed, Space, Sampled, Training, Splits)
]


def has_levels(bound):
    """It splits the finite rows into two halves, which take about as long."""
    return hasattr(bound, "levels")
