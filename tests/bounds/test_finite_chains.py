from tests.bounds.contract import Contract, cases
from tests.bounds.kinds import FINITE, has_levels

case = cases(FINITE, keep=has_levels)


class TestFiniteChains(Contract):
    pass
