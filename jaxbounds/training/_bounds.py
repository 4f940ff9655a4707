"""The bounds that only training problems have."""

from typing import ClassVar

import equinox as eqx

from .._core import storable
from ..bounds import BuiltIn, Chain, MutualInformation

BOUNDED_LOSS = "independent samples; any loss in the stated range"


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
            always an estimate. It has no kink, so it is the form to differentiate in a step size,
            a noise schedule or a regularization.

    >>> problem = jb.TrainingProblem(1 - np.eye(2), jb.learners.ERM(), 1)
    >>> print(f"{jb.tighten(jb.TotalVariation(), problem).value:.1f}")
    0.5
    """

    smooth: bool = eqx.field(default=False, static=True, kw_only=True)

    assumptions: ClassVar = BOUNDED_LOSS


@storable("WholePath")
class WholePath(BuiltIn):
    """A bound on noisy gradient descent with all its gains at 1, for comparison.

    The twin then follows the first run exactly, so the divergence is that of the whole path of
    weights. That is the quantity which the usual analyses of Langevin dynamics bound. It has no
    parameters, and needs noise at every step.

    Args:
        bound: ``TotalVariation()``, ``Chain()`` or ``MutualInformation()``.

    >>> jb.WholePath(jb.MutualInformation()).bound
    MutualInformation()
    """

    bound: BuiltIn = TotalVariation()

    assumptions: ClassVar = BOUNDED_LOSS

    def __check_init__(self) -> None:
        if not isinstance(self.bound, TotalVariation | Chain | MutualInformation):
            raise ValueError(
                "bound must be TotalVariation(), Chain() or MutualInformation(), but is "
                f"{self.bound!r:.60}"
            )


@storable("GradientVariance")
class GradientVariance(BuiltIn):
    """Xu and Raginsky's bound on noisy gradient descent, through its path, for comparison::

        |E gen|  <=  (high - low) sqrt(I / (2 n)),      I = sum_t E |F_t - G_t|^2 / (2 noise_t^2)

    F_t is the step that the run takes, and G_t the step that the optimizer takes on the
    population's gradient, with a state of its own. The population is all the rows, or a fresh
    sample of 16 batches (at least 2048 examples) if there are more. It has no parameters, needs
    noise at every step, and is always an estimate.

    >>> jb.GradientVariance().target
    'E gen'
    """

    assumptions: ClassVar = BOUNDED_LOSS
