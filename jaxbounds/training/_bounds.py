"""The bounds that only training problems have."""

from typing import ClassVar

import equinox as eqx

from .._core import storable
from ..bounds import BuiltIn, Chain, MutualInformation

INDEPENDENT = "independent samples"
BOUNDED_LOSS = f"{INDEPENDENT}; any loss in the stated range"


@storable("TotalVariation")
class TotalVariation(BuiltIn):
    """How far one swapped example moves the law of the output, for every loss in the range::

        |E gen|  <=  (high - low) E TV(P, Q)

    P is the law of the output, and Q its law after one example is replaced by a fresh one. It never
    reads the loss. E TV also bounds the advantage of any test of whether an example was trained
    on. For noisy gradient descent TV is bounded by steering a twin, with learnt gains. It is
    defined on a :class:`TrainingProblem`.

    Args:
        smooth: use Pinsker's inequality, ``(high - low) sqrt(E KL(P, Q) / 2)``. It is larger, and
            has no confidence bound. It has no kink, so it is the form to differentiate in a step
            size, a noise schedule or a regularization.

    >>> problem = jb.TrainingProblem(1 - np.eye(2), jb.learners.ERM(), 1, replace=True)
    >>> print(f"{jb.tighten(jb.TotalVariation(), problem).value:.1f}")
    0.5
    """

    smooth: bool = eqx.field(default=False, static=True, kw_only=True)

    assumptions: ClassVar = BOUNDED_LOSS


@storable("HockeyStick")
class HockeyStick(BuiltIn):
    """The information-like bound that has a confidence bound. For any eps >= 0::

        E gen  <=  (e^eps - 1) (E training risk - low) + (high - low) E |(P - e^eps Q)_+|

    P and Q are as in :class:`TotalVariation`, which is the case eps = 0, and the last factor is the
    mass by which P exceeds e^eps Q. It is one-sided, and reads the loss on the training sample
    only. It gains where the training risk is low. It is defined on a :class:`TrainingProblem`.

    :func:`tighten` chooses eps, among 39 values from 0 to 4.8, on runs that do not report, and
    gives it as ``result.params["epsilon"]``.

    >>> table = np.random.default_rng(0).uniform(size=(400, 8)) < 0.1
    >>> problem = jb.TrainingProblem(table, jb.learners.Gibbs(10.0), 20, runs=500, swaps=2)
    >>> result = jb.tighten(jb.HockeyStick(), problem)
    >>> print(result.kind, result.params["epsilon"] > 0)
    confidence bound True
    """

    assumptions: ClassVar = f"{INDEPENDENT}; a loss in the stated range"


@storable("WholePath")
class WholePath(BuiltIn):
    """A bound on noisy gradient descent with all its gains at 1, for comparison.

    The twin then follows the first run exactly, so the divergence is that of the whole path of
    weights. That is the quantity which the usual analyses of Langevin dynamics bound. It has no
    parameters, and needs noise at every step. Where it is an estimate of a divergence, it takes 40
    runs by default.

    Args:
        bound: ``TotalVariation()``, ``Chain()``, ``HockeyStick()`` or ``MutualInformation()``.

    >>> jb.WholePath(jb.MutualInformation()).bound
    MutualInformation()
    """

    bound: BuiltIn = TotalVariation()

    assumptions: ClassVar = BOUNDED_LOSS

    def __check_init__(self) -> None:
        if not isinstance(self.bound, TotalVariation | Chain | HockeyStick | MutualInformation):
            raise ValueError(
                "bound must be TotalVariation(), Chain(), HockeyStick() or MutualInformation(), "
                f"but is {self.bound!r:.60}"
            )


@storable("GradientVariance")
class GradientVariance(BuiltIn):
    """Xu and Raginsky's bound on noisy gradient descent, through its path, for comparison::

        |E gen|  <=  (high - low) sqrt(I / (2 n)),      I = sum_t E |F_t - G_t|^2 / (2 noise_t^2)

    F_t is the step that the run takes, and G_t the step that the optimizer takes on the
    gradient of examples that are not in the sample, with a state of its own. They are all the other
    rows, or 16 batches of them (at least 2048 examples) if there are more. It has no parameters,
    needs noise at every step, and has no confidence bound. By default its estimate takes 40 runs.

    >>> jb.GradientVariance().target
    'E gen'
    """

    assumptions: ClassVar = BOUNDED_LOSS


@storable("WeightInformation")
class WeightInformation(BuiltIn):
    """The mutual information bound of the weights with noise added, for comparison::

        E gen  <=  sqrt(2 I E[V_S + 2 V] / (3 n)) / (1 - n / N)  +  R

    It is :class:`SelfNormalizedChain` on a :class:`TrainingProblem` with one level, and with the
    variances of the loss itself in place of those of a difference of losses. I is the divergence of
    the noisy weights from a Gaussian prior, and R pays for the noise. Its parameters, its prior and
    its limits are those of that chain.

    >>> jb.WeightInformation().target
    'E gen'
    """


@storable("MeasuredGap")
class MeasuredGap(BuiltIn):
    """The plain confidence bound on the mean of the gaps that the runs show.

    Each run of a :class:`TrainingProblem` gives its loss on rows that it did not train on, less its
    loss on its sample. This is the lowest bound there, and it explains nothing: the others say
    where the gap comes from. It has no parameters.

    >>> problem = jb.TrainingProblem(1 - np.eye(2), jb.learners.ERM(), 1)
    >>> print(f"{jb.tighten(jb.MeasuredGap(), problem).value:.1f}")
    1.0
    """
