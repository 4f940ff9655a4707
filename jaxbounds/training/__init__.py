"""Real learners, bounded by many runs: by twins, by their losses, or by their weights."""

# Importing a file registers its forms.
from . import _chain, _forms, _transport
from ._bounds import (
    GradientVariance,
    HockeyStick,
    MeasuredGap,
    TotalVariation,
    WeightInformation,
    WholePath,
)
from ._problem import TrainingProblem
from ._rows import ROWS, over_time
