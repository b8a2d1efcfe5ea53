import os
import random
import tempfile

import pytest

from recordings import HELLO, sample, step
from tmon.events import Done, Finding, Metric, Note, Sample, Steps
from tmon.feed import codec, journal
from tmon.feed.lanes import FeedReader, FeedWriter
from tmon.probe.service.event_queue import EventQueue
from tmon.probe.service.publisher import Publisher


@pytest.fixture
def fd():
    with tempfile.TemporaryFile() as file:
        yield file.fileno()


def send(writer, *events):
    for event in events:
        writer.add(event, codec.encode(event))
    writer.commit()


def received(reader):
    return list(map(codec.decode, reader.read()))


def hit(tensor, number=0):
    return Finding("*: max > 0", "warning", f"Hit on step {number}.", f"{tensor}.output", 0, number, 0)


def big_sample(count):
    return Sample(
        0,
        0,
        0.0,
        True,
        ["a"] * count,
        [""] * count,
        [()] * count,
        [""] * count,
        [""] * count,
        bytes(96 * count),
    )


def test_every_one_of_28800_hits_reaches_a_viewer_that_was_suspended_and_one_that_came_late(fd):
    publisher, suspended = Publisher(FeedWriter(fd, 0), None), FeedReader(fd, 0)
    for event in (HELLO, *map(hit, range(28_800)), *[big_sample(2000)] * 40):
        publisher.put(event)
    while publisher.backlog:
        publisher.flush()
    for reader in (suspended, FeedReader(fd, 0)):
        kinds = list(map(codec.kind_of, set(payloads := reader.read())))
        assert (codec.decode(payloads[0]), kinds.count("finding")) == (HELLO, 28_800)
    assert suspended.bulk.lost_bytes


def test_events_keep_their_order_across_the_lanes(fd):
    writer, reader = FeedWriter(fd, 0), FeedReader(fd, 0)
    events = [HELLO, sample(0), Steps(0, [step(0)]), hit("a"), sample(1), Done(0, "x")]
    send(writer, *events)
    assert received(reader) == events


def test_summaries_cannot_push_out_steps(fd):
    writer, reader = FeedWriter(fd, 0), FeedReader(fd, 0)
    for number in range(50):
        send(writer, Steps(0, [step(number)]), big_sample(1000))
    assert sum(codec.kind_of(payload) == "steps" for payload in reader.read()) == 50
    assert (bool(reader.bulk.lost_bytes), reader.steps.lost_bytes) == (True, 0)


def test_an_event_larger_than_the_ring_arrives_and_so_does_the_next(fd):
    writer, reader = FeedWriter(fd, 0), FeedReader(fd, 0)
    send(writer, big_sample(40_000), sample(1))
    assert [len(event.names) for event in received(reader)] == [40_000, 1]
    assert received(FeedReader(fd, 0)) == []


@pytest.mark.parametrize("seed", range(3))
def test_readers_at_any_pace_end_with_the_latest_of_each_and_the_journal_stays_small(fd, seed, monkeypatch):
    monkeypatch.setattr(journal, "_SLACK_BYTES", 500)
    draw, writer, latest, readers = random.Random(seed), FeedWriter(fd, 0), {}, []
    for number in range(600):
        events = [hit(draw.randrange(30), number) for _ in range(draw.randrange(4))]
        send(writer, *events)
        latest |= {event.tensor: event for event in events}
        if number % 100 == 0:
            readers.append((FeedReader(fd, 0), {}, draw.random() ** 3))
        for reader, known, pace in readers:
            if draw.random() < pace or number == 599:
                known |= {event.tensor: event for event in received(reader)}
                assert known == latest
    assert os.fstat(fd).st_size < (6 << 20) + 6 * sum(len(codec.encode(event)) for event in latest.values())


def test_a_later_viewer_gets_no_answer_meant_for_another_and_nothing_of_an_earlier_spell(fd):
    writer, early = FeedWriter(fd, 0), FeedReader(fd, 0)
    send(writer, hit("a"), Done(0, "x"))
    assert received(FeedReader(fd, 0)) == [hit("a")]
    writer.start_afresh()
    send(writer, hit("a", 1))
    assert received(FeedReader(fd, 0)) == [hit("a", 1)]
    assert received(early) == [hit("a"), Done(0, "x"), hit("a", 1)]


def test_endless_batch_values_push_out_no_validation_and_the_viewer_that_missed_some_knows(fd, monkeypatch):
    monkeypatch.setattr(journal, "POOL_BYTES", 5000)
    writer, steady = FeedWriter(fd, 0), FeedReader(fd, 0)
    validation, count = Metric("", 1, 0, "valid", "loss", 1.0), 0
    for event in (validation, *(Metric("", 1, number, "train", "loss", 1.0) for number in range(200))):
        send(writer, event)
        count += len(steady.read())
    late = FeedReader(fd, 0)
    assert received(late)[0] == validation
    assert (count, steady.journal.missed_evicted, late.journal.missed_evicted) == (201, False, True)


def test_a_damaged_record_is_noticed_and_its_neighbours_are_read(fd):
    writer, reader = FeedWriter(fd, 0), FeedReader(fd, 0)
    send(writer, hit("a"), Note("", "t", "second"), hit("b"))
    os.pwrite(fd, b"X", os.pread(fd, 7 << 20, 0).index(b"second"))
    assert (received(reader), reader.journal.damaged) == ([hit("a"), hit("b")], True)


def test_the_queue_in_the_job_is_bounded_and_keeps_the_latest_of_every_finding():
    queue = EventQueue()
    for number in range(10):
        for tensor in range(3000):
            queue.put(hit(tensor, number))
            queue.put(sample(number))
    assert (len(queue) <= 7000, queue.dropped) == (True, 28_000)
    events = [queue.take() for _ in range(len(queue))]
    latest = {event.tensor: event.last_step for event in events if isinstance(event, Finding)}
    assert (len(latest), set(latest.values())) == (3000, {9})
