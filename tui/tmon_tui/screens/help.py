"""The keys of the screen that the user is on, and the notes on what they are looking at."""

from __future__ import annotations

from collections.abc import Sequence

from textual.binding import Binding

from tmon import verdict

from ..session import Session
from ..text import Line, line, wrapped


def key_lines(bindings: Sequence[Binding], width: int) -> list[Line]:
    lines = [line("Keys here", "title")]
    for binding in bindings:
        rows = wrapped(binding.tooltip, width - 12)
        lines += [
            [(f"{binding.key_display if i == 0 else '':<12}", "strong"), *row] for i, row in enumerate(rows)
        ]
    return lines


def note_lines(session: Session, width: int) -> list[Line]:
    run, lead = session.run, session.run.rank(session.rank)
    notes = [*session.troubles(), *verdict.caveats(run)]
    lines = [line("Notes", "title")]
    lines += [
        row for note in notes or ["There are none."] for row in wrapped(f"· {note}", width, indent="  ")
    ]
    if lead is not None and lead.hello is not None:
        lines += [
            line(),
            *wrapped(f"Process {lead.hello.pid} on {lead.hello.host}: {lead.hello.command}", width),
        ]
    for path in (path for source in session.monitor.sources for path in getattr(source, "paths", ())):
        lines += wrapped(f"Following {path}", width)
    if run.unreadable:
        lines += [line(), line("Lines that could not be read", "title")]
    for unreadable in run.unreadable:
        lines += [*wrapped(unreadable.source, width, "faint"), *wrapped(unreadable.text, width, most=4)]
    return lines
