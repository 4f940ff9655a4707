"""Real learners, bounded by pairs of runs that differ in one example."""

# Importing the file registers its forms.
from . import _forms
from ._bounds import GradientVariance, HockeyStick, TotalVariation, WholePath
from ._problem import TrainingProblem
from ._rows import ROWS, over_time
