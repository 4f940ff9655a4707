"""The plot of what each row leaks."""

import numpy as np

from ..certificates import Leakage
from ._axes import Axes, axes, legend_above, text

# Up to this many rows are named on the axis.
_NAMED = 30


def leakage(leak: Leakage, *, ax: Axes = None) -> Axes:
    """Each row's bound on the advantage of a membership test, from the largest down.

    The bound is ``leak.advantage``. With an accountant it is the lesser of the twins' bound and the
    accountant's, and both of those are drawn too.

    >>> learner = jb.learners.GradientDescent.from_step(
    ...     lambda key: 0.0, lambda w, batch: batch.mean(), steps=1, noise=0.5
    ... )
    >>> jb.plot.leakage(jb.leakage(learner, [0.0] * 9 + [10.0])).get_ylabel()
    'advantage of a membership test'
    """
    if not isinstance(leak, Leakage):
        raise ValueError(f"leak must be what jaxbounds.leakage returned, but is {leak!r:.60}")
    order, ax = leak._ranked(), axes(ax)
    places = np.arange(1, len(order) + 1)
    ax.plot(places, leak.advantage[order], "o", markersize=4, label="confidence bound")
    if leak.accountant:
        twins = leak.twin_advantage[order]
        ax.plot(places, twins, "o", color="gray", fillstyle="none", label="twins' bound")
        most = leak.accountant.advantage
        ax.axhline(most, color="black", linestyle=":", label="accountant")
    ax.plot(places, leak.estimate[order], "_", color="gray", label="twins' estimate")
    if len(order) <= _NAMED:
        names = leak._names()
        ax.set_xticks(places, [text(names[i]) for i in order], rotation=90)
    ax.set(
        xlabel="row" if len(order) <= _NAMED else "rank", ylabel="advantage of a membership test"
    )
    ax.set_ylim(bottom=0)
    legend_above(ax, *ax.get_legend_handles_labels())
    return ax
