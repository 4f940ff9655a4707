"""Prints what a mesh of all devices gives. With arguments it is one of two processes."""

import contextlib
import json
import sys
from unittest import mock

import jax
import numpy as np
import optax

import jaxbounds as jb


class Rows(jb.Bound):
    """A parameter for each scenario, which a mesh must pad too."""

    def init(self, problem):
        return {"x": 0 * problem.weights}

    def __call__(self, problem, params):
        return 1 + problem.weights @ (params["x"] - problem.posterior[:, 0]) ** 2


# These searches are short, and compiling them well would take most of the time.
@mock.patch("jaxbounds._core.tracing._compiled._LEVELS", ((np.inf, 0),))
def figures(mesh=None):
    rng = np.random.default_rng(0)
    # Eleven scenarios, which neither two nor three devices divide. Nor do three divide the 32 to
    # which a chain pads them.
    laws = rng.dirichlet(np.ones(11)), rng.dirichlet(np.ones(3), 11)
    problem = jb.FiniteProblem(*laws, 1 - np.eye(3), 5, scales=1)
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        chain = jb.tighten(jb.Chain(levels=2), problem, steps=20, mesh=mesh)
        values = [chain.value, *chain.prior, *chain.params["log_tilts"][0].sum(1)]
    again = jb.tighten(jb.Chain(levels=2), problem, steps=10, start=chain, mesh=mesh)
    prior = jb.tighten(jb.Decorrelation(), problem, mesh=mesh)
    noisy = optax.noisy_sgd(1.0, eta=1e-20, key=0)
    own = jb.tighten(Rows(), problem, optimizer=noisy, steps=10, mesh=mesh)
    return [*values, again.value, prior.value, own.value, *own.params["x"]]


def refusal(mesh):
    """What this host says when only the last one is short of memory."""
    limit = 2000 if jax.process_index() == jax.process_count() - 1 else 1e12
    problem = jb.FiniteProblem(np.full(30, 1 / 30), np.eye(3)[np.arange(30) % 3], 1 - np.eye(3), 5)
    with mock.patch("jaxbounds._core._devices._container_limit", lambda: limit):
        try:
            jb.tighten(jb.Chain(), problem, mesh=mesh)
        except ValueError as error:
            return str(error)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        address, index = sys.argv[1], int(sys.argv[2])
        jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    mesh = jax.make_mesh((jax.device_count(),), ("devices",))
    print(json.dumps({"devices": mesh.size, "figures": figures(mesh), "refusal": refusal(mesh)}))
