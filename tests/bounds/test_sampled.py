from tests.bounds.contract import Contract, cases
from tests.bounds.kinds import SAMPLED

case = cases(SAMPLED)


class TestSampled(Contract):
    pass
