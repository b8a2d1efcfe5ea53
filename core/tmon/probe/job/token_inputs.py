"""Finds the token ids, the mask and the labels among the inputs of a model."""

from __future__ import annotations

import re
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...common.signals import raised_by_a_signal_handler
from .models import Site
from .scope import unwrapped
from .tokenizer import SpecialTokens, Tokenizer, config_of, find_tokenizer, special_tokens

IGNORED = -100  # The label of a token that is no target.

_ID_DTYPES = (torch.int64, torch.int32)
_MAX_SITES = 64
_MASK_NAMES = re.compile("mask|lengths|lens$")


class TokenInputs(NamedTuple):
    """The tensors of one call, each of shape (rows, length). They are the job's, so they must not be kept."""

    ids: Tensor | None  # None only for an encoder-decoder that is given sound or images.
    mask: Tensor | None  # Nonzero where a token is attended.
    labels: Tensor | None  # As the model is given them. Only an encoder-decoder's differ in shape from `ids`.
    positions: Tensor | None
    decoder_ids: Tensor | None
    labels_are_shifted: bool  # They came as `shift_labels`.
    has_other_mask: bool  # There is a mask of another shape or name, such as a 4-D one, or there are lengths.

    @property
    def shape(self) -> tuple[int, int]:
        first = self.labels if self.ids is None else self.ids
        assert first is not None
        return first.shape[0], first.shape[1]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> TokenInputs:
        fields: list[Any] = [change(each) if isinstance(each, Tensor) else each for each in self]
        return TokenInputs(*fields)


class TokenModel:
    """What is known of an outermost module that has an embedding."""

    def __init__(self, module: nn.Module, vocabulary: int) -> None:
        config = config_of(module)
        self.vocabulary = vocabulary
        self.is_encoder_decoder = config.get("is_encoder_decoder") is True
        # In Transformers, a model is given labels that are not shifted, and ignores those of -100.
        self.shifts_labels = "transformers_version" in config or "_name_or_path" in config
        self.parameter_names = _parameter_names(unwrapped(module))
        self.special = SpecialTokens()
        self.tokenizer_size = 0
        # What earlier steps have shown.
        self.shows_targets = False  # The graph has one cross-entropy over tokens.
        self.hides_losses = False  # It is given labels, and the graph has none.
        self.is_time_first = False
        self._tokenizer: Callable[[], Tokenizer | None] | None = None

    def find_tokenizer(self, module: nn.Module) -> None:
        try:
            self._tokenizer = find_tokenizer(self.vocabulary)
            tokenizer = self.tokenizer
            self.tokenizer_size = tokenizer.size() if tokenizer else 0
            self.special = special_tokens(tokenizer, module)
        except Exception as error:  # A tokenizer's class may be the user's own, and lack any method.
            if raised_by_a_signal_handler(error):
                raise
            self._tokenizer = None
            self.special = special_tokens(None, module)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer() if self._tokenizer else None

    def inputs(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> TokenInputs | None:
        """Returns the tokens of a call, if it has any.

        The ids are `input_ids`, or else the first argument, if that is a matrix of integers.
        """
        if len(args) == 1 and isinstance(args[0], dict | UserDict):
            keywords = {**(args[0] if isinstance(args[0], dict) else args[0].data), **keywords}
            args = ()
        given = {**dict(zip(self.parameter_names, args)), **keywords} if args else keywords
        first = args[0] if args else next(iter(given.values()), None)
        is_named = "input_ids" in given or self.is_encoder_decoder
        ids = _matrix(given.get("input_ids") if is_named else first, _ID_DTYPES)
        shifted = _matrix(given.get("shift_labels"), _ID_DTYPES)
        labels = _matrix(given.get("labels"), _ID_DTYPES) if shifted is None else shifted
        decoder_ids = _matrix(given.get("decoder_input_ids"), _ID_DTYPES)
        if ids is None:
            if labels is None or not self.is_encoder_decoder:
                return None
            return TokenInputs(None, None, labels, None, decoder_ids, False, False)
        shape = ids.shape
        if labels is not None and labels.shape != shape:
            labels = labels if self.is_encoder_decoder and len(labels) == len(ids) else None
        decoder_ids = decoder_ids if decoder_ids is not None and len(decoder_ids) == len(ids) else None
        mask = _matrix(given.get("attention_mask"), shape=shape)
        positions = _matrix(given.get("position_ids"), _ID_DTYPES, shape)
        has_other_mask = mask is None and any(
            value is not None and _MASK_NAMES.search(str(name)) for name, value in given.items()
        )
        return TokenInputs(ids, mask, labels, positions, decoder_ids, shifted is not None, has_other_mask)

    def unpadded(self, ids: Tensor, mask: Tensor | None) -> Tensor | None:
        """Returns a tensor that is nonzero for each token that is no padding, or None if none can be padding.

        Without a mask, padding is a run of the padding token at either end of a row. Where that token also
        ends a text, the first of the closing run is real. Call it inside `quiet`.
        """
        pad = self.special.pad
        if mask is not None or pad is None:
            return mask
        real = ids != pad
        begun = real.cummax(1).values
        unfinished = real.flip(1).cummax(1).values.flip(1)
        if pad in self.special.eos:
            unfinished[:, 1:] = unfinished[:, :-1].clone()
            begun[:, :1] = (
                begun[:, 1:2] if ids.shape[1] > 1 else True
            )  # A single one at the start is a BOS token.
        return begun & unfinished


class TokenModels:
    """The job's outermost modules that take tokens, as `context.token_models`. It keeps none of them alive."""

    def __init__(self) -> None:
        self.known: dict[Site, TokenModel | None] = {}
        self.has_seen_tokens = False
        self._searched: set[Site] = set()

    def find(
        self, site: Site, module: nn.Module, args: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> tuple[TokenModel, TokenInputs] | None:
        """Returns the tokens of an outermost call. The first call with tokens searches for the tokenizer."""
        if site not in self.known:
            if len(self.known) >= _MAX_SITES:
                self.known.clear()
                self._searched.clear()
            vocabulary = _vocabulary_of(module)
            self.known[site] = TokenModel(module, vocabulary) if vocabulary else None
        model = self.known[site]
        inputs = model.inputs(args, keywords) if model else None
        if model is None or inputs is None:
            return None
        if site not in self._searched:
            self._searched.add(site)
            self.has_seen_tokens = True
            model.find_tokenizer(module)
        return model, inputs


def _matrix(
    value: Any, dtypes: tuple[torch.dtype, ...] = (), shape: torch.Size | None = None
) -> Tensor | None:
    if type(value) is not Tensor or value.is_nested or value.is_meta or value.layout is not torch.strided:
        return None
    fits = value.ndim == 2 if shape is None else value.shape == shape
    return value if fits and value.numel() and (not dtypes or value.dtype in dtypes) else None


def _vocabulary_of(model: nn.Module) -> int:
    """Returns the config's size, or else that of the first embedding. It is 0 for a model without one."""
    sizes = [vars(module).get("num_embeddings") for module in model.modules()]
    sizes = [size for size in sizes if type(size) is int]
    declared = config_of(model).get("vocab_size")
    if sizes and type(declared) is int:
        return declared
    return sizes[0] if sizes else 0  # type: ignore[return-value]


def _parameter_names(module: nn.Module) -> tuple[str, ...]:
    function = type(module).forward
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = getattr(function, "__code__", None)
    return tuple(code.co_varnames[1 : code.co_argcount]) if code else ()
