"""The kinds of event."""

from __future__ import annotations

from collections.abc import Hashable


class Event:
    """Something that a source has learnt."""


class ProbeEvent(Event):
    """An event that a probe sends, and so one that the feed and recordings carry.

    A subclass is declared with `@value_class`, and is carried under its own name in lower case. A field that is added
    after a release needs a default, so that older recordings still open.
    """


class RankState(ProbeEvent):
    """A fact about one rank that stands until a later event of the same class and `part` replaces it.

    A viewer gets the latest however late it comes. `Run.states` holds them.
    """

    rank: int

    @property
    def part(self) -> Hashable:
        """What it describes, for a class of which a rank has several at once."""
        return None


class RankFact(ProbeEvent):
    """Something that a task has measured in one rank: typed fields, and no threshold, advice or sentence.

    Rules get it before the row of its `step`, so it must be sent before that row is made. The feed keeps facts
    for viewers that come later, and drops the oldest if there are very many.
    """

    rank: int
    step: int

    @property
    def part(self) -> Hashable | None:
        """What it describes, if it replaces the last fact of its class on that part. The latest is never dropped."""
        return None
