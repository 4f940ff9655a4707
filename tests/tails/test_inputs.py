import jax
import numpy as np
import pandas as pd
import pytest

import jaxbounds as jb
from jaxbounds import tails
from jaxbounds.tails._partitions import AudibertBousquet
from jaxbounds.tails._problem import ObservedProblem
from jaxbounds.tails._subgaussian import RelativeEntropy
from jaxbounds.tails._transductive import Transductive

LAW, LOSSES = [0.75, 0.25], [[0, 0, 1], [1, 0, 1]]
BARE = ObservedProblem(LAW, LOSSES)
FULL = ObservedProblem(LAW, LOSSES, ghost_losses=LOSSES, scale=1)

REFUSALS = {
    "posterior must sum to 1": lambda: ObservedProblem([0.5, 0.6], n=3),
    "either losses or n": lambda: ObservedProblem(LAW),
    "n must be positive": lambda: ObservedProblem(LAW, n=0),
    "hypotheses by samples": lambda: ObservedProblem(LAW, np.transpose(LOSSES)),
    "ghost_losses must have shape": lambda: ObservedProblem(LAW, LOSSES, ghost_losses=np.eye(2)),
    "ghost_losses needs losses": lambda: ObservedProblem(LAW, n=3, ghost_losses=LOSSES),
    "losses must be finite": lambda: ObservedProblem(LAW, [[0], [np.nan]]),
    "must lie in loss_range": lambda: ObservedProblem(LAW, LOSSES, loss_range=(0, 0.5)),
    "low <= high": lambda: ObservedProblem(LAW, n=3, loss_range=(1, 0)),
    "exclude each other": lambda: ObservedProblem(LAW, n=3, scale=1, loss_range=(0, 1)),
    "scale must not be negative": lambda: ObservedProblem(LAW, n=3, scale=-1),
    "draw must be the index": lambda: ObservedProblem([1, 0], n=3, draw=1),
    "pass scale= or loss_range=": lambda: RelativeEntropy()(BARE),
    "pass ghost_losses=": lambda: Transductive()(BARE),
    "delta must lie": lambda: RelativeEntropy(delta=0),
    "theta must lie": lambda: RelativeEntropy(theta=1),
    "theta has no part": lambda: tails.SingleDraw(theta=0.5, sharp=False),
    "prior must sum to 1": lambda: RelativeEntropy(prior=[1, 1]),
    "prior must have shape": lambda: RelativeEntropy(prior=[1])(FULL),
    "level_weights must have shape": lambda: Transductive(3, level_weights=LAW),
    "level_weights must be positive": lambda: Transductive(level_weights=[1, 0]),
    "references must have shape": lambda: Transductive(references=[np.eye(3) / 3])(FULL),
    "must be one root": lambda: AudibertBousquet(representatives=[[0, 1]]),
    "representative to itself": lambda: AudibertBousquet(representatives=[[1, 0], [0, 0]]),
    "must not split a cell": lambda: AudibertBousquet(representatives=[[0, 0], [0, 1], [0, 0]]),
    "indices from 0 to 1": lambda: AudibertBousquet(representatives=[[2, 2]]),
    "one of jb.tails": lambda: tails.fit(jb.Chain(), FULL),
    "one or more ObservedProblems": lambda: tails.fit(RelativeEntropy(), []),
    "each posterior": lambda: tails.fit(RelativeEntropy(), [FULL, ObservedProblem([1], n=1)]),
    "must be a FiniteProblem": lambda: tails.observe(FULL, key=0),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused_by_name(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()


def test_containers_and_dtypes_do_not_matter():
    clean = ObservedProblem(np.array(LAW), np.array(LOSSES, float), scale=0.5)
    for losses in (pd.DataFrame(LOSSES), np.array(LOSSES, bool), np.float32(LOSSES)):
        problem = ObservedProblem(pd.Series(LAW), losses, loss_range=[0, 1])
        jax.tree.map(np.testing.assert_array_equal, problem, clean)


def test_compare_says_which_data_is_missing():
    table = jb.compare(ObservedProblem(LAW, LOSSES, loss_range=(0, 1)))
    assert "ghost_losses" in table.omitted["Transductive (Theorem 7)"]
    assert table["Relative entropy"].kind == "confidence bound"
