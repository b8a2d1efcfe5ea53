"""What the commands print fits a terminal, and is whole in a file."""

import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios

from harness import ENVIRONMENT, TMON, tmon
from recordings import record
from tmon.events import Ended, Ending, PeakMemory
from tmon.events.peak import PeakPart
from tmon_tui.cli import main

WIDTH = 40


def on_terminal(*arguments):
    """Returns the lines of standard error, which alone is a terminal."""
    reader, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, WIDTH, 0, 0))
    subprocess.run(
        [*TMON, *arguments], stdout=subprocess.DEVNULL, stderr=terminal, env=ENVIRONMENT, check=False
    )
    text = os.read(reader, 4096).decode()
    os.close(terminal)
    os.close(reader)
    return text.splitlines()


def test_a_message_breaks_between_words_and_keeps_its_command_whole():
    arguments = "violations", "1", "--format", "classic"
    *sentence, command = on_terminal(*arguments)
    assert max(map(len, sentence)) <= WIDTH
    assert command == "Try: tmon diagnostics PID | tmon violations - --format classic"
    assert tmon(*arguments, code=2).stderr == " ".join([*sentence, command]) + "\n"


def test_the_peak_of_memory_fits_a_terminal_and_has_whole_names_in_a_file(tmp_path, capsys, monkeypatch):
    module = "base_model.model.transformer.h.*.attn.c_attn.lora_A.default"
    part = PeakPart("activations", module, 8000, 6, (2, 20, 8), "float32", "NativeLayerNormBackward0")
    peak = PeakMemory(0, 3, "cpu", "backward", module, "MulBackward0", [part], None)
    record(tmp_path, peak, Ended(0, 2.0, Ending.EXITED, 0)).close()
    assert main(["memory", str(tmp_path)]) == 0
    assert module in capsys.readouterr().out.splitlines()[-1]
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(["memory", str(tmp_path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert lines[-1].endswith("2x20x8 float32")
