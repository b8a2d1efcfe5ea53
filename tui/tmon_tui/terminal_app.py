"""How every tmon screen treats the terminal."""

from __future__ import annotations

import asyncio
import gc
import signal
import sys
from pathlib import Path
from typing import TypeVar

from textual.app import App
from textual.binding import Binding

from .widgets.lines import Lines

T = TypeVar("T")


class TerminalApp(App[T], inherit_bindings=False):
    """Draws in the terminal's own colours, and gives the terminal back as it was however it is ended."""

    CSS_PATH = Path(__file__).with_name("tmon.tcss")
    ENABLE_COMMAND_PALETTE = False
    BINDINGS = [Binding("ctrl+c", "quit", priority=True), Binding("ctrl+z", "suspend_process", priority=True)]

    def __init__(self) -> None:
        super().__init__(ansi_color=True)
        self.animation_level = "none"

    def take_over(self, ascii_only: bool) -> T | None:
        """Leaves the mouse to the terminal, so that selecting text works as ever."""
        Lines.ascii_only = ascii_only or "utf" not in (sys.stdout.encoding or "").lower()
        # A key must not wait for a collection of all that has been loaded, or long for a reading thread.
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)
        sys.setswitchinterval(0.001)

        async def run() -> T | None:
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
                asyncio.get_running_loop().add_signal_handler(number, self.exit)  # Or the terminal stays raw.
            return await self.run_async(mouse=False)

        return asyncio.run(run())
