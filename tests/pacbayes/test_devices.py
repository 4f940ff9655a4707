"""Run as a script, this file is one process of a mesh, and prints what it certifies."""

import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

from jaxbounds import pacbayes


def record(model, mesh):
    # The 63 rows, which are also a batch, do not divide among the devices.
    x = np.random.default_rng(0).normal(size=(63, 8))
    options = {"key": jax.random.key(0), "steps": 100, "draws": 32, "mesh": mesh}
    # This optimizer's state holds a key.
    optimizer = optax.noisy_sgd(0.3, eta=1e-6, key=0)
    cert = pacbayes.certify(
        model, x, x[:, 0] > x[:, 1], optimizer=optimizer, correlated=True, **options
    )
    return [cert.value, cert.kl, cert.empirical_risk, cert.n]


def run(devices, *argument_lists):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment = {k: v for k, v in environment.items() if not k.lower().endswith("_proxy")}
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, *arguments], env=environment, stdout=subprocess.PIPE
        )
        for arguments in argument_lists
    ]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    lines = [line for output in outputs for line in output.splitlines()]
    return [json.loads(line[6:]) for line in lines if line.startswith(b"record")]


@pytest.fixture(scope="module")
def single(linear):
    values = record(linear, None)
    assert values[1] > 1 and values[2] < 0.25
    return pytest.approx(values, rel=1e-4)


def test_four_devices_give_the_single_device_value(single):
    assert run(4, []) == [single]


def test_two_processes_give_the_single_device_value(single):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    assert run(2, [port, "0"], [port, "1"]) == [single, single]


if __name__ == "__main__":
    if sys.argv[1:]:
        address = f"127.0.0.1:{sys.argv[1]}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(sys.argv[2]),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    linear = pacbayes.Model(lambda key: jax.random.normal(key, (8,)), lambda w, x: x @ w)
    mesh = jax.make_mesh((2, 2), ("a", "b"))
    with jax.set_mesh(mesh):
        print("\nrecord", json.dumps(record(linear, mesh)), flush=True)
