"""`MutualInformation` and `HypothesisInformation` on finite problems."""

from typing import ClassVar

from jaxtyping import Array

from .._core import round_up
from ..bounds import HypothesisInformation, MutualInformation, Params, form_of
from ..measures import (
    absolute_divergence,
    donsker_varadhan,
    information,
    mass_and_entropy,
    safe_divide,
    safe_sqrt,
)
from ._form import FiniteForm
from ._problem import FiniteProblem


@form_of(MutualInformation, FiniteProblem)
class _Mutual(FiniteForm[MutualInformation]):
    needs: ClassVar = ("scales",)
    shards: ClassVar = True

    def __call__(self, params: Params) -> Array:
        root = safe_sqrt(2 * information(*self.laws()) / self.problem.n)
        return round_up(self.problem._need("scales").max() * root)


@form_of(HypothesisInformation, FiniteProblem)
class _PerHypothesis(FiniteForm[HypothesisInformation]):
    needs: ClassVar = ("scales",)
    shards: ClassVar = True

    def __call__(self, params: Params) -> Array:
        mass, entropy = mass_and_entropy(*self.laws())
        if self.bound.absolute:
            entropy = mass * absolute_divergence(safe_divide(entropy, mass))
        return round_up(
            donsker_varadhan(self.problem._need("scales"), mass, entropy, self.problem.n).sum()
        )
