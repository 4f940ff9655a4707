"""Built-in learners: two over finitely many hypotheses, and gradient descent."""

from .descent import GradientDescent
from .finite import ERM, Gibbs

__all__ = ["ERM", "Gibbs", "GradientDescent"]
