"""One progress bar per public call."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import Any

from numba.core import event
from tqdm.auto import tqdm

PROGRESS_DELAY_SECONDS = 1.0  # Shorter calls show no bar.

_current_bar: contextvars.ContextVar[Any] = contextvars.ContextVar("bar", default=None)


class _CompilationListener(event.Listener):
    """Shows on the bar why the first call after installation is slow."""

    def __init__(self, bar: Any) -> None:
        self.bar = bar

    def on_start(self, _: object) -> None:
        self.bar.set_description_str("Compiling, once after installing", refresh=False)
        self.bar.update(0)

    def on_end(self, _: object) -> None:
        pass


@contextlib.contextmanager
def open_progress_bar(is_visible: bool) -> Iterator[None]:
    """Open the bar that `track_progress` updates."""
    bar = tqdm(
        total=1,
        disable=not is_visible,
        delay=PROGRESS_DELAY_SECONDS,
        leave=False,
        miniters=0,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}",
    )
    token = _current_bar.set(bar)
    try:
        with bar, event.install_listener("numba:compile", _CompilationListener(bar)):
            yield
    finally:
        _current_bar.reset(token)


def track_progress[T](description: str, items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, and show their progress unless an enclosing loop already owns the bar."""
    items = list(items)
    bar = _current_bar.get()
    if bar is None or bar.disable or hasattr(bar, "owner"):
        yield from items
        return
    for index, item in enumerate(items):
        bar.set_description_str(description, refresh=False)
        bar.update(index / len(items) - bar.n)
        bar.owner = description
        try:
            yield item
        finally:
            del bar.owner
