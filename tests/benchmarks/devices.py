"""Each main job on the accelerator and on the CPU: agreement, compile time, speed and memory.

    python tests/benchmarks/devices.py [JOB ...]

It needs scikit-learn. Each job runs twice, with two keys, in a new process for each device. The
CPU then loads and verifies what the accelerator saved. The exit status is 1 if anything failed.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from timing import random_problem

import jaxbounds as jb


class Job(NamedTuple):
    # From a key to a result.
    run: Callable
    # How far the devices' values may differ, as a share of them. A search on an accelerator runs in
    # float32 and takes other steps, so it ends at another valid bound.
    tolerance: float
    values: Callable = lambda result: [result.value]
    # What `load` and `verify` need.
    like: object = None
    data: tuple = ()


def digits():
    images, labels = load_digits(return_X_y=True)
    return np.float32(images / 16), labels


def small_problem():
    loss = (np.linspace(0, 1, 24)[:, None] - np.arange(2)) ** 2
    return jb.FiniteProblem.from_learner(loss, [0.7, 0.3], 30, jb.learners.Gibbs(beta=30.0))


def tightening(bound, problem, tolerance, **options):
    return Job(lambda key: jb.tighten(bound, problem, key=key, **options), tolerance, like=problem)


def comparing():
    problem = small_problem()
    rows = [jb.MutualInformation(), jb.Decorrelation(), jb.Coupling()]
    return Job(
        lambda key: jb.compare(problem, rows, key=key),
        0.02,
        lambda table: sorted(result.value for result in table.values()),
    )


def sampled():
    """A learner whose posterior is a product of matrices, which TF32 would leave unnormalized."""
    rng = np.random.default_rng(0)
    table, kernel = np.float32(rng.random((200, 32))), np.float32(rng.dirichlet([0.1] * 32, 32))
    problem = jb.SampledProblem(
        lambda key: jax.random.choice(key, table, (50,)),
        lambda losses: jax.nn.softmax(-50 * losses.mean(0)) @ kernel,
        50,
        loss_range=(0, 1),
    )
    return tightening(jb.MutualInformation(), problem, 1e-3, steps=0)


def langevin():
    return jb.examples.langevin(steps=200, runs=64)


def descent(**options):
    def objective(weights, example):
        return optax.softmax_cross_entropy_with_integer_labels(weights @ example[0], example[1])

    return jb.learners.GradientDescent(
        lambda key: jnp.zeros((10, 64)), objective, optimizer=optax.sgd(0.3), **options
    )


def certifying_a_run():
    def error(weights, example):
        return jnp.argmax(weights @ example[0]) != example[1]

    data, learner = digits(), descent(steps=1000, batch_size=50, noise=0.0245)
    return Job(
        lambda key: jb.pacbayes.certify_run(learner, data, loss=error, loss_range=(0, 1), key=key),
        0.05,
    )


def leaking():
    data = digits()
    learner = descent(steps=100, batch_size=50, clip=1.0, noise_multiplier=1.0, sampling="poisson")
    return Job(
        lambda key: jb.leakage(learner, data, rows=range(4), runs=50, key=key),
        0.02,
        lambda leak: list(leak.twin_advantage),
    )


def certifying(model, rows):
    x, y = (array[:rows] for array in digits())
    return Job(lambda key: jb.pacbayes.certify(model, x, y, key=key, steps=300), 0.1, data=(x, y))


JOBS = {
    "small-chain": lambda: tightening(jb.Chain(), small_problem(), 0.01),
    "large-chain": lambda: tightening(jb.Chain(3), random_problem(2048, 128), 0.05, steps=30),
    "compare": comparing,
    "sampled": sampled,
    "training": lambda: tightening(jb.Coupling(), langevin(), 0.01, steps=0),
    "training-search": lambda: tightening(jb.TotalVariation(), langevin(), 0.1, steps=10),
    "transport": lambda: tightening(jb.Wasserstein(), jb.examples.network(), 0.02),
    "weight-chain": lambda: tightening(jb.SelfNormalizedChain(), jb.examples.network(), 0.05),
    "certify_run": certifying_a_run,
    "leakage": leaking,
    "certify-dense": lambda: certifying(jb.pacbayes.MLP((64, 100, 10)), None),
    "certify-conv": lambda: certifying(jb.pacbayes.ConvNet((8, 8, 1), 10), 600),
}


def measure(name, saved, verify):
    """One job on this process's device. It saves its result, or verifies one that was saved."""
    compiling, times, values = [], [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds * ("backend_compile" in event))
    )
    job = JOBS[name]()
    for key in (0, 1):
        start = time.perf_counter()
        result = job.run(key)
        times.append(time.perf_counter() - start)
        values += map(float, job.values(result))
    device = jax.devices()[0]
    stats = device.memory_stats() or {}
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    resident *= 1 if sys.platform == "darwin" else 1024
    peak = resident if device.platform == "cpu" else stats.get("peak_bytes_in_use")
    found = {"device": device.device_kind, "compile": sum(compiling), "times": times, "peak": peak}
    if hasattr(result, "save") and not verify:
        result.save(saved)
    elif hasattr(result, "save"):
        loaded = jb.load(saved, like=job.like)
        for record in loaded.values() if isinstance(loaded, jb.Comparison) else [loaded]:
            record.verify(*job.data)
    return found | {"values": values, "tolerance": job.tolerance}


def in_process(name, saved, *, on_cpu):
    command = [sys.executable, __file__, name, "--saved", saved, *["--verify"] * on_cpu]
    environment = os.environ | ({"JAX_PLATFORMS": "cpu"} if on_cpu else {})
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"on the {'CPU' if on_cpu else 'device'}: {done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def line(name, device, cpu):
    """A job's line of the table, and whether the two devices agree."""
    apart = np.max(np.abs(np.divide(device["values"], cpu["values"]) - 1))
    peaks = ["?" if x["peak"] is None else f"{x['peak'] / 1e9:.2f}" for x in (device, cpu)]
    cells = [
        name,
        device["device"],
        f"{device['values'][0]:.4g}; {cpu['values'][0]:.4g}",
        f"{apart:.1e} of {cpu['tolerance']:g}" + " FAILED" * (not apart <= cpu["tolerance"]),
        f"{device['compile']:.1f}; {cpu['compile']:.1f}",
        "; ".join(f"{x:.2f}" for x in device["times"]),
        "; ".join(f"{x:.2f}" for x in np.divide(cpu["times"], device["times"])),
        "; ".join(peaks),
    ]
    return f"| {' | '.join(cells)} |", apart <= cpu["tolerance"]


def main(names):
    # This process never starts a back end, so it takes none of the accelerator's memory.
    print(f"jax {jax.__version__}. Without an accelerator, the device is the CPU too.\n")
    print(
        "| Job | Device | Value: device; CPU | Apart, of allowed | Seconds compiling: device; CPU "
        "| Seconds on the device: first call; second | Speed-up: first; second "
        "| Peak GB: device; CPU |\n" + "|---" * 8 + "|"
    )
    passed = True
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            saved = str(Path(folder) / "result.npz")
            try:
                text, agree = line(name, *(in_process(name, saved, on_cpu=x) for x in (0, 1)))
            except RuntimeError as error:
                text, agree = f"{name} FAILED {error}", False
        print(text, flush=True)
        passed &= bool(agree)
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", help=f"by default all: {', '.join(JOBS)}")
    parser.add_argument("--saved", help=argparse.SUPPRESS)
    parser.add_argument("--verify", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"unknown jobs: {', '.join(unknown)}")
    if options.saved:
        print(json.dumps(measure(options.jobs[0], options.saved, options.verify)))
    else:
        sys.exit(not main(options.jobs or list(JOBS)))
