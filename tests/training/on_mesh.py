"""Prints a bound whose runs are spread over all devices, and how many devices held them."""

import json

import jax
import optax

import jaxbounds as jb
from jaxbounds.training import _simulate


def value(mesh=None):
    learner = jb.learners.GradientDescent(
        lambda key: 0.0,
        lambda w, z: (w - z) ** 2,
        **{"optimizer": optax.sgd(0.1), "steps": 5, "batch_size": 2, "noise": 0.2},
    )
    # Neither two nor three devices divide seven runs.
    problem = jb.TrainingProblem([0.0, 1.0] * 4, learner, 5, loss_range=(0, 1), runs=7, swaps=4)
    return jb.tighten(jb.TotalVariation(), problem, steps=0, mesh=mesh).value


if __name__ == "__main__":
    devices, fetch = [], _simulate.to_numpy

    def watched(tree):
        if isinstance(tree, _simulate.TrialResult):
            devices.append(len({x.index[0].start for x in tree.terms["root"].addressable_shards}))
        return fetch(tree)

    _simulate.to_numpy = watched
    mesh = jax.make_mesh((jax.device_count(),), ("devices",))
    with jax.set_mesh(mesh):
        found = value(mesh)
    print(json.dumps({"devices": min(devices), "value": found}))
