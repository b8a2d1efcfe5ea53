"""Messages on standard error fit a terminal, and are one line each in a file."""

import fcntl
import os
import pty
import struct
import subprocess
import termios

from harness import ENVIRONMENT, TMON, tmon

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
