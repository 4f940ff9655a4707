"""Limits on memory, on a CPU and on devices that are only described to the library."""

import math
from types import SimpleNamespace

import jax
import pytest

from jaxbounds._core import (
    _devices,
    _precision,
    block_size,
    float64,
    memory,
    one_trace,
    refuse_memory,
    shared,
)


def use_device(monkeypatch, platform, stats=None):
    device = SimpleNamespace(platform=platform, memory_stats=lambda: stats)
    for module in (_devices, _precision):
        monkeypatch.setattr(module, "current_device", lambda: device)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 10**8}),
        ("0::/jobs/7", {"jobs/memory.max": 10**8, "jobs/7/memory.max": "max"}),
        ("1:cpu:/\n4:memory:/jobs/7", {"memory/jobs/7/memory.limit_in_bytes": 10**8}),
        # Docker names the host's group, and mounts it as the root.
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 10**8}),
    ],
)
def test_a_containers_limit_is_respected(membership, files, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(_devices, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_devices, "_MEMBERSHIP", tmp_path / "membership")
    refuse_memory(0.9e8, "this", "use less", on_host=True)
    with pytest.raises(ValueError, match=r"about 0\.2 GB of memory, and there are 0\.1 GB"):
        refuse_memory(2e8, "this", "use less", devices=8, on_host=True)


@pytest.mark.parametrize("stats", [None, {"bytes_in_use": 0}])
def test_blocks_for_a_device_of_unknown_size_do_not_follow_the_host(stats, monkeypatch):
    use_device(monkeypatch, "gpu", stats)
    sizes = set()
    for host in (1e9, 2e12):
        monkeypatch.setattr("psutil.virtual_memory", lambda host=host: SimpleNamespace(total=host))
        sizes.add(block_size(1))
        refuse_memory(4e10, "what a large card holds", "")
    assert len(sizes) == 1 and 1e7 < sizes.pop() < 1e9


def test_a_device_and_its_host_have_limits_of_their_own(monkeypatch):
    use_device(monkeypatch, "gpu", {"bytes_limit": 64e12})
    assert block_size(1e6) == 1e6
    refuse_memory(100e12, "this", "", devices=2)
    for options in ({"devices": 1}, {"devices": 2, "on_host": True}):
        with pytest.raises(ValueError, match="this needs"):
            refuse_memory(100e12, "this", "", **options)


def test_what_hosts_agreed_on_lasts_for_one_call():
    with one_trace():
        shared(_devices.Memory, list).append(_devices.Memory(5, math.inf))
        assert memory().host == 5
    assert memory().host > 1e6


def test_a_device_without_float64_or_a_cpu_says_what_to_set(monkeypatch):
    def only_the_accelerator(backend=None):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(jax, "local_devices", only_the_accelerator)
    use_device(monkeypatch, "gpu")
    with float64():
        assert jax.config.jax_enable_x64
    use_device(monkeypatch, "tpu")
    with pytest.raises(ValueError, match="JAX_PLATFORMS=tpu,cpu"), float64():
        pass
