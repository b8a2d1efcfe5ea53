"""What the numbers in well-known trainers' logs mean. A new trainer is one more entry in PROFILES, or in a plugin.

Patterns for names see them in lower case, and must match them whole.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from ...common import plugins
from ...common.errors import TmonError
from .layouts import CifarBars, CopyPaste, LineLayout, YoloConsole


@dataclass(frozen=True)
class LineForm:
    """One kind of line in a trainer's printed log.

    The pattern's group `pairs` holds `name: value` pairs, and `subset` names the data that is evaluated. Any
    other named group is one field, such as `epoch` or `step`. A line with no place takes the last train line's.
    """

    pattern: str
    split: str | None = None
    running: bool = False  # Its values are averages over the epoch so far.
    in_epoch: bool = False  # Its epoch is the one that an earlier line named, or else 0.


@dataclass(frozen=True)
class TrainerProfile:
    """How to know one trainer's log, whether text, table, JSON or TensorBoard file, and how to read it."""

    name: str
    sign: str = ""  # Is found in a line, a header or a tag that no other trainer writes.
    fields: tuple[tuple[str, ...], ...] = ()  # Other signs: the names that a row or an object has together.
    lines: tuple[LineForm, ...] = ()
    layout: type[LineLayout] | None = None
    renames: tuple[tuple[str, str], ...] = ()  # An empty new name drops the field.
    valid: str = ""  # The names that are measured on the validation set and do not say so.
    train_mark: str = ""  # A row that has no such name is a validation.
    validation_follows: bool = False  # A validation's own step is not the training's.
    tensorboard_counts_epochs: bool = False
    closes_with_best: bool = False  # Its last TensorBoard scalars are of the best weights, and no epoch's.
    judged_by: tuple[str, ...] = ()  # The first that the log has.
    names_judge: str = ""  # Finds, in a line, the metric that this run was told to judge by.
    rank: str = ""  # Finds, in a line, the number of the rank that printed it.
    supervised: bool = True  # Otherwise its loss is not expected to fall.


_N = r"[-+]?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf)"

_OPENMMLAB = TrainerProfile(
    "OpenMMLab",
    sign=r" - mm\w+ - INFO|BasedRunner|^(?:coco/\w+|accuracy/top1|decode\.loss_ce)$",
    fields=(("mode", "epoch", "iter", "lr"), ("data_time", "time", "step", ".*lr")),
    lines=(
        LineForm(r"Epoch(?:\(train\))? *\[ *(?P<epoch>\d+)\]\[ *(?P<step>\d+)/\d+\](?P<pairs>.*)", "train"),
        LineForm(r"Iter(?:\(train\))? *\[ *(?P<step>\d+)/\d+\](?P<pairs>.*)", "train"),
        LineForm(r"Epoch\(val\) *\[ *(?P<epoch>\d+)\]\[[^\]]*\](?P<pairs>.*)", "valid"),
        LineForm(r"(?:Epoch|Iter)\(val\) *\[[^\]]*\](?P<pairs>.*)", "valid"),
        LineForm(r"(?:Epoch|Iter)\(test\) *\[[^\]]*\](?P<pairs>.*)", "test"),
    ),
    renames=((r".*copypaste|eta|time|data_time", ""),),
    valid=r"(?:coco|accuracy|acc|pascal_voc)/.*|aacc|m(?:iou|acc|dice|fscore|precision|recall)|pck|nme",
    train_mark=r".*(?:loss|lr).*",
    validation_follows=True,
    judged_by=(
        r"(?:.*/)?(?:bbox_|segm_)?map",
        "miou",
        r"acc(?:uracy)?[/_]top-?1|top1_acc",
        "coco/ap|ap",
        "psnr",
    ),
    names_judge=r"save_best='(?!auto)([^']+)'|The best checkpoint with \S+ (\S+) at ",
)

PROFILES = (
    TrainerProfile(
        "Ultralytics",
        sign=r"train/(?:box|obj|dfl)_loss|metrics/(?:accuracy_top1|\w+\([BMP]\))|^\s*Epoch\s+(?:gpu|GPU)_mem\s"
        rf"|^\s*\d+/\d+ +[\d.]+G(?: +{_N}){{3,9}}: +\d+%|^\s*Class +Images +(?:Labels|Targets|Instances) ",
        fields=((r"train/(?:box|obj|dfl)_loss|metrics/(?:accuracy_top1|map.*)",),),
        layout=YoloConsole,
        valid=r"metrics/.*",
        tensorboard_counts_epochs=True,
        closes_with_best=True,
        judged_by=(
            r"(?:metrics/)?m_?ap(?:50[-_]95|_0\.5:0\.95)\([mp]\)",
            r"(?:metrics/)?m_?ap(?:50[-_]95|_0\.5:0\.95)(?:\(b\))?",
            r"metrics/accuracy_top1|top1_acc",
        ),
    ),
    TrainerProfile(
        "YOLOv5 and YOLOv7, in results.txt",
        sign=rf"^\s*\d+/\d+ +[\d.]+G(?: +{_N}){{13}}\s*$",
        lines=(
            LineForm(
                rf"^\s*(?P<epoch>\d+)/\d+ +[\d.]+G +(?P<box_loss>{_N}) +(?P<obj_loss>{_N}) +(?P<cls_loss>{_N})"
                rf" +(?P<loss>{_N}) +{_N} +{_N} +(?P<val_precision>{_N}) +(?P<val_recall>{_N})"
                rf" +(?P<val_map50>{_N}) +(?P<val_map50_95>{_N}) +(?P<val_box_loss>{_N})"
                rf" +(?P<val_obj_loss>{_N}) +(?P<val_cls_loss>{_N})\s*$"
            ),
        ),
        judged_by=("map50_95",),
    ),
    # Its `epoch` counts passes over the data, and says nothing of when it validates.
    replace(
        _OPENMMLAB,
        name="OpenMMLab, by iteration",
        sign=r"^(?!.*EpochBasedRunner)\{.*IterBasedRunner",
        fields=(("mode", "epoch", "iter", r"decode(?:_\d)?\..*"),),
        renames=(*_OPENMMLAB.renames, ("epoch", "")),
    ),
    _OPENMMLAB,
    TrainerProfile(
        "Detectron2",
        sign=r"\b(?:d2\.(?:engine|utils|data)[\w.]*|detectron2)(?:\]:| INFO:)"
        r"|^(?:eta_seconds|fast_rcnn/\w+|bbox/AP)$",
        fields=(("iteration", "total_loss"), ("iteration", "bbox/ap")),
        lines=(LineForm(r"utils\.events.*\biter: (?P<step>\d+)\s(?P<pairs>.*)", "train"),),
        layout=CopyPaste,
        renames=((r"eta_seconds|(?:last_|rank_)?(?:data_)?time|max_mem|.*/(?:ap|iou|acc)-.*", ""),),
        valid=r"(?:.*/)?(?:bbox|segm|keypoints|sem_seg|panoptic_seg|box_proposals)/.*",
        judged_by=("bbox/ap", "segm/ap", "panoptic_seg/pq", "sem_seg/miou", r".*/(?:bbox|segm)/ap"),
    ),
    TrainerProfile(
        "Stable-Baselines3",
        sign=r"rollout/ep_(?:rew|len)_mean|(?:^|/)total[_ ]timesteps|eval/mean_reward|^time/fps$|^Eval num_timesteps=",
        renames=((r"(?:time/|misc/)?(?:iterations|episodes|n_?updates|serial_timesteps)", ""),),
        fields=((r"(?:time|misc)/total_timesteps",),),
        judged_by=("mean_reward", r"(?:rollout/)?ep_?rew(?:ard)?_?mean"),
        supervised=False,
    ),
    TrainerProfile(
        "fastai",
        sign=r"^\W*epoch\W+train_loss\W+valid_loss\W(?:.*\W)?time\W*$|^epoch {5}train_loss  valid_loss\b",
        names_judge=r"Better model found at epoch \d+ with (?:val(?:id)?_)?(\S+) value",
        valid=r"(?!train_|valid_|epoch$|time$).*",
    ),
    TrainerProfile(
        "Flair",
        sign=r"epoch \d+ - iter \d+/\d+ - loss |EPOCH \d+ done: loss ",
        lines=(
            LineForm(rf"epoch (?P<epoch>\d+) - iter (?P<step>\d+)/\d+ - loss (?P<loss>{_N})", "train", True),
            LineForm(rf"EPOCH (?P<epoch>\d+) done: loss (?P<loss>{_N}) - lr:? (?P<lr>{_N})", "train", True),
            LineForm(r"\bDEV\s*: (?P<pairs>loss .*)", "valid"),
            LineForm(r"\bTEST\s*: (?P<pairs>loss .*)", "test"),
            LineForm(r"\bTRAIN\s*: (?P<pairs>loss .*)", "train", True),
            # The closing report is on the best model.
            LineForm(rf"MICRO_AVG: acc (?P<final_acc>{_N}) - f1-score (?P<final_f1>{_N})", "test"),
            LineForm(rf"^\W*- F1?-score \(micro\) (?P<final_f1>{_N})", "test"),
            LineForm(rf"^\W*- Accuracy (?P<final_acc>{_N})", "test"),
        ),
        judged_by=(r"f1?-score(?: \(micro avg\))?|score",),
    ),
    TrainerProfile(
        "BasicSR",
        sign=r"[\[<]epoch: *[\d,]+, iter: *[\d,]+(?:, lr:|>)",
        lines=(
            LineForm(
                rf"[\[<]epoch: *(?P<epoch>[\d,]+), iter: *(?P<step>[\d,]*\d)(?:, lr:\(?(?P<lr>{_N}))?"
                r".*[\]>](?P<pairs>[^\]>]*)$"
            ),
            LineForm(r"INFO: Validation(?: (?P<subset>[^\s,#]+))?,?\s*(?P<pairs>#.*)?$", "valid"),
            LineForm(r"^\s*# (?P<pairs>\w+: .*)", "valid"),
        ),
        valid=r"psnr|ssim|niqe|lpips|fid",
        judged_by=("psnr",),
    ),
    TrainerProfile(
        "pix2pix and CycleGAN",
        sign=r"\(epoch: \d+, iters: \d+, time: ",
        lines=(LineForm(r"\(epoch: (?P<epoch>\d+), iters: (?P<step>\d+), [^)]*\)(?P<pairs>.*)", "train"),),
        supervised=False,
    ),
    TrainerProfile(
        "llm.c",
        sign=r"^s:\d+ (?:tel|trl|eval):",
        lines=(LineForm(r"^s:(?P<step>\d+) (?P<pairs>.*)"),),
        renames=(
            ("trl", "train_loss"),
            ("tel", "val_loss"),
            ("norm", "grad_norm"),
            ("eval", "val_hellaswag_acc"),
        ),
    ),
    TrainerProfile(
        "build-nanogpt",
        sign=r"^\d+ (?:train|val|hella) \d+\.\d{4,}$",
        lines=(LineForm(r"^(?P<step>\d+) (?P<pairs>(?:train|val|hella) \S+)$"),),
        renames=(("train", "train_loss"), ("val", "val_loss"), ("hella", "val_hellaswag_acc")),
    ),
    TrainerProfile(
        "nnU-Net",
        sign=r"^\d{4}-\d\d-\d\d [\d:]{8}\.\d{6}: (?:train loss : |train_loss |Current learning rate: )",
        lines=(
            LineForm(r"^(?:[-\d :.]+: )?[Ee]poch:? +(?P<epoch>\d+)\s*$", "train"),
            LineForm(rf": train[ _]loss(?: :)? (?P<loss>{_N})", "train", True),
            LineForm(rf": (?:validation loss:|val_loss) (?P<loss>{_N})", "valid"),
            LineForm(r": (?:Average global foreground Dice:|Pseudo dice) (?P<dice>\[.*\])", "valid"),
            LineForm(rf": (?:lr|Current learning rate): (?P<lr>{_N})", "train"),
            LineForm(rf": Mean Validation Dice: +(?P<final_dice>{_N})", "test"),
        ),
        judged_by=("dice",),
    ),
    TrainerProfile(
        "WeNet",
        sign=r" TRAIN Batch \d+/\d+ loss ",
        lines=(
            LineForm(r" TRAIN Batch (?P<epoch>\d+)/(?P<step>\d+) (?P<pairs>.*)", "train"),
            LineForm(r" CV Batch \d+/\d+ "),  # Its figures are of single batches.
            LineForm(r" Epoch (?P<epoch>\d+) CV info (?P<pairs>.*)", "valid"),
        ),
    ),
    TrainerProfile(
        "pytorch-cifar",
        sign=r"Step: \S+ \| Tot: \S+ \| Loss: ",
        lines=(LineForm(r"^Epoch: (?P<epoch>\d+)$", "train"),),
        layout=CifarBars,
        judged_by=("acc",),
    ),
    TrainerProfile(
        "torchvision's references", sign=r"^Epoch: \[\d+\] .* eta: .* data: ", judged_by=("acc@1",)
    ),
    TrainerProfile(
        "verl",
        sign=r"(?:^|\) )step:\d+ - [\w-]+/\S+:|^actor/pg_loss$|^val-core/|Initial validation metrics: ",
        fields=((r"actor/pg_loss|val-core/.*",),),
        lines=(
            LineForm(r"(?<![\w/])step:(?P<step>\d+) - (?P<pairs>.*)"),
            LineForm(r"(?:Initial|Final) validation metrics: |[\"']val[-/]"),  # A step's line repeats these.
        ),
        # Its first validation has no epoch, and a run seldom has more than one.
        renames=(
            ("training/(?:epoch|global_step)", ""),
            ("(?:actor|critic)/.*", r"train/\g<0>"),
            ("val-core/(.*)", r"valid/\1"),
            ("val-aux/(.*)", r"valid/aux/\1"),
        ),
        judged_by=(
            r"(?!aux/).*/(?:acc|reward)/mean@\d+",
            "test_score/.*",
            "critic/rewards/mean",
            "critic/score/mean",
        ),
    ),
    TrainerProfile(
        "ms-swift",
        fields=(("global_step/max_steps",), ("iteration", r"train_speed\(s/it\)")),
        renames=((r"(?:elapsed|remaining)_time|percentage", ""),),
    ),
    TrainerProfile(
        "torchtune",
        sign=r"^\d+\|\d+\|Loss: ",
        lines=(
            LineForm(rf"(?<![\d|])(?P<epoch>\d+)\|(?P<step>\d+)\|Loss: (?P<loss>{_N})", "train"),
            LineForm(rf"Validation loss: (?P<loss>{_N})", "valid"),
        ),
    ),
    TrainerProfile(
        "DeepSpeed-Chat, with PPO",
        sign=r"Total Generation Batches \d|\|ppo_ep: \d|\| PPO Epoch: \d",
        lines=(
            LineForm(r"epoch: (?P<epoch>\d+)\|step: (?P<step>\d+)\|ppo_ep: \d+\|(?P<pairs>.*)", "train"),
            LineForm(
                rf"Epoch: (?P<epoch>\d+) \| Step: (?P<step>\d+) \| PPO Epoch: \d+ \| Actor Loss: (?P<actor_loss>{_N})"
                rf" \| Critic Loss: (?P<critic_loss>{_N})(?: \| Unsupervised Loss: (?P<unsupervised_loss>{_N}))?",
                "train",
            ),
            LineForm(
                rf"[Aa]verage reward score: (?P<reward>{_N})(?: \| EMA reward score: (?P<ema_reward>{_N}))?"
            ),
        ),
        judged_by=("reward",),
        supervised=False,
    ),
    TrainerProfile(
        "DeepSpeed-Chat",
        sign=r"\* Evaluating (?:perplexity|rewards?), Epoch \d+/|Beginning of Epoch \d+/\d+, Total Micro Batches",
        lines=(
            # DPO's heading, `Evaluating rewards`, calls the evaluation before training that of epoch 1.
            LineForm(r"(?:Beginning of|\* Evaluating (?:perplexity|reward),) Epoch (?P<epoch>\d+)/", "train"),
            # This line counts epochs from 0, and all others from 1.
            LineForm(
                rf"Epoch: \d+, Step: (?P<step>\d+), Rank: \d+, loss = (?P<loss>{_N})", "train", in_epoch=True
            ),
            LineForm(rf"Epoch (?P<epoch>\d+)/\d+ with loss (?P<loss>{_N})", "train", running=True),
            LineForm(r"Iter (?P<step>\d+): (?P<pairs>c_scores: .*)", "valid", in_epoch=True),
            LineForm(r"^(?:\S+: )?(?P<pairs>(?:ppl|chosen): .*)", "valid", in_epoch=True),
            LineForm(
                rf"(?:chosen_last_scores \(higher is better\) : (?P<chosen_score>{_N}), )?"
                rf"(?:rejected_last_scores \(lower is better\) : (?P<rejected_score>{_N}), )?"
                rf"acc \(higher is better\) : (?P<acc>{_N})",
                "valid",
            ),
        ),
        rank=r", Rank: (\d{1,9}), ",
        judged_by=("acc",),
    ),
    TrainerProfile("timm", fields=(("epoch", "eval_top1"),), judged_by=("top1",)),
    TrainerProfile("DeiT and MAE", fields=(("epoch", "test_acc1"),), judged_by=("acc1",)),
    TrainerProfile(
        "DETR",
        fields=((r"test_coco_eval_\w+",),),
        renames=((r"test_coco_eval_(\w+)", r"test_\1_ap"),),  # The first of the list.
        judged_by=("bbox_ap",),
    ),
)


def all_profiles() -> tuple[TrainerProfile, ...]:
    """The profiles of the plugins in use, and then ours. The first that recognises a log reads it."""
    return (*(profile for plugin in plugins.in_use() for profile in profiles_of(plugin)), *PROFILES)


def profiles_of(plugin: plugins.Plugin) -> list[TrainerProfile]:
    """The profiles that a plugin offers. Raises TmonError for one that cannot be used."""
    profiles = [each for each in plugin.members if isinstance(each, TrainerProfile)]
    for profile in profiles:
        try:
            _check(profile)
        except (re.error, TypeError, ValueError, AttributeError) as error:
            raise TmonError(
                f"In the plugin {plugin.name}, the trainer profile {profile.name!r} cannot be used: {error}.",
                "docs/reference/rules.md shows how one is written.",
            ) from None
    return profiles


def _check(profile: TrainerProfile) -> None:
    if not (profile.sign or profile.fields):
        raise ValueError("it has neither a `sign` nor `fields`, so no log would be recognised")
    if any(isinstance(each, str) for each in (profile.judged_by, *profile.fields, *profile.renames)):
        raise TypeError("`judged_by`, and each item of `fields` and `renames`, must be a tuple")
    if any(form.split not in (None, "train", "valid", "test") for form in profile.lines):
        raise ValueError("a line's split must be train, valid or test")
    patterns = [profile.sign, profile.valid, profile.train_mark, profile.names_judge, profile.rank]
    patterns += profile.judged_by
    patterns += [form.pattern for form in profile.lines]
    patterns += [name for names in profile.fields for name in names]
    for pattern in patterns:
        re.compile(pattern)
    for pattern, new_name in profile.renames:
        re.sub(pattern, new_name, "")
