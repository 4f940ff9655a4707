"""Built-in learners: two over finitely many hypotheses, and gradient descent."""

from .finite import ERM, Gibbs
from .training import GradientDescent

__all__ = ["ERM", "Gibbs", "GradientDescent"]
