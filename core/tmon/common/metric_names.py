"""What the name of a logged number says: its split, and whether it is an objective, position or setting."""

from __future__ import annotations

import re
from functools import lru_cache


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


SPLITS = {
    **dict.fromkeys(("train", "training", "trn", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validating", "validate", "vali", "dev", "cv"), "valid"),
    **dict.fromkeys(("eval", "evaluation", "evaluating", "evaluate", "evaluated"), "valid"),
    **dict.fromkeys(("test", "testing", "tested"), "test"),
}

UNDIRECTED = True, 7  # The prominence of a result that does not say which checkpoint is best.

_LOWER = word_set(
    "loss losses nll ppl perplexity wer cer ter der eer ser err error errorrate mse mae rmse mape msle "
    "bpc bpb fid cost ce crossentropy logloss lpips niqe nme epe mpjpe"
)
_HIGHER = word_set(
    "acc accu accuracy top prec f1 fscore auc auroc aucroc auprc bleu sacrebleu chrf rouge rougel "
    "rougelsum meteor cider map ap iou miou dice precision recall psnr ssim snr sdr sisnr pesq stoi "
    "reward objf em r2 correct spearman spearmanr pearson pearsonr mcc matthews ndcg mrr likelihood "
    "loglike elbo rew rewards return eprewmean rewmean success aacc macc mdice mfscore pck pq nds "
    "kappa qwk hits score scores accuracies dsc jaccard"
)
# With one of these, a name that mentions an objective is about it, and is not it.
_ABOUT = word_set(
    "scale scaler scaling weight weights coef coeff coefficient factor lambda alpha beta gamma ratio type "
    "fn func function name best min max minimum maximum lowest highest target threshold thresh tol tolerance patience "
    "delta interval freq frequency every steps epochs iters window use num number count size dim margin "
    "smoothing eps decay mixed initial init prev previous improved improvement decreased increased change "
    "time timing runtime code p k grad gradient std stddev var variance"
)
_SETTINGS = word_set(
    "seed epochs workers dropout momentum decay warmup interval patience dir path optimizer scheduler "
    "layers heads hidden resume device betas eps config size bsz dim freq"
)
_BOOKKEEPING = word_set("best fold timestamp pid rank wall eta consumed iterations percentage")
# Counters, clocks and gauges: an epoch's value is their last, and not their mean.
_NOT_AVERAGED = word_set(
    "scale count elapsed seen tokens samples mem memory runtime time flos updates episodes timesteps"
)
# These need predictions to be decoded or ranked, which is seldom done on the training set.
_EVALUATIVE = word_set(
    "wer cer eer der fid lpips niqe bleu sacrebleu chrf rouge meteor cider map ap miou auc auroc f1 fscore psnr "
    "ssim pesq stoi ndcg mrr score dice iou"
)
_SPEEDS = word_set("sec second s ms fps wps wpb ups throughput speed len length")
_SECONDARY = word_set("precision recall top5 acc5 prec5 ap50 ap75 map50 aacc macc")
_LOSS_TERMS = word_set("box_loss cls_loss obj_loss dfl_loss policy_loss")
_SYNONYMS = ({"ppl", "perplexity"}, {"acc", "accuracy", "accu"}, {"lr", "learning_rate", "learning rate"})
_REWARD = re.compile(
    r"(?:(?:rollout|charts|critic|env|objective|ppo)/)?"
    r"(?:(?:ep|episode|episodic|mean|avg|average|total|cumm?ulative|rlhf)[ _])*"
    r"(?:rew|rewards?|return)(?:[_/](?:mean|avg)| score)?"
)
# These name an objective, and do not say how good a model is: the losses of reinforcement learning, which follow
# its own data, and what a preference trainer gives to one side of each pair.
_NO_DIRECTION = re.compile(
    r"(?<![a-z])(?:(?:pg|policy|actor|act|critic|cri|vf|ppo|grpo|rl|surrogate)[ _/](?:\w+_)?loss|loss/(?:policy|value)"
    r"|(?:rewards?|scores?)[ _/](?:chosen|rejected)|(?:chosen|rejected)[ _/](?:last_)?(?:rewards?|scores?))"
)
# A group of several metrics, as in `add_scalars("Loss&Acc", ...)`, says nothing of each.
_MIXED_GROUP = re.compile(r"^[a-z]+ ?(?:&|\+|[ _]and[ _]) ?[a-z]+[/_]|^.*/(?=acc(?:uracy)?$)")
_TOTAL_STEPS = re.compile(r"(?:total|max)_(?:steps|iters)")
_AVERAGE = re.compile(r"(?:avg|average|running|smoothed|ema)[ _/].*|.*[ _/](?:avg|epoch)")
_MAIN = re.compile(
    r"(?:(?:total|tot|lm|reduced|avg|average|mean|main|batch|epoch|running)[ _/-])?loss(?:_step|_epoch|_avg)?"
    r"|loss(?:es)?[ _/](?:total|all|sum)|l_total|objf"
)
_TOKEN = re.compile(r"[a-z]+(?:\d+(?:[a-z](?![a-z]))?)?")  # The k of `gsm8k` is no word.
# Sentence Transformers scores each size of an embedding apart.
_EMBEDDING_SIZE = re.compile(r"(?<![a-z])dim_\d+_")
_CUE_WORDS = _LOWER | _HIGHER | {"per", "pass", *SPLITS}
_WORD = re.compile(r"[a-z]+\d*")
_CUE = re.compile(r"^(?:ep|it|l$|f$|r$|top|entropy|match)|step|batch|update|loss|acc")
_RATE = re.compile(r"(?:^|[^a-z])(?:lr|learning[ _-]?rate)(?![a-z])")
_NORM = re.compile(r"g(?:rad(?:ient)?)?[ _-]?norm")

_SPLIT_WORD = "|".join(sorted(SPLITS, key=len, reverse=True))
_SPLIT_IN_NAME = (
    re.compile(rf"^({_SPLIT_WORD})(?:[\W_]+|(?=loss|acc))"),
    re.compile(rf"[ _/.:-]*[ _/.:(\[-]({_SPLIT_WORD})[)\]]?$"),
    re.compile(rf"[ _/.-]({_SPLIT_WORD})(?=[ _/.-])"),
)
_EPOCH = re.compile(
    r"(?:(?:cur|current|trainer)[ _/])?(?:epoch|episode|ep)(?:[ _]?(?:idx|index|id|num|no\.?|number|#))?"
)
# The first kind that a record has is its step: a global count is better than one within the epoch.
_STEPS = (
    re.compile(
        r"(?:trainer/)?(?:global[ _]?steps?(?:/max_steps)?|num_updates)|(?:time/|misc/)?total[ _]timesteps"
    ),
    re.compile(r"(?:current_steps|_?step|steps|timesteps)"),
    re.compile(r"iter(?:ation)?s?(?:_num)?|itr|it"),
    re.compile(r"batch(?:_idx|_index)?|updates?"),
)


@lru_cache(maxsize=4096)
def without_split(name: str) -> tuple[str | None, str]:
    """Separates a name from its split: `Loss/val` gives `("valid", "loss")`."""
    name = " ".join(name.lower().split())
    for pattern in _SPLIT_IN_NAME:
        if (match := pattern.search(name)) and (rest := name[: match.start()] + name[match.end() :]):
            return SPLITS[match[1]], rest
    return None, name


@lru_cache(maxsize=4096)
def _tokens(name: str) -> frozenset[str]:
    name = _EMBEDDING_SIZE.sub("", name)
    tokens = _TOKEN.findall(re.sub(r"\bf[-_]score|(?<=[a-z])[@-](?=\d)", _joined, name.lower()))
    return frozenset(tokens + [token.rstrip("0123456789") for token in tokens])


def _joined(match: re.Match[str]) -> str:
    return re.sub(r"[-_@]", "", match[0])


@lru_cache(maxsize=4096)
def higher_is_better(metric: str) -> bool | None:
    """Whether higher values of a metric are better. None for a number with no direction, such as a learning rate."""
    return None if _NO_DIRECTION.search(metric.lower()) else _direction_of_name(metric)


@lru_cache(maxsize=4096)
def _direction_of_name(metric: str) -> bool | None:
    tokens = _tokens(metric if metric.startswith("best") else _MIXED_GROUP.sub("", metric.lower()))
    if (tokens & _ABOUT) - ({"k"} if "top" in tokens else set()):
        return None
    if tokens & _LOWER or metric.lower() == "per" or any(token.endswith("loss") for token in tokens):
        return False
    if {"cross", "entropy"} <= tokens or metric.startswith("l_"):
        return False
    if tokens & _HIGHER or {"exact", "match"} <= tokens or "pass@" in metric:
        return not tokens & {"neg", "negative"}
    return None


def is_objective(metric: str) -> bool:
    """Whether a name is that of a loss, a reward or a score."""
    return _direction_of_name(metric) is not None


@lru_cache(maxsize=4096)
def is_main_objective(metric: str) -> bool:
    return bool(_MAIN.fullmatch(metric))


@lru_cache(maxsize=4096)
def is_learning_rate(metric: str) -> bool:
    return bool(_RATE.search(metric))


def is_grad_norm(metric: str) -> bool:
    return bool(_NORM.fullmatch(metric))


@lru_cache(maxsize=4096)
def is_setting(name: str) -> bool:
    return bool(_tokens(name) & _SETTINGS) and not is_objective(name)


@lru_cache(maxsize=4096)
def is_worth_listing(metric: str) -> bool:
    """Whether a metric belongs in the tables. Counters, settings and running bests say nothing about an epoch."""
    if is_epoch(metric) or step_kind(metric) is not None or _TOTAL_STEPS.fullmatch(metric):
        return False
    return not (
        _tokens(metric) & _BOOKKEEPING
        or is_setting(metric)
        or metric.startswith("best")
        or metric in ("v_num", "", "index", "unnamed: 0", "hp_metric")
    )


@lru_cache(maxsize=4096)
def is_epoch(name: str) -> bool:
    return bool(_EPOCH.fullmatch(name))


@lru_cache(maxsize=4096)
def step_kind(name: str) -> int | None:
    """Ranks a name as a step counter, with 0 for the most reliable. None for a name that counts no steps."""
    return next((kind for kind, pattern in enumerate(_STEPS) if pattern.fullmatch(name)), None)


@lru_cache(maxsize=4096)
def is_averaged(metric: str) -> bool:
    """Whether the mean over an epoch's batches makes sense."""
    return is_objective(metric) or not (is_learning_rate(metric) or _tokens(metric) & _NOT_AVERAGED)


@lru_cache(maxsize=4096)
def is_running_average(metric: str) -> bool:
    return bool(_AVERAGE.fullmatch(metric))


@lru_cache(maxsize=4096)
def is_evaluative(metric: str) -> bool:
    """Whether it is usually measured on held-out data."""
    return bool(_tokens(metric) & _EVALUATIVE) and "loss" not in metric and not is_loss_term(metric)


@lru_cache(maxsize=4096)
def may_abbreviate_validation(metric: str) -> bool:
    """Whether it is an objective's name after a `v`, as `v_loss` and `vacc` are."""
    if metric.startswith(("v_", "v ")):
        return is_objective(metric) and not is_reward(metric)
    return metric.startswith("v") and metric[1:] in _LOWER | _HIGHER


@lru_cache(maxsize=4096)
def is_in_another_script(metric: str) -> bool:
    """Whether it has a word that may name a split, and is not in Latin letters. One Greek letter is no word."""
    return len([letter for letter in metric if letter.isalpha() and not letter.isascii()]) > 1


def may_be_about_training(line: str) -> bool:
    """Whether a line has any word that could be part of a place, a split or an objective."""
    return any(map(_is_cue, _WORD.findall(line.lower())))


@lru_cache(maxsize=2**14)
def _is_cue(word: str) -> bool:
    return bool(_CUE.search(word)) or word in _CUE_WORDS or word.rstrip("0123456789") in _CUE_WORDS


@lru_cache(maxsize=4096)
def is_loss(metric: str) -> bool:
    """Whether a name is that of the total loss, or of one term of it."""
    return is_main_objective(metric) or is_loss_term(metric) or ("loss" in metric and is_objective(metric))


def is_loss_term(metric: str) -> bool:
    """Whether a metric is one term of a loss, such as `box_loss`."""
    return metric.startswith("l_") or metric in _LOSS_TERMS


def is_reward(metric: str) -> bool:
    return bool(_REWARD.fullmatch(metric))


def synonyms(metric: str) -> list[str]:
    return sorted(next((group for group in _SYNONYMS if metric in group), set()) - {metric})


@lru_cache(maxsize=4096)
def prominence(metric: str, validated: bool) -> tuple[bool, int]:
    """Lower for the names that are more likely to say which checkpoint is best.

    Of the known objectives, validation's come first. Every other name comes after them all.
    """
    if higher_is_better(metric) is None:
        known = metric in ("xent", "l2", "counts", "posterior")
        setting = is_learning_rate(metric) or is_grad_norm(metric)
        if known or is_objective(metric) or (validated and not setting and not _tokens(metric) & _SPEEDS):
            return UNDIRECTED
        if setting:
            return True, 9
        return True, 8 if is_averaged(metric) else 10
    if is_reward(metric):
        rank = 0
    elif is_main_objective(metric):
        rank = 1 if metric in ("loss", "objf") else 2
    elif "loss" in metric or "objf" in metric or metric.startswith("l_"):
        rank = 5 if validated else 3  # One term of a loss says less than an accuracy does.
    else:
        rank = 6 if _tokens(metric) & _SECONDARY else 4
    return not validated, rank
