"""What the forms on finite problems share."""

from typing import ClassVar

import jax
from jaxtyping import Array

from .._core import Values, matmul, refuse_above
from ..bounds import Form, Params
from ..measures import normalize
from ._problem import FiniteProblem

# Entries of all couplings together: in a bound that forms them, and when a user asks for them.
MAX_DENSE = 20_000_000
MAX_REQUESTED = 500_000_000


class FiniteForm(Form):
    # The problem's optional fields that the form reads.
    needs: ClassVar[tuple[str, ...]] = ()
    # A form that indexes the scenarios by their types cannot take added ones.
    shards: ClassVar = False

    def __check_init__(self) -> None:
        for name in self.needs:
            self.problem._need(name)

    def laws(self) -> tuple[Array, Array]:
        """The weights and the posterior, with exact totals."""
        return normalize(self.problem.weights), normalize(self.problem.posterior)

    def marginal(self) -> Array:
        return matmul(*self.laws())

    def prior(self, params: Params) -> Array:
        if "prior_logits" in params:
            return jax.nn.softmax(params["prior_logits"])
        return self.marginal()

    def refuse_dense(self, levels: int, on_request: bool = False) -> None:
        scenarios, size = self.problem.posterior.shape
        entries = levels * scenarios * size**2
        mend = "tighten(Chain(), problem) works without forming them"
        limit = MAX_REQUESTED if on_request else MAX_DENSE
        refuse_above(entries, limit, "the couplings' entries", mend)


def loss_differences(problem: FiniteProblem) -> Values:
    """loss[u, z] - loss[v, z] as [Z, W, W], taken before any cast so that an offset is harmless."""
    loss = problem._need("loss").T
    mend = "Chain needs only the metric"
    refuse_above(loss.size * loss.shape[1], MAX_DENSE, "the differences of losses", mend)
    return loss[:, :, None] - loss[:, None, :]
