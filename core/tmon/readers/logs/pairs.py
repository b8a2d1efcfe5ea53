"""One line of text as `name value` pairs, with the epoch, step and split that it names."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from ...common import metric_names as names
from .numerals import GROUPED, NUMBER
from .records import LogRecord

# All of these see the line in lower case.
_LOGGER = re.compile(r"^.{0,160}?(?<![\w.])(?:info|debug|warning)(?![\w.])")
_TELLING = re.compile(r"loss|epoch|(?:step|iter)\w*\W+\d")
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d(?:t(?=\d))?|(?<![\w/])\d\d/\d\d(?= \d\d:\d\d)")
_TIME = re.compile(r"\d(?<![\d.]\d)\d{0,2}:\d\d:\d\d(?:[.,]\d+)?z?")
_RANK = re.compile(r"\[(?:rank|default) ?\d+\]")
_CALLER = re.compile(r"(?<![\w.])[a-z_][\w.]*:[\w<>]+:\d+ - ")  # As loguru names a function and its line.
# As NeMo names a module and its line.
_MODULE = re.compile(r"(?<=\d:\d\d:\d\d )(?!ep|step|it|batch)[a-z_][\w.]*:\d+\]")
_PATH = re.compile(r"/(?<![\w/]/)[\w.-]+/\S*")
_EXTENSION = re.compile(r"\.(?:py|pth?|ckpt|log|bin|json|cc|cpp)\b(?::\d+)?")
_FILE = re.compile(rf"(?<![\w./-])[\w./-]+{_EXTENSION.pattern}")
_ABBREVIATED = re.compile(r"(?<=[,|;] )([a-z]{2,7})\. (?=loss)")  # As in "total loss: 1.7, rec. loss: 1.5".
_TOP_K = re.compile(r"\btop (\d{1,2})(?= [a-z])")
# As in "accuracy of the network on the 10000 test images: 53".
_WHAT_IS_MEASURED = re.compile(
    r"\b(?P<name>accuracy|loss) (?:of (?:the |our |my )?(?:model|network|net)|on|over)(?: on| over)?(?: the)?"
    r"(?: \d+)?(?P<split> [a-z]+)?? ?(?:images|samples|examples|set|data|dataset)?(?= ?[:=]| is )"
)
# A line of pycocotools' summary.
_COCO = re.compile(
    r"average \w+ +\((?P<kind>a[pr])\) @\[ iou=0\.(?P<iou>\d\d)(?P<range>:0\.95)? +\| area= *(?P<area>[a-z]+) "
    r"\| maxdets= *(?P<most>\d+) \]"
)
_SHORT_NAME = re.compile(r"(?:\b[a-z]+ ){2,6}\(([a-z]{3,5})\)")  # As in "root mean squared error (rmse)".
_WRAPPER = re.compile(r"(?:tensor|(?:np\.)?float\d*|array)\(\[?([^,()\[\]]+)\]?(?:,[^()]*)?\)")
_ONE_ITEM = re.compile(rf"[=:] ?\[ *({NUMBER})\.? *\]")  # As numpy prints an array of one number.
_TQDM = re.compile(
    r"(?:\d{1,3}%\|[^|]*\| *(?P<done>\d+)/(?P<total>\d+)|(?<!\d)(?P<count>\d+)it) "
    r"\[[\d:]+(?:<[\d:?]+)?, *[\d.?]+ ?[a-z]+/[a-z]+(?:, (?P<postfix>[^\]]*))?(?P<end>\]|$)"
)
# The bar counts the batches, so another count in its description is of the epochs.
_PASS = re.compile(
    r"^\W*(?P<split>train|training|val|valid|validation|eval) \[?(?P<n>\d{1,4})/(?P<total>\d{1,4})\b"
)
_END_OF_A_BAR = re.compile(r"[^\[\]]*\] *")  # What is left of a longer one that this has been drawn over.
_KERAS = re.compile(r"^\s*(?P<done>\d+)/(?P<total>\d+) +(?:\[[=>.]+\]|━+|- (?=\d+m?s))")

_COUNT = r"(?P<n>[1-9]\d{0,2}(?:,\d{3}){1,4}(?!\d)|\d{1,15})"
_OF = r"(?:(?: */ *| of )(?P<total>\d[\d,]*)(?<!,))?"
_LEAD = r"(?:\((?P<split>[a-z]+)\))?[ \t]*(?:(?:[:=#]|->)[ \t]*)?(?:[\[(][ \t]*)?"
_ALONE = r"(?<![\w/])(?<!per )(?<!best )(?<!max )(?:(?<!start )|(?=epoch \d))"
_STEP_END = rf"{_LEAD}{_COUNT}(?P<unit>k\b)?(?![\w%]|\.\d){_OF}"
# The best first. Each is tried only on a line that holds its cue, which is much faster to look for.
_EPOCHS = (
    (
        "ep",
        re.compile(
            rf"{_ALONE}(?:train/|cur_|current_)?(?:epoch(?: loaded| num(?:ber)?| no\.?| idx| index)?|ep){_LEAD}"
            rf"(?P<n>\d{{1,9}}(?:\.\d+)?(?:e-\d+)?)(?![\d%a-z]| (?:batches|steps|iterations)\W*$){_OF}\]?"
        ),
    ),
    ("epoch", re.compile(r"(?<![\w/.])(?P<n>\d{1,9})(?:/\d+)?epoch\b")),  # ESPnet
    (" epoch", re.compile(r"^[\W\d]*?(?<![\d/.])(?P<n>\d{1,9})(?:/\d+)? epochs?\b(?! ?=)")),
    (" epoch", re.compile(r"(?<![\w/.-])(?P<n>\d{1,9})(?:st|nd|rd|-?th) epoch\b")),
    ("episode", re.compile(rf"{_ALONE}episode{_LEAD}(?P<n>\d{{1,9}})(?![\d%a-z]|\.\d){_OF}\]?")),
    ("/", re.compile(r"^\W*e *(?P<n>\d{1,9})/\d+\b")),
    ("[e", re.compile(r"\[e ?(?P<n>\d{1,4})(?:/\d+)?\]")),
    ("train: ", re.compile(r"^\W*train: (?P<n>\d{1,9})(?= \[)")),  # timm
    ("[", re.compile(r"^\W*\[(?P<n>\d{1,9})(?:/\d+\](?=\[ *\d+/)|(?=, *\d+\]))")),  # PyTorch's tutorials
)
_STEPS = (
    *(
        (cue, re.compile(rf"{_ALONE}(?:train[/_])?(?:{name}){_STEP_END}"))
        for cue, name in (
            ("global", "global[ _]?steps?(?:/max_steps)?"),
            ("num_updates", "num_updates"),
            ("step", "step"),
            ("it", r"iter(?:ation)?(?: number)?|itr|it(?=[ :=]+\d)"),
            ("batch", "batch(?:_idx|_id| i)?"),
            ("update", "update"),
        )
    ),
    (" ", re.compile(rf"^\W*{_COUNT}(?:/\d+)? (?:steps?|iter(?:ation)?s?)\b")),
    (" step", re.compile(rf"(?<![\w/.-]){_COUNT}(?:st|nd|rd|-?th) step\b")),
    ("s", re.compile(rf"^\W*(?:steps|iters|iterations){_STEP_END}(?!, ?\d+[,\])])")),
    ("| steps", re.compile(rf"\| steps{_STEP_END}(?=.{{0,200}}loss)")),  # After a time, which is now a bar.
    ("batch", re.compile(rf"(?<![\w.])\d+-{_COUNT}batch\b")),  # ESPnet
    ("[", re.compile(rf"\0\[ *{_COUNT}\]")),  # Right after the epoch, as in "Epoch: [3][50]".
    (" | loss", re.compile(rf"^ *{_COUNT}(?= \| loss)")),  # llama2.c
    ("]", re.compile(rf"^\W*, *{_COUNT}\]")),  # PyTorch's tutorials
)
# An epoch or step that none of those take, since it is negative or has too many digits.
_ABSURD = r"(?:(?<=[\s:=\[(])-(?!1\b)\d|inf\b|\d(?:\.\d+)?e\+?[1-9]\d)"
_ABSURD_EPOCH = re.compile(rf"{_ALONE}epoch{_LEAD}(?:{_ABSURD}|\d{{10}})")
_ABSURD_STEP = re.compile(rf"{_ALONE}(?:global_)?(?:step|iter(?:ation)?){_LEAD}(?:{_ABSURD}|\d{{16}})")
_PROGRESS = re.compile(
    rf"(?:^|(?<=[\[|(\0])(?<!fold\[)(?<!fold \[))[ :,]*{_COUNT} */ *(?P<total>\d+)(?![\d./])(?: batches| *\( *\d+%\))?"
)

_PROSE = re.compile(r"\** ?[:.][* ]*[a-z]+,? [a-z(\\$]")
_MARKDOWN = re.compile(r"(?:(?<!\*)\*\*|(?<!#)#{2,4} )$")
_PROSE_CHARACTERS = 70
_RESULT = re.compile(r"(?P<name>[a-z][a-z_ ]*)(?:[:=] ?-?\d|(?<= )-?\d+\.\d)")

_NEARLY_ALL = 0.98

_VALUE = rf"(?:{GROUPED}(?![\d,]\d)|{NUMBER})"
_TOKEN = re.compile(
    r"[\s\0]*(?:"
    rf"(?:\d+/\d+ \((?=[\d.]+%\)))?"  # Of "98/100 (98%)", the percentage.
    rf"(?P<number>{_VALUE})(?:db\b)?(?![\w/]|[.,:-]\d)(?: ?%)?(?: *\( *(?:avg:? ?)?(?!\+)(?P<average>{NUMBER})%?\))?"
    r"|(?P<other>(?![23]d\b)[-+]?\.?\d(?:[\w./%]|[,:-](?=\d))*)"
    r"|(?P<word>(?:[^\W\d]|[23]d)(?:[\w@]|[./-](?=\w))*)"
    r"(?P<aside> ?\([a-z%/]{1,10}\)| ?\([a-z][a-z ,%/-]{0,40}\)(?= *[:=]))?"
    r"|(?P<equals>[:=])"
    r"|[^\s\0])"
)
_SUBSET = re.compile(r"valid on (\w+) subset")  # fairseq
FILLER = names.word_set(
    """a after an and are at avg average averaged batch by complete completed current data dataset done during end
    ended epoch far final finished for from got has in is mean of on over phase reached result results running
    set so stats subset summary the this to took value was with"""
)
_UNITS = re.compile(
    r" ?(?:[a-z]{2,7}/s(?:ec)?|ms|s|secs?|seconds?|mins?|minutes?|hours?|[kmg]i?b)(?![\w/])(?! *[:=]| +[-.\d])"
)
_GROUP_OF_RESULTS = re.compile(
    rf"^({'|'.join(names.SPLITS)})[-_](?:metric|result)s?$"
)  # It only names a split.
_EVALUATION = names.word_set("evaluation evaluating evaluate evaluated")
_ABSENT = frozenset(("none", "null", "n/a", "na", "true", "false"))


@dataclass
class Line:
    """What one line of text says by itself."""

    record: LogRecord = field(default_factory=LogRecord)
    progress: int | None = None  # The 12 of "12/300".
    total: int | None = None  # The 300 of that, or of "step 12/300".
    keras_batches: str | None = None
    split: str | None = None  # The last one that the line names.
    words: list[str] = field(default_factory=list)  # Those before the first objective, or all.
    unnamed: list[int] = field(default_factory=list)  # The whole numbers that follow no word.
    settings: int = 0
    garbled: bool = False  # An objective's value is there and is no number.


def parse_line(text: str) -> Line:
    line = Line()
    text = text.lower()
    if (logger := _LOGGER.match(text)) and not _TELLING.search(logger[0]):
        text = text[logger.end() :]
    text = _take_bar(text, line)
    if "maxdets" in text:
        text = _COCO.sub(_by_coco_name, text)
    if _EXTENSION.search(text):
        text = _FILE.sub("|", text)
    if " - " in text:
        text = _CALLER.sub("|", text)
    if "] " in text:
        text = _MODULE.sub("]", text)
    for noise in (_DATE, _TIME, _RANK, _PATH):
        text = noise.sub("|", text)
    text = text.replace("'", "").replace('"', "").replace(".:", ":")
    if ". loss" in text:
        text = _ABBREVIATED.sub(r"\1 ", text)
    if " of " in text or " on " in text:
        text = _WHAT_IS_MEASURED.sub(_by_split_and_name, text)
    if "top " in text:
        text = _TOP_K.sub(r"top-\1", text)
    if "(" in text:
        text = _SHORT_NAME.sub(_by_short_name, text)
        text = _WRAPPER.sub(r"\1", text)
    if "[" in text:
        text = _ONE_ITEM.sub(r"=\1", text)
    text = _take_position(text, line)
    _take_pairs(text, line)
    if (subset := _SUBSET.search(text)) and subset[1] not in names.SPLITS:
        line.record.values = [
            (split, f"{subset[1]}_{name}", value) for split, name, value in line.record.values
        ]
    return line


def _by_short_name(match: re.Match[str]) -> str:
    """Replaces the words that an objective's abbreviation stands for with that abbreviation."""
    words = match[0].split()[:-1]
    short = match[1]
    is_abbreviation = "".join(word[0] for word in words).endswith(short) and names.is_objective(short)
    return " ".join([*words[: -len(short)], short]) if is_abbreviation else match[0]


def _by_coco_name(match: re.Match[str]) -> str:
    name = match["kind"] + ("" if match["range"] else match["iou"])
    name += match["most"] if match["kind"] == "ar" else ""
    return f"val {name}" if match["area"] == "all" else f"val {name}_{match['area']}"


def _by_split_and_name(match: re.Match[str]) -> str:
    split = (match["split"] or "").strip()
    return f"{split} {match['name']}" if not split or split in names.SPLITS else match[0]


def apart_from_bar(text: str) -> list[str]:
    """Splits a message from the progress bar that was showing when it was printed, if that bar says anything."""
    bar = _TQDM.search(text) if "%|" in text else None
    if bar is None or not text[bar.end() :].strip(" \t|"):
        return [text]
    if _END_OF_A_BAR.fullmatch(text, bar.end()):
        return [text[: bar.end()]]
    if not bar["postfix"] and not any(map(str.isdigit, text[: bar.start()])):
        return [text]
    return [text[: bar.end()], text[bar.end() :]]


def _take_bar(text: str, line: Line) -> str:
    if bar := _KERAS.match(text):
        line.keras_batches = bar["total"]
        # Keras's last redraw is the epoch's summary.
        if bar["done"] != bar["total"]:
            line.record.bar = True
            line.progress = int(bar["done"][:15])
        line.record.running = True
        return text[bar.end() :]
    bar = _TQDM.search(text) if "%|" in text or "it [" in text else None
    if not bar:
        return text
    if text[bar.end() :].strip(" \t|"):  # Something was printed while the bar was showing.
        return text[bar.end() :]
    line.progress = int((bar["done"] or bar["count"])[:15])
    line.total = _total_of(bar)
    line.record.bar = True
    line.record.repeats_old_values = bar["done"] != bar["total"]
    postfix = bar["postfix"] or ""
    if not bar["end"]:  # tqdm has cut the line at the terminal's width, maybe within a number.
        postfix = postfix.rpartition(",")[0]
    description = text[: bar.start()]
    count = None if "epoch" in description else _PASS.match(description)
    if count and count["total"] != bar["total"]:
        description = f"{count['split']} epoch {count['n']}{description[count.end() :]}"
    return f"{description} | {postfix}"


def _take_position(text: str, line: Line) -> str:
    """Leaves a NUL where each was, so that "loss at step 5: 0.3" still reads as a pair."""

    def cut(match: re.Match[str]) -> str:
        split = match.groupdict().get("split") or ""
        return f"{text[: match.start()]}{split and f'[{split}]'}\0{text[match.end() :]}"

    for cue, pattern in _EPOCHS:
        if cue in text and (match := pattern.search(text)):
            line.record.epoch = int(match["n"]) if match["n"].isdigit() else float(match["n"])
            text = cut(match)
            break
    steps = []
    for cue, pattern in _STEPS:
        if cue in text and (match := pattern.search(text)) and not _heads_prose(match):
            steps.append(int(match["n"].replace(",", "")) * (1000 if match.groupdict().get("unit") else 1))
            line.total = _total_of(match) or line.total
            text = cut(match)
    if steps:
        line.record.step = steps[0]
        line.record.repeats_old_values |= len(steps) > 1 and "reduced_train_loss" in text  # NeMo
    if line.record.epoch is None and "epoch" in text and _ABSURD_EPOCH.search(text):
        line.record.is_misplaced = True
    if not steps and ("step" in text or "iter" in text) and _ABSURD_STEP.search(text):
        line.record.is_misplaced = True
    if "/" in text and (match := _PROGRESS.search(text)):
        line.progress = int(match["n"].replace(",", ""))
        line.total = _total_of(match)
        # PyTorch's examples multiply the batch's index by its size, so the count falls at a short last batch.
        if match[0].endswith("(100%)") and line.total and line.progress < _NEARLY_ALL * line.total:
            line.progress = line.total
        text = cut(match)
    return text


def _heads_prose(step: re.Match[str]) -> bool:
    """Whether a step is one of a list of instructions, as in a model's answer: "Step 2: Add the two prices"."""
    if len(step["n"]) > 2:
        return False
    rest = step.string[step.end() :][:_PROSE_CHARACTERS]
    is_markdown = bool(_MARKDOWN.search(step.string, 0, step.start()))
    is_prose = bool(_PROSE.match(rest)) and names.SPLITS.keys().isdisjoint(rest.split())
    return (is_markdown or is_prose) and not any(map(_is_a_result, _RESULT.finditer(rest)))


def _is_a_result(pair: re.Match[str]) -> bool:
    name = pair["name"]
    return names.is_objective(name) or names.is_learning_rate(name) or "norm" in name or name[-1] != " "


def _total_of(counter: re.Match[str]) -> int | None:
    total = counter.groupdict().get("total")
    return int(total.replace(",", "")[:15]) if total else None


def _take_pairs(text: str, line: Line) -> None:
    words: list[str] = []
    equals = False
    marker: str | None = None  # As in "[valid] loss=..., time=...": it holds for all that follows.
    lead: str | None = None  # As in "Val Loss: ... Acc: ...": it holds for the objectives that follow.
    taken: set[tuple[str | None, str]] = set()
    found = False
    subject = ""  # The last objective, for "loss: train 0.5, val 0.6".
    # As in "Loss 6.90 (7.02)".
    metered = line.progress is not None or None not in (line.record.epoch, line.record.step)
    metered |= "averaged stats" in text
    unit_end = 0
    remark = ""  # As in "F1 (macro avg): 0.8".
    for token in _TOKEN.finditer(text + "|"):
        number, average, other, word, aside, sign = token.groups()
        # A unit is part of the value before it, and not of the next name.
        if word and token.end("word") <= unit_end:
            continue
        unit = _UNITS.match(text, token.end()) if number else None
        unit_end = unit.end() if unit else 0
        if sign:
            equals = True
            continue
        if number and not (words or unit) and number.isdecimal():
            line.unnamed.append(int(number[:15]))
        if words and (equals or not word):
            in_prose = words[-1] in ("is", "was", "of") and "." in (number or "")
            name = _name(tuple(words[-8:]), equals or in_prose)
            if number and subject and len(words) == 1 and name.lead and (name.lead, subject) not in taken:
                # After a bare "Loss: 0.5", "Val: 0.8" is as likely an accuracy.
                told = "value" if (None, subject) in taken else subject
                name = _Name(told, told, told == subject, name.lead, None)
            subject_before = subject
            subject = name.metric if name.objective else subject
            if equals and names.is_setting(words[-1]):
                line.settings += 1
            if number and name.metric and not unit:
                # After "Train Acc ... Val Acc ...", a bare "Loss" is the one that the training lacks.
                lacking = (
                    name.metric == "loss"
                    and ("train", "loss") not in taken
                    and ("train", subject_before) in taken
                )
                split = name.split or (lead if name.objective and not lacking else None) or marker
                if marker == "test" and words[-1].startswith("eval_"):  # The Trainer names any evaluation so.
                    split = marker
                metric = (
                    name.metric if (split, name.metric) not in taken else f"{name.in_full} {remark}".rstrip()
                )
                taken.add((split, metric))
                # A change, as in "(-0.02)", has a sign that the value lacks.
                average = (
                    average if average and metered and (average[0] == "-") <= (number[0] == "-") else None
                )
                line.record.values.append((split, metric, float(average or number.replace(",", ""))))
                found |= name.objective
                if average and name.objective:
                    line.record.running = True
                    line.record.remark = "Where a running average follows in brackets, that is the value."
                lead = name.lead or lead
            elif name.objective and equals and (other or (word and word not in _ABSENT)):
                # In "BLEU score: BLEU = 7.5", the first name only introduces the second.
                is_a_name = word in names.SPLITS or (word and names.is_objective(word))
                line.garbled |= "/" not in token[0] and not is_a_name
                lead = name.lead or lead
            elif name.lead:
                marker = name.lead
                lead = None
            line.split = name.lead or line.split
            words = []
        equals = False
        if word:
            words.append(word)
            remark = aside.strip(" ()") if aside else ""
            words += (
                [each for each in remark.split() if each in names.SPLITS or each == "best"] if aside else ()
            )
            if not found:
                line.words.append(word)


class _Name(NamedTuple):
    """What the words before a number call it."""

    metric: str  # Empty where the words name no number.
    in_full: str
    objective: bool
    split: str | None
    lead: str | None  # A split that is a word of its own.


@lru_cache(maxsize=4096)
def _name(words: tuple[str, ...], equals: bool) -> _Name:
    words = tuple(_GROUP_OF_RESULTS.sub(r"\1", word) for word in words)
    lead = _split_in(words)
    # The name is the last run of telling words, as in "finished with total loss" and "loss on the test set".
    end = len(words)
    while end and (words[end - 1] in FILLER or words[end - 1] in names.SPLITS):
        end -= 1
    start = end
    while (
        start and end - start < 3 and words[start - 1] not in FILLER and words[start - 1] not in names.SPLITS
    ):
        start -= 1
    own_split, metric = names.without_split(" ".join(words[start:end]))
    known = names.is_objective(metric) or names.is_learning_rate(metric) or names.is_grad_norm(metric)
    if "best" in words:
        metric = ""
    elif not equals:
        # With only a space before the number, prose reads as a pair too: "loss fell by 3".
        last = words[-1] if words[-1] not in names.SPLITS else words[end - 1]
        ends_well = names.is_objective(last) or last in ("rate", "norm", "lr", "value", "entropy")
        if not ((known and ends_well) or (end - start == 1 and end == len(words) and start <= bool(lead))):
            metric = ""
    in_full = " ".join(word for word in words if word not in names.SPLITS)
    return _Name(metric, in_full, bool(metric) and names.is_objective(metric), own_split or lead, lead)


def _split_in(words: tuple[str, ...]) -> str | None:
    """Returns the last split that the words name. An evaluation is validation, unless it is said to be a test."""
    named = [word for word in words if word in names.SPLITS]
    specific = [names.SPLITS[word] for word in named if word not in _EVALUATION]
    if specific[-1:] == ["test"]:
        return "test"
    return names.SPLITS[named[-1]] if named else None
