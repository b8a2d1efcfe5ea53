"""The reader as the screens use it: it runs in an asyncio loop, and its view can be frozen."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Sequence

from ..feed.channel import TooManyViewers
from .reader import Reader
from .run import Run
from .snapshot import snapshot
from .source import Source


class Monitor(Reader):
    """Folds events in the event loop. `run` is updated even while the view is frozen, so no alert is delayed."""

    def __init__(self, run: Run, sources: Sequence[Source]) -> None:
        super().__init__(run, sources)
        self.frozen_run: Run | None = None  # A copy of the Run as it was when it was frozen.

    def start(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called in the event loop, as is all that touches the Run."""
        loop = asyncio.get_running_loop()
        context = contextvars.copy_context()

        def fold() -> None:
            self.fold_waiting()
            on_change()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(fold, context=context)

        self.start_polling(wake)

    @property
    def fatal_error(self) -> Exception | None:
        """The first error, if every source has one and there is nothing to show, or a job has no room for us."""
        errors = self.errors
        for error in errors:
            if isinstance(error, TooManyViewers):
                return error
        return errors[0] if len(errors) == len(self.sources) and self.run.is_empty else None

    @property
    def frozen(self) -> bool:
        return self.frozen_run is not None

    def freeze(self) -> None:
        self.frozen_run = snapshot(self.run)

    def thaw(self) -> None:
        self.frozen_run = None
