"""The stacks of this process's threads. Reading them runs none of the job's code, and needs no hook."""

from __future__ import annotations

import threading

from ...common.threads import THREAD_FILE
from ...events import ThreadStack
from ...stacks.meaning import with_training_marked, without_our_wrappers
from ..hooks.calls import calls_of, frames_of, running_threads


def own_threads(training_thread: int | None = None) -> tuple[ThreadStack, ...]:
    """Returns the stacks of all threads but the probe's. Without `training_thread`, it guesses which one trains."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main = threading.main_thread().ident
    ours = threading.get_ident()
    others = [ident for ident in running_threads() if ident != ours]
    found = {ident: without_our_wrappers(frames_of(calls_of(ident))) for ident in others}
    found = {
        ident: calls for ident, calls in found.items() if not (calls and calls[-1].file.endswith(THREAD_FILE))
    }
    threads = [
        ThreadStack(names.get(ident, str(ident)), found.get(ident, ()), ident == training_thread)
        for ident in dict.fromkeys(filter(None, [main, training_thread, *found]))
    ]
    return with_training_marked(threads)
