"""Risk certificates for real models, and bounds as training objectives."""

from ..certificates import (
    Compression,
    HoldOut,
    RunCertificate,
    certify_compression,
    certify_run,
    holdout,
    run_objective,
)
from ..measures import kl_inverse
from ._certify import certify
from ._formulas import (
    catoni_bound,
    decorrelation_gap_bound,
    lambda_bound,
    mcallester_bound,
    risk_bound,
    subgaussian_gap_bound,
)
from .certificates._certificate import Certificate
from .certificates._issuing import certify_counts, certify_posterior
from .certificates._network import DrawnNetwork
from .inputs._convnet import ConvNet
from .inputs._losses import BoundedLoss
from .inputs._models import MLP, Model
from .laws._gaussian import CorrelatedGaussian, Gaussian
from .laws._structured import CovariancePrior, SmoothPrior
from .search._turning import correlate
from .tables._estimates import GapEstimates, estimate_gap
from .tables._tables import LossTable, draw_loss_table

__all__ = [
    "MLP",
    "BoundedLoss",
    "Certificate",
    "Compression",
    "ConvNet",
    "CorrelatedGaussian",
    "CovariancePrior",
    "DrawnNetwork",
    "GapEstimates",
    "Gaussian",
    "HoldOut",
    "LossTable",
    "Model",
    "RunCertificate",
    "SmoothPrior",
    "catoni_bound",
    "certify",
    "certify_compression",
    "certify_counts",
    "certify_posterior",
    "certify_run",
    "correlate",
    "decorrelation_gap_bound",
    "draw_loss_table",
    "estimate_gap",
    "holdout",
    "kl_inverse",
    "lambda_bound",
    "mcallester_bound",
    "risk_bound",
    "run_objective",
    "subgaussian_gap_bound",
]
