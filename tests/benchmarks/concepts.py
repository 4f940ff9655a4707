"""Draws the picture of docs/concepts.md, and tightens its chain from four priors."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxbounds as jb

POINTS = np.linspace(0, 1, 6)
LEVELS = 3


def draw(ax, plans, posterior):
    laws = [posterior, *plans.sum(1)]
    for level, plan in enumerate(plans):
        for u, v in zip(*np.nonzero(plan > 2e-3), strict=True):
            style = {"linewidth": 14 * plan[u, v], "alpha": 0.45, "solid_capstyle": "butt"}
            ax.plot([level, level + 1], POINTS[[u, v]], color="C7", **style)
    for level, law in enumerate(laws):
        colour = "C0" if level == 0 else "C1" if level == LEVELS else "C7"
        ax.scatter(np.full(len(law), level), POINTS, 330 * law, colour, zorder=2, linewidths=0)
    ax.set_xticks([0, 1.5, LEVELS], ["posterior", "chain of\n3 couplings", "prior"])
    for label, colour in zip(ax.get_xticklabels(), ("C0", "dimgray", "C1"), strict=True):
        label.set_color(colour)
    ax.set(xlim=(-0.35, LEVELS + 0.35), ylim=(-0.1, 1.1))
    ax.tick_params(axis="x", length=0)
    ax.spines[["top", "right", "bottom"]].set_visible(False)


if __name__ == "__main__":
    loss = (POINTS[:, None] - np.arange(2)) ** 2
    problem = jb.FiniteProblem.from_learner(loss, [0.5, 0.5], 2, jb.learners.Gibbs(12.0))
    result = jb.tighten(
        jb.Chain(levels=LEVELS).with_prior(problem.weights @ problem.posterior), problem
    )
    figure, axes = plt.subplots(1, 3, figsize=(9, 3), sharey=True, layout="constrained")
    for ax, s in zip(axes, np.argsort(problem.counts[:, 1]), strict=True):
        draw(ax, result.couplings()[:, s], problem.posterior[s])
        heads = int(problem.counts[s, 1])
        ax.set_title(f"scenario: {heads} of 2 tosses are heads", size=10)
    axes[0].set_ylabel("hypothesis")
    figure.savefig(Path(__file__).parents[2] / "docs" / "concepts.png", dpi=110)
    print(f"truth {problem.true_gap():.4f}, drawn chain {result.value:.4f}")

    problem = jb.examples.finite("mode-erm")
    for w in range(4):
        start = jb.Chain().init(problem) | {"prior_logits": 5.0 * np.eye(4)[w]}
        found = jb.tighten(jb.Chain(), problem, start=start)
        print(f"start at {w}: value {found.value:.5f}, prior {found.prior.round(3)}")
