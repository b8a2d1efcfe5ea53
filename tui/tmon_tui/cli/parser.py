"""Every command and option."""

from __future__ import annotations

import argparse
import textwrap

from tmon import __version__

from ..examples import FAULTS, fault_lines

TYPE_CHECKING = False  # `typing` would take a third of the time of `tmon --help`.
if TYPE_CHECKING:
    from collections.abc import Callable


_EXAMPLES = """\
examples:
  tmon demo                                  try it on a small job
  tmon attach 4121                           look inside a running job
  tmon violations 4121 --steps 50            list what is wrong with it
  tmon run --record rec -- python train.py   watch a job from its start
  tmon open rec                              or a log, a folder, a checkpoint

Run `tmon COMMAND --help` for a command's options. The exit code is 0 on
success, 1 if a check found an error or a difference, and 2 if tmon failed."""
_SOURCE = "a pid, a path, or - for standard input (write ./123 for a file of that name)"
_HELP_WIDTH = 79


def _number(kind: type, least: float, most: float = float("inf")) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value: float = kind(text.removesuffix("%"))
        except ValueError:
            value = float("nan")
        if not least <= value <= most:
            bounds = f"of at least {least:g}" if most == float("inf") else f"from {least:g} to {most:g}"
            noun = "whole number" if kind is int else "number"
            raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} {bounds}")
        return value

    return parse


def _command(text: str) -> str:
    if not text.strip():  # As from a variable that is not set.
        raise argparse.ArgumentTypeError("the command is empty")
    return text


def _path(action: argparse.Action) -> None:
    """Has the shell complete this argument with file names."""
    action.complete = {"bash": "_shtab_compgen_files", "zsh": "_files", "tcsh": "f"}  # type: ignore[attr-defined]


def _add_rules(parser: argparse.ArgumentParser, watches: bool = True) -> None:
    add = parser.add_argument_group("rules").add_argument
    parser.set_defaults(watch=[])
    if watches:
        add(
            "--watch",
            metavar="RULE",
            action="append",
            help="warn when a condition holds, such as '*.param_grad: abs_mean < 1e-9'",
        )
    _path(
        add(
            "--rules",
            metavar="FILE",
            action="append",
            default=[],
            help="read watchpoints, rules to ignore and settings from a TOML file",
        )
    )
    _path(
        add(
            "--plugin",
            metavar="FILE.py",
            action="append",
            default=[],
            help="load your own rules and trainer profiles from a Python file",
        )
    )


def _add_from_step(add: Callable[..., object]) -> None:
    add("--from-step", metavar="K", type=_number(int, 0), default=0, help="begin at step K")


def _add_timeout(add: Callable[..., object]) -> None:
    about = "give up on a job that is idle for S seconds, or never with 0 (default: 60)"
    add("--timeout", metavar="S", type=_number(float, 0), default=60, help=about)


def _add_job_options(parser: argparse.ArgumentParser, steps: str, waits: bool = True) -> None:
    add = parser.add_argument_group("on a running job").add_argument
    add(
        "--budget",
        metavar="PCT",
        type=_number(float, 0.001, 100),
        help="limit the overhead to this percentage of the job's time (default: 1)",
    )
    add(
        "--every",
        metavar="N",
        type=_number(int, 1),
        help="sample every tensor on each Nth step, whatever the overhead",
    )
    add(
        "--hunt",
        action="store_true",
        help="check every op for the first NaN or Inf; this is slow, and can change the last bits of results",
    )
    add("--hunt-on-fault", action="store_true", help="hunt for a while after a NaN that may occur again")
    parser.add_argument(
        "--only",
        metavar="GLOB",
        action="append",
        default=[],
        help="sample, trace, dump and show only these modules and those inside them; the NaN check covers all",
    )
    _path(
        add(
            "--record",
            metavar="DIR",
            help="write a recording, until tmon detaches; under `tmon run`, until the job ends",
        )
    )
    add(
        "--keep-batches",
        action="store_true",
        help="let recordings and alerts hold the examples' text and images, and not only counts and losses",
    )
    _path(add("--dump", metavar="DIR", help="save every op's outputs, for one step or --steps"))
    add(
        "--max-gb",
        metavar="GB",
        type=_number(float, 1e-6),
        default=4,
        help="limit the size of a dump, or of a script's tensors (default: 4)",
    )
    _add_from_step(add)
    add("--steps", metavar="N", type=_number(int, 0), help=steps)
    if waits:
        _add_timeout(add)
    _add_rules(parser)


def _add_alert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--on-finding",
        metavar="COMMAND",
        type=_command,
        help="run this shell command for each new warning or error, with its JSON on standard input",
    )


def _add_look(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ascii", action="store_true", help="draw the screens without Unicode")


def _add_format(parser: argparse.ArgumentParser, classic: bool = False) -> None:
    choices = ["table", "json", "csv"]
    about = "the output format (default: table)"
    if classic:
        choices.append("classic")
        about += "; classic is what the Perl scripts of icefall and Kaldi print"
    parser.add_argument("--format", choices=choices, default="table", help=about)


def build_parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    about = "htop for the inside of a PyTorch training run."
    parser = argparse.ArgumentParser(prog="tmon", description=about, epilog=_EXAMPLES, formatter_class=layout)
    parser.add_argument("--version", action="version", version=f"tmon {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, *examples: str, more: str = "") -> argparse.ArgumentParser:
        """Adds a command. `summary` is its line in the list of commands, and `more` follows it in its own help."""
        epilog = "examples:" + "".join(f"\n  tmon {name} {example}" for example in examples)
        description = textwrap.fill(
            f"{summary[0].upper()}{summary[1:]}. {more}", _HELP_WIDTH, break_on_hyphens=False
        )
        return commands.add_parser(
            name, help=summary, description=description, epilog=epilog, formatter_class=layout
        )

    leave = "detach after N steps"
    watch = "watch N steps (default: 1)"

    sub = command(
        "attach",
        "open the live screens on a running job",
        "4121",
        "4121 --hunt",
        "4121 > findings.txt",
        more="The job needs no change and no restart, and goes on when you press q. If standard output is not "
        "a terminal, tmon prints findings as lines until the job ends.",
    )
    sub.add_argument(
        "pid",
        metavar="PID",
        nargs="?",
        type=_number(int, 1),
        help="a job or its launcher; leave it out to pick from a list",
    )
    _add_look(sub)
    _add_alert(sub)
    _add_job_options(sub, leave, waits=False)

    sub = command(
        "run",
        "start a job so that tmon can attach without ptrace rights",
        "-- python train.py",
        "--record rec -- torchrun train.py",
        more="The job keeps its pid, its output and its exit code. With an option such as --record or "
        "--on-finding, tmon watches it from the first step.",
    )
    _add_alert(sub)
    _add_job_options(sub, leave, waits=False)
    _path(
        sub.add_argument(
            "job", metavar="-- COMMAND", nargs=argparse.REMAINDER, help="the command that trains"
        )
    )

    sub = command(
        "open",
        "open the screens on logs, recordings, checkpoints or dumps",
        "rec",
        "exp-a exp-b",
        "diagnostics.out",
        more="Files are followed as they grow. If standard output is not a terminal, tmon prints the overview once.",
    )
    _path(
        sub.add_argument("paths", metavar="PATH", nargs="+", help="a file, a folder, or - for standard input")
    )
    _add_look(sub)
    sub.add_argument("--only", metavar="GLOB", action="append", default=[], help="show only these modules")
    _add_alert(sub)
    _add_rules(sub)

    sub = command(
        "demo",
        "start a small training job and look inside it",
        "",
        "--fault exp-overflow",
        more="This needs torch. The job ends when you quit. A sudden fault, such as a NaN, comes on step 90.",
    )
    sub.epilog = "\n".join(["faults:", *fault_lines(), "", sub.epilog or ""])
    sub.add_argument(
        "--fault", metavar="NAME", choices=FAULTS, help="give the job one of the faults that --list names"
    )
    sub.add_argument("--list", action="store_true", help="list the faults")
    _add_look(sub)
    _add_job_options(sub, leave, waits=False)

    _add_format(
        command("ps", "list the torch jobs on this host, and how to attach to each", "", "--format json")
    )

    sub = command(
        "violations",
        "list what is wrong with a run, worst first",
        "4121 --steps 50 --check",
        "slurm-4121.out",
        "diagnostics.out --format classic",
        more="On a running job, give --steps 50 or so: most rules need a few dozen steps.",
    )
    _path(sub.add_argument("sources", metavar="SOURCE", nargs="+", help=_SOURCE))
    sub.add_argument(
        "--check",
        action="store_true",
        help="exit with 1 if there is an error, and 2 if some input was not checked",
    )
    sub.add_argument(
        "--fail-on",
        choices=("error", "warning"),
        help="as --check, and with `warning`, exit with 1 for a warning too",
    )
    sub.add_argument(
        "--follow",
        action="store_true",
        help="print findings as they come, until the job ends or Ctrl-C, with no timeout",
    )
    _add_alert(sub)
    _add_format(sub, classic=True)
    _add_job_options(sub, watch)

    sub = command("rules", "list every rule and its settings", "", "--plugin mine.py --rules rules.toml")
    _add_format(sub)
    _add_rules(sub, watches=False)

    sub = command(
        "tensors",
        "print the latest statistics of each tensor, for each rank",
        "4121",
        "4121 --only 'decoder.*' --format csv",
    )
    _path(sub.add_argument("source", metavar="SOURCE", help=_SOURCE))
    _add_format(sub)
    _add_job_options(sub, watch)

    sub = command(
        "steps",
        "print each step's loss, learning rate, time and memory",
        "4121 --steps 20",
        "rec --format csv",
    )
    _path(sub.add_argument("source", metavar="SOURCE", help=_SOURCE))
    _add_format(sub)
    _add_job_options(sub, watch)

    sub = command(
        "speed", "split the mean step by cause, and give the usual fixes", "4121", "rec --format json"
    )
    _path(sub.add_argument("source", metavar="SOURCE", help="a pid or a recording"))
    sub.add_argument("--rank", metavar="R", type=_number(int, 0), help="show this rank (default: the lowest)")
    _add_format(sub)
    _add_job_options(sub, "watch N steps (default: those of 10 s, and at least 5)")

    sub = command(
        "profile",
        "print each module's time and memory, as means for one step",
        "4121",
        "4121 --steps 10 --format csv",
    )
    _path(sub.add_argument("source", metavar="SOURCE", help="a pid or a recording"))
    sub.add_argument("--rank", metavar="R", type=_number(int, 0), help="show this rank (default: the lowest)")
    _add_format(sub)
    _add_job_options(sub, "profile N steps (default: 3)")

    sub = command(
        "memory", "print what is alive when a step's memory peaks, by module", "4121", "rec --format json"
    )
    _path(sub.add_argument("source", metavar="SOURCE", help="a pid or a recording"))
    sub.add_argument(
        "--rank",
        metavar="R",
        type=_number(int, 0),
        help="show this rank (default: the one with the highest peak)",
    )
    _add_format(sub)
    _add_job_options(sub, "measure N steps (default: 2)")

    sub = command(
        "trace",
        "run torch's profiler, and write a trace for Perfetto",
        "4121 --output trace.json",
        "4121 --output trace.json.gz --steps 10 --format csv",
        more="It prints the costliest kernels and ops, and the lines that make the host wait for the GPU.",
    )
    sub.add_argument("pid", metavar="PID", type=_number(int, 1), help="a job or its launcher")
    _path(
        sub.add_argument(
            "-o",
            "--output",
            metavar="FILE",
            required=True,
            help="a new file for all ranks; .gz compresses it",
        )
    )
    sub.add_argument(
        "--steps", metavar="N", type=_number(int, 1), default=3, help="trace N steps (default: 3)"
    )
    sub.add_argument("--rank", metavar="R", type=_number(int, 0), help="show this rank (default: the lowest)")
    _add_from_step(sub.add_argument)
    _add_timeout(sub.add_argument)
    _add_format(sub)

    sub = command(
        "batch",
        "print each example of one step, as the model gets it",
        "4121",
        "rec --step 120 --format json",
    )
    _path(sub.add_argument("source", metavar="SOURCE", help="a pid or a recording"))
    sub.add_argument("--rank", metavar="R", type=_number(int, 0), help="show only this rank (default: all)")
    sub.add_argument(
        "--step",
        metavar="K",
        type=_number(int, 0),
        help="show this step of a recording (default: its last batch)",
    )
    _add_format(sub)
    _add_job_options(sub, "watch N steps, and show the last (default: 1)")

    sub = command(
        "stack",
        "print where each rank is now, to find a hang",
        "4121",
        "4121 --format json",
        more="The innermost call comes first. This never waits for a step.",
    )
    sub.add_argument("pid", metavar="PID", type=_number(int, 1), help="a job or its launcher")
    _add_format(sub)

    sub = command(
        "ops",
        "print the ops of one step, or a script that runs them again",
        "4121 --mode ops",
        "4121 --mode reproduce --op 57 > repro.py",
        more="Tracing ops can change the last bits of the job's results.",
    )
    _path(sub.add_argument("source", metavar="SOURCE", help="a pid, a dump or a recording"))
    sub.add_argument(
        "--mode",
        choices=("ops", "shapes", "reproduce"),
        default="shapes",
        help="print names only, add arguments, shapes and dtypes (the default), or print a script",
    )
    sub.add_argument("--op", metavar="K", type=_number(int, 0), help="show only the op with this number")
    sub.add_argument("--rank", metavar="R", type=_number(int, 0), help="show this rank (default: the lowest)")
    sub.add_argument("--no-prefix", action="store_true", help="leave the step and the epoch off each line")
    _path(
        sub.add_argument(
            "--data", metavar="DIR", help="save a script's large tensors here (default: a temporary folder)"
        )
    )
    _add_format(sub)
    _add_job_options(sub, "trace N steps, or until Ctrl-C with 0 (default: 1)")

    sub = command(
        "epochs",
        "print the loss or a metric by epoch, and mark the best",
        "exp/",
        "a.log b.log --metric wer",
        "exp/tdnn_smbr --format classic",
        more="Several runs are ranked. A log with no epochs is shown by step.",
    )
    _path(sub.add_argument("sources", metavar="SOURCE", nargs="+", help=_SOURCE))
    sub.add_argument(
        "--metric",
        metavar="NAME",
        help="show this metric (default: the main one in a table, and all in JSON and CSV)",
    )
    sub.add_argument("--by-step", action="store_true", help="print a row for every logged step")
    _add_format(sub, classic=True)
    _add_job_options(sub, watch)

    sub = command(
        "importance",
        "print each module's share of parameter importance",
        "diagnostics.out",
        "4121",
        more="That is mean(abs(value)) x mean(abs(grad)) x size: roughly, how much of the learning happens there.",
    )
    _path(sub.add_argument("source", metavar="SOURCE", help=_SOURCE))
    _add_format(sub, classic=True)
    _add_job_options(sub, watch)

    sub = command(
        "diagnostics", "print an icefall diagnostics file for a running job", "4121 > diagnostics.out"
    )
    sub.add_argument("pid", metavar="PID", type=_number(int, 1), help="a job or its launcher")
    _add_job_options(sub, "pool N steps (default: 6)")

    sub = command(
        "diff",
        "compare two recordings, logs, dumps, checkpoints or diagnostics files",
        "run-a run-b",
        "dump-a dump-b --eps 1e-3",
        "checkpoint-500 checkpoint-1000",
        "a.out b.out",
        more="The exit code is 1 if they differ.",
    )
    _path(sub.add_argument("a", metavar="A", help="the first of the two"))
    _path(sub.add_argument("b", metavar="B", help="the second, of the same kind"))
    sub.add_argument(
        "--eps",
        type=_number(float, 0),
        help="call values equal within EPS x max(1, |a|, |b|), or EPS x max(|a|, |b|) for recordings and logs "
        "(default: 1e-5 for dumps, and otherwise 0)",
    )
    _add_format(sub)

    sub = command("completion", "print a script for shell completion", "bash >> ~/.bash_completion")
    sub.add_argument("shell", choices=("bash", "zsh", "tcsh"), help="the shell to write it for")
    return parser
