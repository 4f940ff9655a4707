"""Problems with a Gaussian posterior, and the bounds on them."""

# Importing a file registers its forms.
from ..bounds import Row
from . import _chains
from ._form import DONSKER_VARADHAN, EdgeBound, Normal, edge_bound_of, read_normal
from ._information import LowerTailInformation
from ._problem import GaussianProblem

ROWS = (
    Row(
        "Bu-Zou-Veeravalli, lower tail",
        LowerTailInformation(),
        note="The formula of Bu, Zou and Veeravalli is recalled, and was not checked against "
        "their paper.",
    ),
)
