"""Size limits, and the size of the blocks that work is cut into."""

import math

import psutil

from ._precision import current_device

# A block stays within a CPU core's cache. An accelerator needs far more to be kept busy.
_CPU_BLOCK = 2**21
_ACCELERATOR_SHARE = 1 / 64


class TooLargeError(ValueError):
    """Input past a size limit. `compare` leaves out the row that raises it."""


def refuse_above(count: int, limit: int, what: str, hint: str) -> None:
    if count > limit:
        shown = f"{count:,}" if count < 10**18 else f"about 1e{math.log10(count):.0f}"
        raise TooLargeError(f"{what} number {shown}, and the limit is {limit:,}: {hint}")


def device_memory() -> int:
    """The bytes that the current device has in all."""
    return (current_device().memory_stats() or {}).get("bytes_limit") or (
        psutil.virtual_memory().total
    )


def refuse_memory(needed: float, what: str, hint: str, devices: int = 1) -> None:
    """Raise if `needed` bytes cannot fit on so many devices. CPU devices share one memory."""
    held = device_memory() * (1 if current_device().platform == "cpu" else devices)
    if needed > held:
        raise TooLargeError(
            f"{what} needs about {needed / 1e9:.3g} GB of memory, and there are "
            f"{held / 1e9:.3g} GB: {hint}"
        )


def block_size(item_bytes: float, *, on_cpu: float = _CPU_BLOCK) -> int:
    """How many items to work on at once: `on_cpu` bytes' worth, or a share of a device's memory."""
    cpu = current_device().platform == "cpu"
    budget = on_cpu if cpu else max(on_cpu, _ACCELERATOR_SHARE * device_memory())
    return max(1, int(budget // max(item_bytes, 1)))
