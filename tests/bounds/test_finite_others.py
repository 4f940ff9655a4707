from tests.bounds.contract import Contract, cases
from tests.bounds.kinds import FINITE, has_levels

case = cases(FINITE, keep=lambda bound: not has_levels(bound))


class TestOtherFiniteBounds(Contract):
    pass
