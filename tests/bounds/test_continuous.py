from tests.bounds.contract import Contract, cases
from tests.bounds.kinds import CIRCLE, GAUSSIAN

case = cases(GAUSSIAN, CIRCLE)


class TestContinuous(Contract):
    pass
