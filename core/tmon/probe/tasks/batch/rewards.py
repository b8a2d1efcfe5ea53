"""Finds the reward and the advantage of each row, in the variables of the function that calls the model."""

from __future__ import annotations

import math
from collections import deque
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from ...hooks import frames
from ...kernels import readable

_MAX_FRAMES = 12
_MAX_KEYS = 64


class Completion(NamedTuple):
    """One of the completions that a TRL trainer has scored last."""

    text: str
    reward: float
    advantage: float


class Rewards(NamedTuple):
    """Copies of the job's tensors, with a value for each row."""

    rewards: Tensor | None
    advantages: Tensor | None
    completions: list[Completion]


def find_rewards(rows: int) -> Rewards | None:
    """Looks for tensors named `rewards` and `advantages`, alone or in a batch's dict. Call it inside `quiet`."""
    callers = (frame for frame in frames.stack() if frames.is_users_file(frame.f_code.co_filename))
    for frame in islice(callers, _MAX_FRAMES):
        variables = frames.variables(frame)
        batches = [each for each in variables.values() if type(each) is dict and len(each) <= _MAX_KEYS]
        for scope in (*batches, variables):
            rewards = _for_each_row(scope.get("rewards"), rows)
            advantages = _for_each_row(scope.get("advantages"), rows)
            if rewards is not None or advantages is not None:
                return Rewards(rewards, advantages, _completions_of(variables.get("self")))
    return None


def _for_each_row(value: object, rows: int) -> Tensor | None:
    tensor = readable(value)
    if tensor is None or tensor.shape not in ((rows,), (rows, 1)):
        return None
    return tensor.detach().reshape(rows).clone()


def _completions_of(trainer: object) -> list[Completion]:
    """Returns a TRL trainer's table of completions. Only that has the rewards, since its loss gets the advantages."""
    own = frames.attributes(trainer)
    logs = own.get("_logs")
    weights = readable(own.get("reward_weights"))
    if type(logs) is not dict or weights is None or not weights.is_cpu:
        return []
    by_function = list(frames.attributes(logs.get("rewards")).values())
    columns: list[Any] = [logs.get("completion"), logs.get("advantages"), *by_function]
    if len(by_function) != weights.numel() or any(type(column) is not deque for column in columns):
        return []
    factors = weights.tolist()
    return [
        Completion(_text_of(completion), _weighted_sum(rewards, factors), advantage)
        for completion, advantage, *rewards in zip(*columns)
    ]


def _weighted_sum(rewards: list[float], factors: list[float]) -> float:
    """Adds up a completion's rewards. A reward function gives NaN for one to which it does not apply."""
    return sum(reward * factor for reward, factor in zip(rewards, factors) if not math.isnan(reward))


def _text_of(completion: object) -> str:
    """Returns the text of a completion, which is either a string or a list of messages."""
    if type(completion) is list and completion:
        completion = frames.attributes(completion[0]).get("content")
    return completion.strip() if type(completion) is str else ""


def reward_of(completions: list[Completion], advantage: float, text: str) -> float | None:
    """Returns a row's reward. The rows have been shuffled, so it is found by its advantage, and then by its text."""
    alike = [each for each in completions if math.isclose(each.advantage, advantage, abs_tol=1e-7)]
    if len({each.reward for each in alike}) > 1:
        alike = [each for each in alike if each.text in text]
        longest = max((len(each.text) for each in alike), default=0)
        alike = [each for each in alike if len(each.text) == longest]
    rewards = {each.reward for each in alike}
    return rewards.pop() if len(rewards) == 1 else None
