import math

import pytest

from jaxbounds._core.tracing import _compiled


@pytest.fixture(autouse=True, scope="module")
def unoptimized():
    """These programs are small, and compiling them well would take most of the time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_compiled, "_LEVELS", ((math.inf, 0),))
        yield
