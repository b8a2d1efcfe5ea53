"""Events behave as dataclasses do, though they share their methods."""

import dataclasses

from tmon.events import EpochsWithdrawn, Note, ReinforcementLearning


def test_events_compare_and_hash_by_their_class_and_fields():
    note = Note("run", "topic", "text")
    assert note == dataclasses.replace(note)
    assert note != dataclasses.replace(note, text="other")
    assert len({note, dataclasses.replace(note), EpochsWithdrawn(0)}) == 2
    assert ReinforcementLearning(0, 0) != (0, 0)


def test_an_event_prints_its_fields():
    assert repr(EpochsWithdrawn(3)) == "EpochsWithdrawn(rank=3)"
