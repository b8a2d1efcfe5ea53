"""The rules on the course of a run, on made-up curves: in a job, and in its log."""

import math
import random

import pytest

from fixtures.file_runs import Folded, read, read_text
from recordings import opened, record
from tmon.events import Hello, LossKind, Metric, OtherUpdate, PrimaryOptimizer, Step, Steps, TrainingSetup
from tmon.readers.registry import open_sources
from tmon.report import coverage, verdict
from tmon.rules.base import Rule
from tmon.rules.engine import judged_run
from tmon.rules.findings import Ledger
from tmon.rules.registry import built_in_rules

HELLO = Hello(0, 1, 7, "host", "train.py", "2", 1.0, sends_facts=True)
TEN_CLASSES = LossKind(0, 0, "", True, 10, plain=True)
REGRESSION = LossKind(0, 0, "", True)
GAN = LossKind(0, 0, "", False)
CHANCE = math.log(10)
SEEDS = pytest.mark.parametrize("seed", range(4))


def noisy(curve, steps, noise=0.05, seed=0):
    draw = random.Random(seed)
    return [curve(step) * draw.lognormvariate(0, noise) for step in range(steps)]


def run_of(*events):
    run = judged_run(rules=[rule for rule in built_in_rules() if ".curves." in rule.__module__])
    run.fold([HELLO, *events])
    run.settle()
    return run


def test_a_curve_is_judged_beside_endless_new_optimizers():
    rows = [
        Step(step, step, loss=CHANCE + step, others=(OtherUpdate(f"inner {step}", 1.0, None, None),))
        for step in range(200)
    ]
    assert [found.rule for found in run_of(TEN_CLASSES, Steps(0, rows)).findings.of()] == ["diverging"]


def rows_of(losses=(), norms=(), first_step=0, lr=lambda step: 1e-3, skipped=()):
    rows = []
    for at in range(max(len(losses), len(norms))):
        figures = {"loss": losses[at] if losses else 1.0, "grad_norm": norms[at] if norms else None}
        rows.append(Step(first_step + at, first_step + at, lr=lr(at), skipped=at in skipped, **figures))
    return Steps(0, rows)


def judged(*arguments, kind=TEN_CLASSES, **options):
    return run_of(kind, rows_of(*arguments, **options))


def state(run):
    return coverage.checks(run, None)[0].state


def warnings(*arguments, **options):
    findings = judged(*arguments, **options).findings.of()
    return [finding.rule for finding in findings if finding.severity == "warning"]


def falling(step):
    return 0.3 + 2 * 0.99**step


# ---- In a job ----


def test_a_loss_that_climbs_is_diverging_and_one_of_a_gan_is_not():
    losses = noisy(lambda step: CHANCE + step / 40, 300)
    assert warnings(losses) == ["diverging"]
    assert warnings(losses, kind=GAN) == []
    assert state(judged(losses, kind=GAN)) == "blind"


def test_a_pretrained_model_that_its_first_update_spoils_is_diverging():
    assert warnings(
        [2.5, *noisy(lambda step: 7.5, 99)], kind=LossKind(0, 0, "", True, 50000, plain=True)
    ) == ["diverging"]


def test_a_loss_that_was_already_far_above_chance_at_the_attach_is_diverging():
    assert warnings(noisy(lambda step: 30, 70), first_step=5000) == ["diverging"]


def test_a_loss_that_falls_and_then_goes_back_to_chance_is_diverging():
    losses = noisy(lambda step: falling(step) if step < 200 else CHANCE, 400, 0.02)
    assert "diverging" in warnings(losses)


def test_one_spike_that_recovers_is_not_diverging():
    losses = noisy(lambda step: falling(step) + (step >= 100) * 30 * 0.95 ** (step - 100), 400)
    assert all("diverging" not in warnings(losses[:end]) for end in range(100, 400, 25))


@SEEDS
def test_an_easy_first_batch_of_a_noisy_loss_is_not_diverging(seed):
    assert "diverging" not in warnings([0.02, *noisy(lambda step: 0.2, 2000, 0.8, seed)], kind=REGRESSION)


@SEEDS
def test_chance_takes_300_steps_to_be_not_learning(seed):
    losses = noisy(lambda step: CHANCE, 500, 0.02, seed)
    assert warnings(losses[:290]) == []
    assert state(judged(losses[:290])) == "pending"
    assert warnings(losses) == ["not_learning"]


@SEEDS
def test_a_warm_up_and_a_slow_fall_are_learning(seed):
    assert warnings(noisy(lambda step: CHANCE, 900, 0.02, seed), lr=lambda step: 1e-7 * (step + 1)) == []
    assert warnings(noisy(lambda step: CHANCE * (1.02 - step / 20000), 900, 0.02, seed)) == []


def test_a_gradient_spike_is_found_but_not_at_the_start_or_on_a_skipped_step():
    norms = noisy(lambda step: 50 if step in (4, 100, 101, 200) else 1, 300, 0.2)
    findings = judged(norms=norms, skipped={200}).findings.of()
    assert [(found.rule, found.step, found.last_step) for found in findings] == [("grad_spike", 100, 101)]


@SEEDS
def test_gradient_norms_with_heavy_tails_are_no_spike(seed):
    assert warnings(norms=noisy(lambda step: 1, 5000, 0.6, seed)) == []
    assert warnings([0.001] * 5000, noisy(lambda step: 0.01, 5000, 1.3, seed)) == []


def test_a_norm_that_has_begun_to_jump_about_is_no_spike(tmp_path):
    jumps = {222: 3.4, 225: 11, 286: 3, 295: 7}
    norms = [jumps.get(step, norm) for step, norm in enumerate(noisy(lambda step: 0.7, 300, 0.2))]
    assert warnings(norms=norms) == []
    assert logged(tmp_path, every=1, loss=noisy(falling, 300), grad_norm=norms) == []
    assert warnings(norms=[*norms[:225], 40]) == ["grad_spike"]
    assert warnings(norms=[*norms[:200], 3, 12, 48]) == ["grad_spike"]


def spikes(losses):
    return [finding.step for finding in judged(list(losses), kind=GAN).findings.of()]


@pytest.mark.parametrize("seed", range(5))
def test_noisy_losses_with_heavy_tails_are_no_spike(seed):
    draw = random.Random(seed)
    assert spikes(3 * 0.999**i * draw.lognormvariate(0, 0.3) for i in range(5000)) == []
    assert spikes(1e-4 * draw.lognormvariate(0, 2) for _ in range(5000)) == []


def test_a_spike_is_one_finding_however_long_it_lasts():
    calm = [2 + i % 3 / 10 for i in range(100)]
    assert spikes([*calm, 40, *calm]) == [100]
    assert spikes([*calm, *[5] * 100]) == [100]


def test_the_optimizer_of_the_next_fold_starts_afresh():
    first, second = (PrimaryOptimizer(0, 300 * fold, "optimizer", fold) for fold in range(2))
    folds = [
        rows_of(noisy(lambda step: 0.1 + 2 * 0.98**step, 300), first_step=300 * fold) for fold in range(2)
    ]
    assert run_of(TEN_CLASSES, first, folds[0], second, folds[1]).findings.of() == []
    assert run_of(TEN_CLASSES, first, *folds).findings.of() != []


def test_a_second_optimizers_spike_is_found_once_though_its_row_comes_twice():
    rows = []
    for step in range(100):
        other = OtherUpdate("critic", 40 if step == 60 else 2 + step % 3 / 10, None, None)
        rows += [Step(step, step, loss=1.0), *[Step(step, step, loss=1.0, others=(other,))] * 2]
    (found,) = run_of(Steps(0, rows)).findings.of()
    assert found.seen == "Step 60: the loss of critic jumped from about 2.1 to 40."


@pytest.mark.parametrize(("optimizer", "clips"), [("SGD", False), ("AdamW", False), ("AdamW", True)])
def test_a_spikes_advice_fits_the_job(optimizer, clips):
    norms = noisy(lambda step: 50 if step == 100 else 1, 120, 0.2)
    (found,) = run_of(TrainingSetup(0, 0, optimizer, clips), rows_of(norms=norms)).findings.of()
    assert ("clip the gradients" in found.message) == (not clips)
    assert ("Adam" in found.message) == (optimizer == "AdamW" and not clips)


CURVES = {
    "loss_spike": (lambda step: falling(step) * (30 if step == 250 else 1), lambda step: 1),
    "grad_spike": (falling, lambda step: 1000 if step == 250 else 1),
    "diverging": (lambda step: falling(step) if step < 200 else 9, lambda step: 1),
    "not_learning": (lambda step: CHANCE, lambda step: 1),
    None: (falling, lambda step: 1),
}


@pytest.mark.parametrize("rule", CURVES)
def test_the_same_values_give_the_same_findings_live_recorded_and_as_a_csv(tmp_path, rule):
    losses, norms = (noisy(curve, 500, 0.01) for curve in CURVES[rule])
    kind = LossKind(0, 0, "", True, 10) if rule == "not_learning" else REGRESSION
    steps = rows_of(losses, norms, first_step=1)
    live = judged_run()
    live.fold([HELLO, kind])
    for start in range(0, 500, 7):
        live.fold([Steps(0, steps.steps[start : start + 7])])
        live.settle(following=True)
    record(tmp_path / "recording", kind, steps, hello=HELLO)
    sources = (
        live.findings.of(),
        [each for each in opened(tmp_path / "recording").findings.of() if each.rule != "job_failed"],
        logged(tmp_path, every=1, loss=losses, grad_norm=norms, lr=[1e-3] * 500),
    )
    said = [[(each.rule, each.step, each.last_step, each.message) for each in found] for found in sources]
    assert said[0] == said[1] == said[2]
    assert [each[0] for each in said[0]] == ([rule] if rule else [])


# ---- One cause, one finding ----


def test_what_follows_from_a_cause_is_its_detail_for_as_long_as_it_holds():
    ledger = Ledger()

    def report(rule, tensor, step, seen, explains=()):
        ledger.report((rule, tensor, ""), "warning", (seen, "Why?", ""), explains, (), {"step": step})

    report("weight_stuck", "w", 5, "w is stuck.")
    report("no_update", None, 9, "No update.", explains=("weight_stuck", "not_learning"))
    report("not_learning", None, 300, "The loss is flat.")
    (found,) = [finding for _, finding in ledger.take_changed() if finding is not None]
    assert [line.split(": ")[1] for line in found.details] == ["w is stuck.", "The loss is flat."]
    ledger.clear(("no_update", None, ""), 400)
    report("not_learning", None, 700, "The loss is flat.")
    assert [each.severity for each in ledger.findings.values()] == ["info", "warning"]


# ---- In a log ----


def logged(directory, every=10, **columns):
    lines = [",".join(["step", *columns])]
    lines += [",".join(map(str, [every * (at + 1), *row])) for at, row in enumerate(zip(*columns.values()))]
    return read_text(directory, "\n".join(lines) + "\n", "metrics.csv").findings()


def test_a_log_that_diverges_says_where(tmp_path):
    (found,) = logged(
        tmp_path, loss=noisy(lambda at: falling(10 * at) if at < 40 else 9, 100), lr=[0.3] * 100
    )
    assert (found.rule, found.step, found.source[-14:]) == ("diverging", 410, "metrics.csv:42")
    assert "(0.3)" in found.message


@pytest.mark.parametrize("other", ["reward", "d_loss"])
def test_the_loss_of_a_policy_or_a_gan_may_climb_in_a_log(tmp_path, other):
    assert logged(tmp_path, loss=noisy(lambda at: 1 + at / 5, 100), **{other: noisy(falling, 100)}) == []


def test_a_loss_may_climb_in_a_log_while_the_validation_improves(tmp_path):
    assert (
        logged(tmp_path, loss=noisy(lambda at: 0.1 + at / 50, 100), val_map=noisy(lambda at: at / 200, 100))
        == []
    )


def test_a_log_that_stays_at_chance_is_not_learning_and_one_that_ends_there_is_healthy(tmp_path):
    (found,) = logged(tmp_path, loss=noisy(lambda at: CHANCE, 100, 0.005))
    assert found.rule == "not_learning"
    assert "10 classes" in found.message
    assert logged(tmp_path, loss=noisy(lambda at: CHANCE + 8 * 0.8**at, 100, 0.005)) == []


@SEEDS
def test_a_log_whose_loss_falls_slowly_through_chance_is_learning(tmp_path, seed):
    losses = noisy(lambda at: math.log(5) * (1.04 - 0.04 * min(at, 60) / 60), 100, 0.02, seed)
    assert logged(tmp_path, loss=losses) == []


@pytest.mark.parametrize(("rows", "is_short"), [(18, True), (100, False)])
def test_the_all_clear_on_a_log_says_when_it_is_too_short_to_judge(tmp_path, rows, is_short):
    text = "".join(f"{step},{loss}\n" for step, loss in enumerate(noisy(falling, rows)))
    run = read_text(tmp_path, f"step,loss\n{text}", "metrics.csv").run
    run.settle()
    assert ("too few losses" in verdict.nothing_found(run, None)) == is_short
    checks = [(check.kind, check.state) for check in coverage.checks(run, None)]
    assert checks == [("course", "pending" if is_short else "done")]


def test_a_gradient_spike_in_a_log_is_found_but_not_on_its_first_lines(tmp_path):
    norms = noisy(lambda at: 80 if at in (1, 60) else math.inf if at == 80 else 1, 100, 0.2)
    (found,) = logged(tmp_path, loss=noisy(falling, 100), grad_norm=norms)
    assert (found.rule, found.step) == ("grad_spike", 610)


def epochs(directory, valid):
    lines = [f"{at + 1},{2 * 0.85**at},{value}\n" for at, value in enumerate(valid)]
    return read_text(directory, "epoch,train_loss,val_loss\n" + "".join(lines), "metrics.csv").findings()


def test_overfitting_names_the_best_epoch(tmp_path):
    (found,) = epochs(tmp_path, [1.5, 1.1, 0.9, 0.85, 0.88, 0.93, 1.0])
    assert (found.rule, found.severity) == ("overfitting", "info")
    assert "best at epoch 4 (0.85)" in found.message
    assert epochs(tmp_path, [1.5, 1.1, 0.9, 0.85, 0.88, 0.93]) == []


def test_a_train_loss_that_has_risen_since_the_best_epoch_is_not_overfitting(tmp_path):
    train = [3.0, 2.0, 0.5, *(0.5 + 0.02 * at for at in range(1, 10))]
    text = "".join(f"epoch {at} train_loss {x} val_loss {x + 0.1}\n" for at, x in enumerate(train, 1))
    assert "overfitting" not in [found.rule for found in read_text(tmp_path, text).findings()]


@SEEDS
def test_a_noisy_validation_is_not_overfitting(tmp_path, seed):
    assert epochs(tmp_path, noisy(lambda at: 0.8 + 0.5**at, 20, 0.03, seed)) == []


def test_an_epochs_total_among_the_steps_of_a_log_is_no_spike(tmp_path):
    text = ""
    for epoch in range(1, 4):
        text += "".join(f"epoch {epoch} step {step} loss {1 + step % 3 / 10}\n" for step in range(60))
        text += f"epoch {epoch} loss 66.0\n"
    assert read_text(tmp_path, text).findings() == []


def test_a_log_that_grows_or_is_relaunched_gives_the_findings_that_it_would_if_read_whole(tmp_path):
    path = tmp_path / "train.log"
    path.write_text("")
    (source,) = open_sources([str(path)])
    followed = Folded()
    for first, last, spike, expected in ((0, 50, None, []), (50, 90, 70, [70]), (60, 99, 80, [80])):
        with path.open("a") as file:
            file.writelines(
                f"step {at} loss {40 if at == spike else 2 + at % 3 / 10}\n" for at in range(first, last)
            )
        assert [found.step for found in followed.catch_up(source).findings()] == expected
        assert followed.findings() == read(path).findings()
    source.close()


def test_every_row_of_a_log_is_judged_once_though_its_store_thins_them():
    heard = []

    class Listening(Rule):
        name = "listening"

        def on_step(self, step):
            heard.append((step.step, step.loss, step.grad_norm))

    run = judged_run(rules=[Listening])
    run.metrics.capacity = 256
    for start in range(0, 3000, 20):
        for name in ("loss", "grad_norm"):
            run.fold(
                Metric("log", None, at, "train", name, at % 7, from_file=True)
                for at in range(start, start + 20)
            )
    run.settle()
    assert run.metrics.logged("log")["train", "loss"].thinned
    assert heard == [(at, at % 7, at % 7) for at in range(3000)]


@SEEDS
@pytest.mark.parametrize("every", [1, 10])
def test_the_opening_fall_of_a_loss_does_not_hide_a_spike(tmp_path, seed, every):
    losses = noisy(lambda step: 0.33 + 2 * math.exp(-step / 20), 300, seed=seed)

    def spikes():
        rows = "".join(f"{step},{losses[step]}\n" for step in range(every, 300, every))
        logged = read_text(tmp_path, f"step,loss\n{rows}", "log.csv").findings("loss_spike")
        live = judged(losses).findings.of()
        return [each.step for each in logged], [each.step for each in live if each.rule == "loss_spike"]

    assert spikes() == ([], [])
    losses[150] = 4.8
    assert spikes() == ([150], [150])
