"""Bound over truth on the named finite problems, as a Markdown table.

Run: python tests/benchmarks/tightness.py [--all]
"""

import sys
import time

import timing  # noqa: F401  (it turns the compilation cache off)

import jaxbounds as jb
from jaxbounds.examples import FINITE_NAMES
from jaxbounds.report import listed_for

if __name__ == "__main__":
    columns, times = [], []
    for name in FINITE_NAMES:
        start, problem = time.perf_counter(), jb.examples.finite(name)
        jb.tighten(jb.Chain(), problem, progress=False)
        times.append(time.perf_counter() - start)
        rows = [row for row in listed_for(problem) if row.short or "--all" in sys.argv]
        columns.append(jb.compare(problem, rows, progress=False).to_pandas())
    print("| Bound | Of |", " | ".join(FINITE_NAMES), "|\n|---|---|" + "---:|" * len(columns))
    for label, row in columns[0].iterrows():
        cells = (f"{c['ratio'][label]:.3f}" if label in c.index else "too large" for c in columns)
        print("|", " | ".join([label, row["target"].replace("|", r"\|"), *cells]), "|")
    print("\nSeconds to build each and tighten Chain, compiling included:")
    print(*(f"{seconds:.1f}" for seconds in times))
