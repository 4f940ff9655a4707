"""Memory and time when a small sampled problem is built and tightened again and again.

Run: python tests/benchmarks/rebuild.py [calls] [--changing]

Each call has another temperature. With --changing it also has another program, and compiles.
"""

import argparse
import time

import jax
import psutil

import jaxbounds as jb


def call(beta, power=1):
    problem = jb.SampledProblem(
        lambda key: jax.random.bernoulli(key, 0.3, (50, 8)),
        lambda errors: jax.nn.softmax(-beta * errors.mean(0) ** power),
        50,
        loss_range=(0, 1),
        draws=256,
    )
    return jb.tighten(jb.MutualInformation(), problem, steps=5, progress=False).value


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("calls", type=int, nargs="?", default=1000)
    parser.add_argument("--changing", action="store_true")
    options, process = parser.parse_args(), psutil.Process()
    print("calls | MB | memory maps | CPU s for the last call")
    for count in range(1, options.calls + 1):
        start = time.process_time()
        call(40.0 + count / 100, count if options.changing else 1)
        seconds = time.process_time() - start
        if count <= 2 or count % max(options.calls // 10, 1) == 0:
            memory, maps = process.memory_info().rss / 1e6, len(process.memory_maps(grouped=False))
            print(count, f"{memory:.0f}", maps, f"{seconds:.3f}", sep=" | ", flush=True)
