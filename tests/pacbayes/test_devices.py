"""Meshes and accelerators.

Run as a script, this file is one process of a mesh, and prints what it certifies.
"""

import json
import os
import socket
import subprocess
import sys
import types

import jax
import numpy as np
import optax
import pytest

from jaxbounds import pacbayes
from jaxbounds.pacbayes import _eigenbasis, _examples, _search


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


@pytest.fixture
def accelerator(monkeypatch):
    """Sends `certify` along its paths for an accelerator."""
    for module in (_eigenbasis, _examples, _search):
        monkeypatch.setattr(module, "current_device", lambda: types.SimpleNamespace(platform="gpu"))


def test_data_is_sent_to_an_accelerator_once_and_gives_the_same_value(
    single, linear, accelerator, monkeypatch
):
    sent, batch = [], _examples.Examples.batch
    monkeypatch.setattr(
        _examples.Examples, "batch", lambda *a, **k: sent.append(batch(*a, **k)) or sent[-1]
    )
    assert record(linear, None) == single
    assert len(sent) > 100 and isinstance(sent[0].x, jax.Array)
    assert all(each.x is sent[0].x for each in sent)


def test_groups_parts_and_a_reference_give_the_same_value_on_an_accelerator(linear, request):
    x = np.random.default_rng(0).normal(size=(63, 8))
    y, options = x[:, 0] > x[:, 1], {"key": 0, "steps": 20, "batch_size": 32, "draws": 4}
    options |= {"loss": pacbayes.LogLoss(), "reference": lambda row: row[0], "correlated": False}
    options |= {"groups": np.arange(63) // 3, "by": y}
    on_cpu = pacbayes.certify(linear, x, y, **options).value
    request.getfixturevalue("accelerator")
    assert pacbayes.certify(linear, x, y, **options).value == pytest.approx(on_cpu, rel=1e-4)


def test_an_accelerator_makes_as_many_passes_in_fewer_steps(request):
    examples = types.SimpleNamespace(model=types.SimpleNamespace(footprint=100))
    search = _search.Search(examples, 0, 0.05, None, None, None, None)
    steps, size = search.size(10_000)
    request.getfixturevalue("accelerator")
    fewer, wider = search.size(10_000)
    assert fewer < steps and fewer * wider == steps * size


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
