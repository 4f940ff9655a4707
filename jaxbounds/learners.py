"""Built-in learners over finitely many hypotheses."""

from .finite import ERM, Gibbs

__all__ = ["ERM", "Gibbs"]
