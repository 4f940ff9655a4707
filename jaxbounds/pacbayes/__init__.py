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
from ._certificate import Certificate, HoldOut
from ._certify import certify
from ._estimates import GapEstimates, estimate_gap
from ._evaluate import certify_counts, certify_posterior
from ._gaussian import Gaussian
from ._losses import BoundedLoss
from ._models import MLP, Model
from ._tables import LossTable, draw_loss_table

__all__ = [
    "MLP",
    "BoundedLoss",
    "Certificate",
    "GapEstimates",
    "Gaussian",
    "HoldOut",
    "LossTable",
    "Model",
    "catoni_bound",
    "certify",
    "certify_counts",
    "certify_posterior",
    "decorrelation_gap_bound",
    "draw_loss_table",
    "estimate_gap",
    "kl_inverse",
    "lambda_bound",
    "mcallester_bound",
    "risk_bound",
    "subgaussian_gap_bound",
]
