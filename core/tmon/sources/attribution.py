"""Marks a probe's events with the run and the rank that they belong to."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..events import Event, Finding, Metric, Note


def attributed(event: Event, run: str, rank: int, lead: bool) -> Event | None:
    """Every rank logs much the same objective, so only the lead rank's is kept."""
    if isinstance(event, Metric) and not lead:
        return None
    changes: dict[str, Any] = {"run": run} if isinstance(event, Finding | Metric | Note) else {}
    if getattr(event, "rank", rank) != rank:
        changes["rank"] = rank
    return dataclasses.replace(event, **changes) if changes else event  # type: ignore[type-var]
