from tests.bounds.contract import Contract, cases
from tests.bounds.kinds import OBSERVED

case = cases(OBSERVED)


class TestObserved(Contract):
    pass
