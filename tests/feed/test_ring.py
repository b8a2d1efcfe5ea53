import os
import tempfile

from hypothesis import given, settings
from hypothesis import strategies as st

from tmon.feed.ring import RingReader, RingWriter

SIZE = 1024


def ring(file):
    return RingWriter(file.fileno(), 0, SIZE), RingReader(file.fileno(), 0, SIZE)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.binary(max_size=300), max_size=12)))
def test_a_reader_gets_the_newest_frames_whole_and_in_order_and_knows_when_it_missed_some(bursts):
    with tempfile.TemporaryFile() as file:
        writer, reader = ring(file)
        for burst in bursts:
            lost = reader.lost_bytes
            for payload in burst:
                writer.write(payload)
            read = reader.read()
            assert read == burst[len(burst) - len(read) :]
            assert bool(read) == bool(burst)
            assert (reader.lost_bytes > lost) == (len(read) < len(burst))


def test_a_corrupt_frame_is_a_gap_and_its_neighbours_are_read():
    with tempfile.TemporaryFile() as file:
        writer, reader = ring(file)
        for payload in (b"first", b"second", b"third"):
            writer.write(payload)
        os.pwrite(file.fileno(), b"X", os.pread(file.fileno(), SIZE, 0).index(b"second"))
        assert reader.read() == [b"first", b"third"]
        assert reader.lost_bytes
