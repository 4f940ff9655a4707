import jaxbounds as jb
from tests.bounds.contract import Contract, cases
from tests.bounds.kinds import SPLITS, TRAINING

# WholePath runs the other rows' forms with gains of 1, as GradientVariance does its own, and
# WeightInformation is the chain's form with one level.
SAME_FORM = jb.WholePath | jb.WeightInformation
case = cases(TRAINING, SPLITS, keep=lambda bound: not isinstance(bound, SAME_FORM))


class TestTraining(Contract):
    pass
