"""Finds the job's own tokenizer, and decodes with it.

All of it belongs to the training thread. It calls only methods that leave a tokenizer as it is. Those of a fast
tokenizer also hold the GIL and start no thread pool, so they cannot collide with a thread or a fork of the job's.
"""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..hooks import frames

_MAX_OBJECTS = 10_000
_MAX_ITEMS = 256  # A longer container holds data.
_MAX_CANDIDATES = 4
_MAX_BYTES_OF_CHARACTER = 4
_BROKEN_CHARACTER = "\ufffd"
_NOT_SEARCHED = (type, ModuleType, CodeType, Tensor, Optimizer)


@dataclass(frozen=True)
class SpecialTokens:
    """The ids with a meaning of their own, from the tokenizer, or else from the model's config."""

    pad: int | None = None
    bos: int | None = None
    mask: int | None = None
    eos: frozenset[int] = frozenset()  # With the end-of-turn tokens at which generation stops.
    all: frozenset[int] = frozenset()
    added: frozenset[int] = frozenset()  # The tokenizer's added tokens, special or not.


class Tokenizer:
    """One of the job's tokenizers. There is a subclass for each library. It must not be kept."""

    def __init__(self, own: Any) -> None:
        self.own = own

    def size(self) -> int:
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text, with its special tokens."""
        raise NotImplementedError

    def roles(self) -> dict[str, int]:
        """Returns the ids of `pad`, `bos`, `eos` and `mask`, as far as it has them."""
        return {}

    def added(self) -> dict[int, bool]:
        """Returns the id of each added token, and whether it is special."""
        return {}

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Returns the text that each token adds. A character that takes several tokens goes to the last of them."""
        pieces = []
        context: tuple[int, ...] = ()  # The piece before, which decides whether a space comes first.
        waiting: tuple[int, ...] = ()
        decode = functools.cache(self.decode)
        for token in ids:
            waiting += (token,)
            text = decode(context + waiting)
            if text.endswith(_BROKEN_CHARACTER) and len(waiting) < _MAX_BYTES_OF_CHARACTER:
                pieces.append("")
                continue
            pieces.append(text[len(decode(context)) :])
            context = waiting
            waiting = ()
        return pieces


class _Tokenizers(Tokenizer):
    """A `tokenizers.Tokenizer`."""

    def size(self) -> int:
        # To count the added tokens too, it would copy the whole vocabulary.
        return int(max(self.own.get_vocab_size(False), max(self.added(), default=0) + 1))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.own.decode(list(ids), skip_special_tokens=False))

    def roles(self) -> dict[str, int]:
        padding = self.own.padding
        return {"pad": padding["pad_id"]} if padding else {}

    def added(self) -> dict[int, bool]:
        return {index: token.special for index, token in self.own.get_added_tokens_decoder().items()}


class _Transformers(Tokenizer):
    """A tokenizer of Transformers. Its own `decode` is avoided, since that sets attributes and logs warnings."""

    def __init__(self, own: Any) -> None:
        super().__init__(own)
        backend = vars(own).get("_tokenizer")
        self._fast = _Tokenizers(backend) if _kind_of(type(backend)) is _Tokenizers else None

    def size(self) -> int:
        return self._fast.size() if self._fast else len(self.own)

    def decode(self, ids: Sequence[int]) -> str:
        if self._fast:
            return self._fast.decode(ids)
        return str(self.own.convert_tokens_to_string(self.own.convert_ids_to_tokens(list(ids))))

    def roles(self) -> dict[str, int]:
        tokens = self.own.special_tokens_map
        named = {role: tokens.get(f"{role}_token") for role in ("pad", "bos", "eos", "mask")}
        return {role: self.own.convert_tokens_to_ids(str(token)) for role, token in named.items() if token}

    def added(self) -> dict[int, bool]:
        return {index: token.special for index, token in self.own.added_tokens_decoder.items()}


class _Tiktoken(Tokenizer):
    """A `tiktoken.Encoding`."""

    def size(self) -> int:
        return int(self.own.n_vocab)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.own.decode(list(ids)))

    def added(self) -> dict[int, bool]:
        return dict.fromkeys(self.own._special_tokens.values(), True)


class _SentencePiece(Tokenizer):
    """A `sentencepiece.SentencePieceProcessor`."""

    def size(self) -> int:
        return int(self.own.get_piece_size())

    def decode(self, ids: Sequence[int]) -> str:
        """Its own `decode` leaves the special tokens out."""
        parts = []
        plain: list[int] = []
        for token in ids:
            if self.own.is_control(token):
                parts += [self.own.decode(plain) if plain else "", self.own.id_to_piece(token)]
                plain = []
            else:
                plain.append(token)
        return "".join([*parts, self.own.decode(plain) if plain else ""])

    def roles(self) -> dict[str, int]:
        ids = {"pad": self.own.pad_id(), "bos": self.own.bos_id(), "eos": self.own.eos_id()}
        return {role: index for role, index in ids.items() if index >= 0}


_KINDS: dict[tuple[str, str], type[Tokenizer]] = {
    ("transformers", "PreTrainedTokenizerBase"): _Transformers,
    ("tokenizers", "Tokenizer"): _Tokenizers,
    ("tiktoken", "Encoding"): _Tiktoken,
    ("sentencepiece", "SentencePieceProcessor"): _SentencePiece,
}


_CLASS_NAMES = frozenset(name for _, name in _KINDS)


def _kind_of(kind: type) -> type[Tokenizer] | None:
    for base in kind.__mro__:
        if base.__name__ in _CLASS_NAMES:
            found = _KINDS.get((base.__module__.partition(".")[0], base.__name__))
            if found is not None:
                return found
    return None


def find_tokenizer(vocabulary: int) -> Callable[[], Tokenizer | None] | None:
    """Finds the tokenizer whose size is nearest to that of a model's vocabulary, and returns a reference to it."""
    if not any(library in sys.modules for library, _ in _KINDS):
        return None
    sized = [(each.size(), each) for each in _tokenizers_in_reach()]
    fitting = [(size, each) for size, each in sized if vocabulary / 2 <= size <= vocabulary * 1.1]
    if not fitting:
        return None
    found = min(fitting, key=lambda pair: abs(pair[0] - vocabulary))[1]
    kind = type(found)
    try:
        reference = weakref.ref(found.own)
    except TypeError:  # A class that is written in Rust may allow no weak reference.
        return lambda: found
    return lambda: None if (own := reference()) is None else kind(own)


def _tokenizers_in_reach() -> Iterator[Tokenizer]:
    """Searches outwards from the variables of the running functions, as through a loader's collate function."""
    queue: deque[object] = deque()
    for frame in frames.stack():
        queue += frames.variables(frame).values()
        if frames.is_own_file(frame.f_code.co_filename):
            queue += [value for name, value in list(frame.f_globals.items()) if not name.startswith("__")]
    seen: set[int] = set()
    found = 0
    while queue and len(seen) < _MAX_OBJECTS and found < _MAX_CANDIDATES:
        value = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind = _kind_of(type(value))
        if kind is None:
            queue += filter(gc.is_tracked, _held_by(value))
        else:
            found += 1
            yield kind(value)


def _held_by(value: Any) -> Sequence[object]:
    """Returns what an object refers to, without running any of its code."""
    kind = type(value)
    if kind is FunctionType:
        return (*(value.__closure__ or ()), *(value.__defaults__ or ()))
    if issubclass(kind, nn.Module):
        return [item for name, item in frames.attributes(value).items() if not name.startswith("_")]
    if issubclass(kind, _NOT_SEARCHED) or (kind is FrameType and value.f_back is not None):
        return ()
    if kind in (list, tuple, dict, set, deque) and len(value) > _MAX_ITEMS:
        return ()
    return gc.get_referents(value)[:_MAX_ITEMS]


def special_tokens(tokenizer: Tokenizer | None, model: nn.Module) -> SpecialTokens:
    """Returns the special tokens. The tokenizer overrides the config, since jobs often set only its padding token."""
    roles = tokenizer.roles() if tokenizer else {}
    added = tokenizer.added() if tokenizer else {}
    config = config_of(model)
    generation = config_of(model, "generation_config")

    def ids_of(role: str) -> list[int]:
        return _ids_in(roles.get(role, config.get(f"{role}_token_id")))

    pad, bos, mask = (next(iter(ids_of(role)), None) for role in ("pad", "bos", "mask"))
    if pad is None and not config:
        embeddings = (vars(module) for module in model.modules() if "num_embeddings" in vars(module))
        pad = next(embeddings, {}).get("padding_idx")
    stops = _ids_in(generation.get("eos_token_id"))
    # A config that was never matched to the tokenizer has default ids, which are ordinary tokens.
    eos = frozenset(ids_of("eos") + [token for token in stops if token in added or "eos" not in roles])
    marked = {token for token, is_special in added.items() if is_special}
    return SpecialTokens(pad, bos, mask, eos, eos | marked | set(_ids_in([pad, bos, mask])), frozenset(added))


def _ids_in(value: object) -> list[int]:
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if type(each) is int and each >= 0]


def config_of(model: nn.Module, name: str = "config") -> dict[str, Any]:
    """Returns the settings of the outermost module that has any, which may be inside wrappers such as PEFT's."""
    for _, module in zip(range(6), model.modules()):
        config = vars(module).get(name)
        if config is not None:
            settings = frames.attributes(config)
            of_text = frames.attributes(settings.get("text_config"))
            return of_text | {key: value for key, value in settings.items() if value is not None}
    return {}
