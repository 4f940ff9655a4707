import math

import pytest

from jaxbounds._core.tracing import _compiled

pytest.register_assert_rewrite("tests.bounds.contract")


@pytest.fixture(autouse=True, scope="module")
def unoptimized():
    """Each program runs a few times here, and compiling it well would take longer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_compiled, "_LEVELS", ((math.inf, 0),))
        yield
