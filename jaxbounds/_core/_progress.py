"""The one progress bar."""

from typing import Any

from tqdm import tqdm


def progress_bar(total: int, description: str, progress: bool | None) -> Any:
    """A bar on stderr. `progress=None` shows it only once a run has taken five seconds."""
    return tqdm(
        total=total,
        desc=description,
        disable=progress is False,
        delay=0 if progress else 5,
        mininterval=0.5,
        leave=False,
    )
