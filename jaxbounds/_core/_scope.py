"""What lasts for one public call: work that its parts share, its progress bar, its interruption."""

import contextlib
import io
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm import tqdm

_Value = TypeVar("_Value")

_SHARED: ContextVar[dict[Hashable, Any] | None] = ContextVar("shared", default=None)
# Only the main thread sees Ctrl-C. It passes that on to its workers through this event.
STOP: ContextVar[threading.Event | None] = ContextVar("STOP", default=None)

# The `progress` argument of the public call that is running, for the bars of its parts.
PROGRESS: ContextVar[bool | None] = ContextVar("PROGRESS", default=None)


@contextlib.contextmanager
def one_trace() -> Iterator[None]:
    """The span of one public call, in which a user's code is taken not to change.

    It is a decorator too. An inner span joins the outer one, and so does a thread that runs in a
    copy of the context.
    """
    outer = _SHARED.get()
    token = _SHARED.set({} if outer is None else outer)
    try:
        yield
    finally:
        _SHARED.reset(token)


def shared(key: Hashable, make: Callable[[], _Value]) -> _Value:
    """`make()`, computed once for each key within `one_trace`, and each time outside it."""
    table = _SHARED.get()
    if table is None:
        return make()
    lock, made = table.setdefault(key, (threading.RLock(), []))
    with lock:
        if not made:
            made.append(make())
    return made[0]


def check_interrupt() -> None:
    """Raise KeyboardInterrupt in a worker whose main thread has seen Ctrl-C."""
    if (stop := STOP.get()) and stop.is_set():
        raise KeyboardInterrupt


def progress_bar(total: int, description: str, progress: bool | None) -> Any:
    """A bar on stderr, unless the environment sets TQDM_DISABLE.

    `progress=None` shows it in a terminal or a notebook, once a run has taken five seconds.
    """
    progress = PROGRESS.get() if progress is None else progress
    wanted = _is_watched(sys.stderr) if progress is None else progress
    forbidden = os.environ.get("TQDM_DISABLE", "").lower() not in ("", "0", "false")
    return tqdm(
        total=total,
        desc=description,
        disable=forbidden or not wanted,
        delay=0 if progress else 5,
        mininterval=0.5,
        leave=False,
    )


def _is_watched(stream: Any) -> bool:
    """A notebook's stream is no terminal, but neither is it one of Python's own files."""
    if isinstance(stream, io.TextIOWrapper | io.StringIO):
        return stream.isatty()
    return stream is not None
