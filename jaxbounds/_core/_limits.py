"""Refusing work that is past a size limit."""

import math


def refuse_above(count: int, limit: int, what: str, mend: str) -> None:
    if count > limit:
        shown = f"{count:,}" if count < 10**18 else f"about 1e{math.log10(count):.0f}"
        raise ValueError(f"{what} number {shown}, and the limit is {limit:,}: {mend}")
