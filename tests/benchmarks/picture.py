"""Draws the comparison of docs/getting-started.md. Run: python tests/benchmarks/picture.py"""

from pathlib import Path

import jaxbounds as jb
from jaxbounds.report import listed_for

if __name__ == "__main__":
    problem = jb.examples.finite("mean-gibbs")
    rows = [row for row in listed_for(problem) if row.short and row.bound.target == "E gen"]
    figure = jb.plot.comparison(jb.compare(problem, rows)).figure
    figure.savefig(Path(__file__).parents[2] / "docs" / "comparison.png", dpi=110)
