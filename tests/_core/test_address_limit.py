"""Work that cannot fit in a process's address space is refused before any of it is allocated."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import json, os, resource
# Each thread reserves address space, so the limit would otherwise depend on the number of cores.
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9, 4 * 10**9))
import jax.numpy as jnp, numpy as np, optax, jaxbounds as jb

def training(n, steps):
    learner = jb.learners.GradientDescent(
        lambda key: jnp.zeros(()), lambda w, z: (w - z) ** 2, optimizer=optax.sgd(0.1),
        steps=steps, noise=0.1,
    )
    problem = jb.TrainingProblem(np.arange(4.0), learner, n, loss_range=(0, 1), replace=True)
    jb.tighten(jb.TotalVariation(), problem)

def network():
    x = np.random.default_rng(0).normal(size=(20, 784))
    jb.pacbayes.certify(jb.pacbayes.MLP((784, 95_000, 95_000, 2)), x, x[:, 0] > 0, key=0)

def wide(count, **options):
    return jb.learners.GradientDescent(
        lambda key: jnp.zeros(count), lambda w, z: (w[0] - z) ** 2, optimizer=optax.sgd(0.1),
        steps=2, **options,
    )

def run(count, rows):
    options = {"loss": lambda w, z: w[0] > z, "loss_range": (0, 1)}
    jb.pacbayes.certify_run(wide(count, noise=0.1), rows, **options)

P, rows = jb.pacbayes, np.broadcast_to(np.int8(1), (10**10, 1))
cases = {
    "twins of 1e8 weights": lambda: run(10**8, np.arange(50.0)),
    "DP-SGD of 2e9 weights": lambda: wide(2 * 10**9, clip=1, noise_multiplier=1),
    "1e10 rows, one run": lambda: run(1, rows),
    "1e10 rows, leakage": lambda: jb.leakage(wide(1, noise=0.1), rows),
    "1e10 rows, held out": lambda: P.holdout(range(10**10)),
    "1e10 rows, compressed": lambda: P.certify_compression(print, rows, rows),
    "1e10 rows, a network": lambda: P.certify(P.MLP((1, 2)), rows, rows, key=0),
    "n = 2e8": lambda: training(2 * 10**8, 2),
    "n = 1e10": lambda: training(10**10, 2),
    "steps = 1e10": lambda: training(2, 10**10),
    "a 37 GB network": network,
}
for name, case in cases.items():
    try:
        cases[name] = repr(case())
    except Exception as error:
        cases[name] = f"{isinstance(error, ValueError)} {error}"
print(json.dumps(cases))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
def test_each_case_gets_a_value_error_with_its_size():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    answers = json.loads(done.stdout)
    assert len(answers) == 11
    for answer in answers.values():
        assert answer.startswith("True ") and " GB of memory" in answer, answers
