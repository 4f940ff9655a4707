"""Problems with a Gaussian posterior, and the bounds on them."""

# Importing a file registers its forms.
from ..bounds import Row
from . import _chain, _geodesic
from ._edge_bound import DONSKER_VARADHAN, EdgeBound, orlicz_edge
from ._information import LowerTailInformation
from ._normal import Normal, read_normal
from ._problem import GaussianProblem

ROWS = (
    Row(
        "Bu-Zou-Veeravalli, lower tail",
        LowerTailInformation(),
        note="The formula of Bu, Zou and Veeravalli is recalled, and was not checked against "
        "their paper.",
    ),
)
