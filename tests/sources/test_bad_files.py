import gzip
import time

import pytest

from fixtures.file_runs import read, read_text
from tmon.errors import TmonError
from tmon.formats.text import MAX_LINE_BYTES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\r\n \n", "is empty"),
        (gzip.compress(b"epoch 1 loss 0.5\n")[:10] + b"\xff" * 20, "damaged gzip"),
        ("epoch 1 loss 0.5\n".encode("utf-16"), "iconv"),
        (b"x" * (MAX_LINE_BYTES + 1), "longer than tmon's limit of 16 MiB"),
        (b"[" * 200_000, "limit of 64 levels"),
        (b'{"a":\n' * 200_000, "limit of 64 levels"),
        (b"[\n" * 200_000, "limit of 64 levels"),
    ],
    ids=["empty", "blank", "gzip", "utf16", "long_line", "deep_line", "deep_objects", "deep_lists"],
)
def test_a_file_that_cannot_be_used_is_refused_with_its_name_and_the_cause(tmp_path, content, cause):
    with pytest.raises(TmonError, match=rf"train\.log.*{cause}"):
        read_text(tmp_path, content)


def test_a_missing_path_and_a_directory_without_logs_are_refused(tmp_path):
    with pytest.raises(TmonError, match="absent does not exist"):
        read(tmp_path / "absent")
    with pytest.raises(TmonError, match="holds no log"):
        read(tmp_path)


def test_undecodable_bytes_spoil_nothing_else(tmp_path):
    assert read_text(tmp_path, b"caf\xe9\nepoch 1 loss 0.5 \xff\n").values("loss") == {(1, "train"): 0.5}


@pytest.mark.parametrize(
    "piece", [" ", "1", "a", "a.", "[", "1,", "epoch ", "loss=", "module=", '"\\', "a/", "1%|"]
)
@pytest.mark.parametrize("length", [19_000, 1_000_000])
def test_a_long_line_of_anything_is_passed_over_quickly(tmp_path, piece, length):
    started = time.process_time()
    run = read_text(tmp_path, f"epoch 1 loss 0.5\nx module= {piece * (length // len(piece))}\n")
    assert run.values("loss") == {(1, "train"): 0.5}
    assert time.process_time() - started < 1
