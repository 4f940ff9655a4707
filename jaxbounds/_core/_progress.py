"""The one progress bar."""

from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

# The `progress` argument of the public call that is running, for the bars of its parts.
PROGRESS: ContextVar[bool | None] = ContextVar("PROGRESS", default=None)


def progress_bar(total: int, description: str, progress: bool | None) -> Any:
    """A bar on stderr. `progress=None` shows it only once a run has taken five seconds."""
    progress = PROGRESS.get() if progress is None else progress
    return tqdm(
        total=total,
        desc=description,
        disable=progress is False,
        delay=0 if progress else 5,
        mininterval=0.5,
        leave=False,
    )
