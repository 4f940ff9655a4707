"""Memory and memory maps when each call tightens a finite problem of a new shape.

Run: python tests/benchmarks/shapes.py [calls]        (each call compiles for a second or two)
"""

import sys

import numpy as np
import psutil
import timing  # noqa: F401  (it turns the compilation cache off)

import jaxbounds as jb

if __name__ == "__main__":
    calls, process = int(sys.argv[1]) if len(sys.argv) > 1 else 100, psutil.Process()
    print("calls | MB | memory maps")
    for count in range(1, calls + 1):
        symbols, hypotheses = (2 + x for x in divmod(count, 40))
        loss = np.random.default_rng(count).random((hypotheses, symbols))
        law = np.full(symbols, 1 / symbols)
        problem = jb.FiniteProblem.from_learner(loss, law, 1, jb.learners.Gibbs(3.0))
        jb.tighten(jb.Chain(), problem, steps=5, progress=False)
        if count % max(calls // 10, 1) == 0:
            memory, maps = process.memory_info().rss / 1e6, len(process.memory_maps(grouped=False))
            print(count, f"{memory:.0f}", maps, sep=" | ", flush=True)
