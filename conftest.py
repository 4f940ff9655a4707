"""Settings that make the tests quick, and the names that every running example may use.

The tests' programs are many and small, so compiling takes longer than running. They are compiled
without optimization, into a cache that the workers share and later runs reuse. Set the variables
below yourself to have it otherwise.
"""

import gc
import importlib.metadata
import os
from pathlib import Path

SETTINGS = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "true",
    "XLA_FLAGS": "--xla_cpu_parallel_codegen_split_count=1",
    "JAX_COMPILATION_CACHE_DIR": str(Path(__file__).parent / ".pytest_cache" / "compiled"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",
    # Each worker has one core.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# The older code generator is quicker. Later versions lack it, and an unknown flag is fatal.
if importlib.metadata.version("jaxlib").startswith("0.10."):
    SETTINGS["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
for name, value in SETTINGS.items():
    os.environ.setdefault(name, value)

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402

import jaxbounds  # noqa: E402


def pytest_collection_finish():
    # Tracing makes many objects, and each collection would walk all the imported modules.
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


@pytest.fixture(autouse=True, scope="session")
def example_names(doctest_namespace):
    doctest_namespace.update(jb=jaxbounds, jax=jax, jnp=jnp, np=np)
