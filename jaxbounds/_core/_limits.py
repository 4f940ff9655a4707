"""Size limits, and the size of the blocks that work is cut into."""

import math
from typing import Any

from ._memory import memory
from ._precision import current_device

# A block stays within a CPU core's cache. An accelerator needs far more to be kept busy.
_CPU_BLOCK = 2**21
_ACCELERATOR_SHARE = 1 / 64
# What blocks are sized for where an accelerator does not say how much memory it has.
_SMALL_ACCELERATOR = 8e9
# The least that a row takes in positions, orders and losses, and the rows that always fit.
_ROW_BYTES, _FEW_ROWS = 40, 10**6


class TooLargeError(ValueError):
    """Input past a size limit. `compare` leaves out the row that raises it."""


def refuse_above(count: int, limit: int, what: str, hint: str) -> None:
    if count > limit:
        shown = f"{count:,}" if count < 10**18 else f"about 1e{math.log10(count):.0f}"
        raise TooLargeError(f"{what} number {shown}, and the limit is {limit:,}: {hint}")


def refuse_memory(
    needed: float, what: str, hint: str, devices: int = 1, *, on_host: bool = False
) -> None:
    """Raise if `needed` bytes cannot fit on so many devices, or `on_host`, as NumPy's must.

    CPU devices share one memory.
    """
    there = memory()
    held = there.host if on_host or current_device().platform == "cpu" else devices * there.device
    if needed > held:
        raise TooLargeError(
            f"{what} needs about {needed / 1e9:.3g} GB of memory, and there are "
            f"{held / 1e9:.3g} GB: {hint}"
        )


def refuse_rows(values: Any, name: str) -> None:
    """Raise, before anything is copied, if there are too many rows to index, sort and score."""
    shape = getattr(values, "shape", None)
    rows = shape[0] if shape else len(values) if isinstance(values, list | tuple | range) else 0
    if rows > _FEW_ROWS:
        what, hint = f"reading the {rows:,} rows of {name}", "pass a random subset of them"
        refuse_memory(_ROW_BYTES * rows, what, hint, on_host=True)
        refuse_above(rows, 2**31 - 1, f"the rows of {name}", hint)


def block_size(item_bytes: float, *, on_cpu: float = _CPU_BLOCK) -> int:
    """How many items to work on at once: `on_cpu` bytes' worth, or a share of a device's memory."""
    budget = on_cpu
    if current_device().platform != "cpu":
        held = memory().device
        budget = max(on_cpu, _ACCELERATOR_SHARE * (held if held < math.inf else _SMALL_ACCELERATOR))
    return max(1, int(budget // max(item_bytes, 1)))
