"""What lasts for one public call: work that its parts share, and its interruption."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

_Value = TypeVar("_Value")

_SHARED: ContextVar[dict[Hashable, Any] | None] = ContextVar("shared", default=None)
# Only the main thread sees Ctrl-C. It passes that on to its workers through this event.
STOP: ContextVar[threading.Event | None] = ContextVar("STOP", default=None)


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
