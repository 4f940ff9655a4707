"""Problems with a Gaussian posterior, and the bounds on them."""

# Importing a file registers its forms.
from ..bounds import Row
from . import _chain, _geodesic  # noqa: F401
from ._information import LowerTailInformation
from ._price import DONSKER_VARADHAN, Price, orlicz_price
from ._problem import GaussianProblem

ROWS = (Row("Bu-Zou-Veeravalli, lower tail", LowerTailInformation()),)

__all__ = ["DONSKER_VARADHAN", "ROWS", "GaussianProblem", "Price", "orlicz_price"]
