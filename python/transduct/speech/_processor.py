"""transformers' processor, with labels that are the tokens that the model would emit."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from transduct.speech._notices import require

if TYPE_CHECKING:
    from transduct.speech._spelling import Speller


_IGNORED = -100  # Trainer pads its predictions and labels with this.


def _texts(text: Any) -> list[str]:
    is_batch = isinstance(text, Iterable) and not isinstance(text, str | bytes)
    texts = list(text if is_batch else [text])
    for item in texts:
        if not isinstance(item, str):
            raise TypeError(f"a text must be a str, not {type(item).__name__}")
    return texts


def _padded_widths(lengths: list[int], options: dict[str, Any]) -> list[int]:
    """The length of each row of labels, by the keywords of transformers' tokenizers."""
    padding, multiple = options["padding"], options.get("pad_to_multiple_of") or 1
    if padding in (False, None, "do_not_pad"):
        return lengths
    if options["padding_side"] != "right":
        raise ValueError("a transducer's labels must be padded on the right")
    least = (options.get("max_length") or 0) if padding == "max_length" else 0
    return len(lengths) * [-(-max([least, *lengths]) // multiple) * multiple]


def _blank_and_padding(name: Any, processor: Any, options: dict[str, Any]) -> tuple[int, int]:
    """The blank, and the labels' padding: `<pad>` for transformers' TDT loss, else the blank."""
    from transformers import PreTrainedConfig

    config = PreTrainedConfig.get_config_dict(name, **options)[0]  # Empty for a processor alone.
    has_blank = hasattr(processor, "blank_token") and (
        processor.blank_token in processor.tokenizer.get_vocab()
    )
    if "blank_token_id" not in config and (config or not has_blank):
        raise ValueError(f"{name} is not a transducer, since it has no blank token")
    if config:
        blank, pad, is_tdt = config["blank_token_id"], config["pad_token_id"], "durations" in config
        processor.decoder_type = "tdt" if is_tdt else "rnnt"  # It is saved with the processor.
    else:
        blank, pad = processor.blank_token_id, processor.tokenizer.pad_token_id
        is_tdt = getattr(processor, "decoder_type", "rnnt") != "rnnt"
    return blank, pad if is_tdt else blank


class Processor:
    """Makes a model's inputs from audio and text, in place of transformers' `AutoProcessor`.

    `AutoProcessor` spells "Room 101" as "Room101", and gives `<unk>` for a curly quote. This
    class's labels are the tokens that the model itself would emit for the text. Attributes that are
    not listed here, such as `tokenizer` and `feature_extractor`, are those of transformers' own.

    Args:
        name: A transducer of transformers: its name on the model hub, or a folder.
        options: Keywords for `AutoProcessor.from_pretrained`, such as `revision`.
    """

    def __init__(self, name: str | os.PathLike[str], **options: Any) -> None:
        require("torch", "transformers")
        from transformers import AutoProcessor

        options = {"trust_remote_code": False} | options
        self._processor = AutoProcessor.from_pretrained(name, **options)
        self.blank_token_id, self._padding = _blank_and_padding(name, self._processor, options)
        self._speller: Speller | None = None
        self._spelt_tokens = 0  # The size of the tokenizer that `_speller` was made from.

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], **options: Any) -> "Processor":
        """The same as `Processor(name)`."""
        return cls(name, **options)

    def __getattr__(self, name: str) -> Any:
        # Unpickling asks for attributes before `_processor` is set, which would recurse.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._processor, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_speller": None}

    @property
    def speller(self) -> "Speller":
        """Spells with the tokenizer as it is, also after tokens have been added. @private"""
        from transduct.speech._spelling import Speller

        size = len(self.tokenizer)
        if self._speller is None or size != self._spelt_tokens:
            self._speller, self._spelt_tokens = Speller(self.tokenizer, self.blank_token_id), size
        return self._speller

    def tokens(self, text: str) -> list[int]:
        """The labels of one text. A character that has no token is a ValueError that shows it."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}")
        try:
            return self.speller.tokens(text)
        except ValueError as error:
            advice = "Change the text, or call transduct.speech.add_tokens"
            raise ValueError(f"{error}. {advice}") from None

    def missing_characters(self, texts: str | Iterable[str]) -> list[str]:
        """The characters that `tokens` would refuse, once each, as `add_tokens` takes them."""
        return self.speller.missing([texts] if isinstance(texts, str) else texts)

    def _labels(self, texts: list[str], options: dict[str, Any]) -> dict[str, Any]:
        rows = [self.tokens(text) for text in texts]
        if options.get("truncation") not in (None, False, "do_not_truncate"):
            rows = [row[: options.get("max_length")] for row in rows]
        widths = _padded_widths([len(row) for row in rows], options)
        labels = [x + [self._padding] * (n - len(x)) for x, n in zip(rows, widths, strict=True)]
        found = {"labels": labels, "decoder_input_ids": [[self.blank_token_id, *x] for x in labels]}
        if options["return_tensors"] is None:
            return found
        if len(set(widths)) > 1:
            raise ValueError("texts of different lengths need padding=True to make one tensor")
        return {name: np.array(x, np.int64) for name, x in found.items()}

    def __call__(
        self,
        audio: Any = None,
        text: str | Sequence[str] | None = None,
        sampling_rate: int | None = None,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        """The features of the audio, and the `labels` and `decoder_input_ids` of the text.

        Either may be one utterance, a list, or left out. Other arguments are transformers' own.
        """
        from transformers import BatchFeature

        if audio is None and text is None:
            raise ValueError("give audio, text or both")
        options = self._processor.text_kwargs | keywords
        options |= keywords.get("common_kwargs", {}) | keywords.get("text_kwargs", {})
        texts = None if text is None else _texts(text)
        labels = {} if texts is None else self._labels(texts, options)
        inputs = BatchFeature(labels, tensor_type=options["return_tensors"])
        if audio is None:
            return inputs
        features = self._processor(audio, None, sampling_rate, *arguments, **keywords)
        count = len(features["input_features"])
        if texts is not None and len(texts) != count:
            raise ValueError(f"there are {count} recordings but {len(texts)} texts")
        features.update(inputs)
        return features

    def _without_blanks(self, tokens: Any) -> Any:
        tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        if not isinstance(tokens, Iterable) or isinstance(tokens, dict):
            return tokens
        rows = map(self._without_blanks, tokens)
        return [x for x in rows if x not in (self.blank_token_id, _IGNORED)]

    def decode(self, token_ids: Any, *arguments: Any, **keywords: Any) -> Any:
        """The text of tokens, as transformers' processor gives it, but never with blanks."""
        if keywords.get("durations") is None:
            token_ids = self._without_blanks(token_ids)
        return self._processor.decode(token_ids, *arguments, **keywords)

    def batch_decode(self, sequences: Any, *arguments: Any, **keywords: Any) -> list[str]:
        """The text of each row of tokens."""
        return [self.decode(row, *arguments, **keywords) for row in sequences]

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> Any:
        """Writes the files that both this class and `AutoProcessor` read."""
        return self._processor.save_pretrained(save_directory, **options)
