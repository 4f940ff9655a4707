"""`Coupling` on finite problems."""

from jaxtyping import Array

from ..bounds import Coupling, Params, form_of
from ..measures import donsker_varadhan, mass_and_entropy
from ._dense import DenseForm
from ._problem import FiniteProblem


@form_of(Coupling, FiniteProblem)
class _Finite(DenseForm[Coupling]):
    def level_costs(self, plans: Array, params: Params) -> Array:
        edges = mass_and_entropy(self.laws()[0], plans[0])
        return donsker_varadhan(self.problem.metric, *edges, self.problem.n).sum()[None]
