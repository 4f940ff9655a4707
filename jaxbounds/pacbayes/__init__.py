"""Risk certificates for real models, and bounds as training objectives."""

from ..measures import kl_inverse
from ._bounds import (
    catoni_bound,
    decorrelation_gap_bound,
    lambda_bound,
    mcallester_bound,
    risk_bound,
    subgaussian_gap_bound,
)
from ._certificate import Certificate
from ._certify import certify
from ._estimates import GapEstimates, estimate_gap
from ._evaluate import certify_counts, certify_posterior
from ._gaussian import CorrelatedGaussian, Gaussian
from ._holdout import HoldOut, holdout
from ._losses import BoundedLoss
from ._models import MLP, Model
from ._network import DrawnNetwork
from ._structured import CovariancePrior, SmoothPrior
from ._tables import LossTable, draw_loss_table
from ._turning import correlate

__all__ = [
    "MLP",
    "BoundedLoss",
    "Certificate",
    "CorrelatedGaussian",
    "CovariancePrior",
    "DrawnNetwork",
    "GapEstimates",
    "Gaussian",
    "HoldOut",
    "LossTable",
    "Model",
    "SmoothPrior",
    "catoni_bound",
    "certify",
    "certify_counts",
    "certify_posterior",
    "correlate",
    "decorrelation_gap_bound",
    "draw_loss_table",
    "estimate_gap",
    "holdout",
    "kl_inverse",
    "lambda_bound",
    "mcallester_bound",
    "risk_bound",
    "subgaussian_gap_bound",
]
