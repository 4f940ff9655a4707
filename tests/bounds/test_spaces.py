from tests.bounds.contract import Contract, cases
from tests.bounds.kinds import SPACE

case = cases(SPACE)


class TestSpaces(Contract):
    pass
