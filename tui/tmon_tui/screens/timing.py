"""Screen 6: where a step's time and the model's memory go."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from textual.widget import Widget

from tmon.common.wording import counted, short_time
from tmon.events import PeakMemory, Profile
from tmon.report import pace, throughput
from tmon.report.tables.peak import limit_text, peak_table, peak_text
from tmon.report.tables.profile import profile_tree
from tmon.report.tables.table import Row, Table
from tmon.run.ranks import Rank

from .. import step_bars
from ..boxes import side_by_side
from ..cause_lines import cause_lines, compiling_lines
from ..overview import facts
from ..session import Session
from ..text import Line, exactly, fitted, line, wrapped
from ..widgets.lines import Lines
from .page import key
from .table_page import TablePage

_WIDE = 130
_TALL = 30  # On a shorter screen the phases share one line, to leave room for the table.


class TimePage(TablePage):
    """The mean step's causes, the latest steps' phases and the memory's parts, over the module tree."""

    TAB = 5
    EXPORTED_AS = "profile"
    NAMED_CAPTIONS = True
    SHOWS_PROFILE = True
    BINDINGS = [
        key("enter", "open", "open", "Fold or unfold a module; from a leaf, go to its output"),
        key("o", "ops", "ops", "The ops of this module"),
        key(
            "m",
            "peak",
            "peak memory",
            "What is alive at the step's peak of memory; again for the module tree",
        ),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._panel = Lines("panel")
        self._shows_peak = False

    def body(self) -> Iterable[Widget]:
        return self._panel, *super().body()

    @property
    def _profile(self) -> Profile | None:
        profile = next(iter(self.session.run.states(Profile, self.session.rank)), None)
        is_early = profile is not None and profile.provisional and self.session.has_probe
        return None if is_early else profile

    @property
    def _peak(self) -> PeakMemory | None:
        return next(iter(self.session.run.states(PeakMemory, self.session.rank)), None)

    @property
    def _is_short(self) -> bool:
        return self.size.height < _TALL

    def data_version(self) -> Hashable:
        return self.session.run.version(Profile), self.session.run.version(PeakMemory), self.session.has_probe

    def choices(self) -> Hashable:
        return super().choices(), self._shows_peak

    def offers(self, action: str) -> bool:
        if action == "peak":
            return self._shows_peak or self._peak is not None
        return super().offers(action) and not (self._shows_peak and action in ("open", "ops"))

    def action_peak(self) -> None:
        self._shows_peak = not self._shows_peak and self._peak is not None
        self.view.order = None
        self.draw_body()
        self.after_move()

    def remark(self) -> str:
        return "" if self._peak is None or self._is_short else peak_text(self._peak)

    def caption(self, row: Row) -> list[Line]:
        if self._shows_peak and self._peak is not None:
            return [line(limit_text(self._peak), "faint")]
        return super().caption(row)

    def build(self) -> Table:
        if self._shows_peak:
            return peak_table(self.session.run.states(PeakMemory, self.session.rank)[:1])
        if self._profile is not None:
            return profile_tree(
                self._profile, "No module was seen to run. torch.compile hides those inside it."
            )
        if self.session.has_probe:
            return profile_tree(self._profile, "Waiting for a few steps to be profiled, module by module.")
        return profile_tree(
            self._profile, "There is no module profile here. A running job, or its recording, has one."
        )

    def legend(self) -> list[tuple[str, str]]:
        return [
            (
                "by cause",
                "All the steps watched, with each cause's line. `tmon speed` prints every cause and its usual fix",
            ),
            (
                "data",
                "Waiting for a DataLoader. A tall screen also draws each phase's time over the run",
            ),
            ("generate", "A model generates tokens between two updates, as under GRPO"),
            ("other", "Time in no phase, such as logging, validation and saving"),
            (
                "d g f b o .",
                "A rank's phases, by their initials. The others wait for a slow rank in their backward",
            ),
            ("FLOP/s", "This rank's matrix products, forward and backward, over the whole step's time"),
            ("MFU", "The share of the GPU's dense peak that they reach, with recomputation left out"),
            ("memory", "What the model's device holds. Activations are what is saved for backward"),
            *super().legend(),
        ]

    def position(self) -> str:
        profile = self._profile
        basis = f"mean of {counted(profile.steps, 'step')}  " if profile and not self._shows_peak else ""
        return basis + super().position()

    def draw_body(self) -> None:
        run = self.session.run
        rank = self.session.rank
        width, height = self.size
        lines = compiling_lines(run, rank)
        if self._is_short and self._shows_peak and self._peak is not None:
            lines += wrapped(peak_text(self._peak), width, "strong")
        else:
            lines += [*cause_lines(run, rank, width, height), *self._panel_lines(width, height)]
        self._panel.show_all(lines)
        super().draw_body()

    def _panel_lines(self, width: int, height: int) -> list[Line]:
        run = self.session.run
        rank = self.session.rank
        process = run.rank(rank)
        memory = pace.memory_parts(run, rank)
        if process is None or process.latest is None:
            return []
        total_s = sum(pace.phase_seconds(process).values())
        step = [("step ", "strong"), (short_time(total_s or process.step_s), "strong")]
        basis = f"mean of the last {len(process.recent)}" if total_s else "its phases were not measured"
        used = [facts.latest(process, field) for field in ("device_memory_bytes", "memory_bytes")]
        title = [step, line(basis, "faint"), facts.throughput(run, process)]
        ranks = step_bars.rank_rows(run.ranks, width, max(3, height // 6))
        flops = self._flop_lines(process, width)
        if self._is_short or width < _WIDE or not memory:
            head = fitted(list(enumerate([*title, *used])), width, "   ")
            phases = step_bars.phase_rows(process, width)
            if self._is_short:
                phases = [step_bars.phases_in_a_line(process, width, head=line("phases", "faint"))]
            lines = [head, *flops, *phases, *ranks, step_bars.memory_in_a_line(memory, width)]
            return [each for each in lines if each]
        half = width * 3 // 5
        left = [fitted(list(enumerate(title)), half, "   "), *step_bars.phase_rows(process, half - 4)]
        right = [
            fitted(list(enumerate(used)), width - half, "   "),
            *step_bars.memory_rows(memory, width - half),
        ]
        left += [line()] * (len(right) - len(left))
        both = side_by_side([exactly(row, half) for row in left], [*right, *[line()] * len(left)])
        return [*both, *flops, *ranks, line()]

    def _flop_lines(self, process: Rank, width: int) -> list[Line]:
        """FLOP/s and MFU with the peak that it is a share of, or else the reason why there are none."""
        arithmetic = throughput.arithmetic_of(self.session.run, self.session.rank)
        rates = facts.flop_rates(process)
        if not rates:
            return wrapped(throughput.why_no_rate(arithmetic), width, "faint")
        gap = " " if arithmetic is not None and arithmetic.peak else "   "
        return [fitted([(0, rates), (1, line(throughput.basis_of_mfu(arithmetic), "faint"))], width, gap)]

    def open(self, key: Hashable, row: Row) -> None:
        outputs = (name for name in self.session.tensors.names() if name.startswith(f"{key}.output"))
        if name := next(outputs, None):
            self.navigator.open_tensor(name)

    def action_ops(self) -> None:
        if self.view.key is not None and not self._shows_peak:
            self.attempt(lambda: self.navigator.open_ops(f"{self.view.key}."))
