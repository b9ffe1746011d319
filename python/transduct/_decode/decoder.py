"""The decoder."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from transduct import _core
from transduct._decode.host_arrays import host_execution, host_view
from transduct._decode.hotwords import hotword_tokens
from transduct._decode.hypothesis import Hypothesis
from transduct._decode.mismatch import warn_of_mismatch
from transduct._decode.predictors import layer_fields, predictor_fields
from transduct._decode.stream import DecoderStream
from transduct._loss.options import ACTIVATIONS, TOPOLOGIES
from transduct._models.predictors import LstmPredictor, PredictorCallback, StatelessPredictor
from transduct._runtime.arguments import choice, integer, integers, real

Hotwords = Iterable[str | Sequence[int]]
_HOTWORD_BOOST = 1.5
_WEIGHT_DTYPES = ("float32", "bfloat16")


def _weight_dtype(dtype: Any) -> str:
    """The name of a dtype of any framework."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    return _WEIGHT_DTYPES[choice(name, "weight_dtype", _WEIGHT_DTYPES)]


class Decoder:
    """Greedy and beam decoding of a transducer, and forced alignment, on the CPU's threads.

    The logits are `weight @ activation(encoder_out[t] + predictor(tokens so far)) + bias`. The
    weights are copied, so make a new decoder after training changes them. Threads may share one.

    Args:
        predictor: An `LstmPredictor`, a `StatelessPredictor`, or a function
            `(tokens, states) -> (outputs, states)` that takes N hypotheses one token on. `outputs`
            is `[N, H]`. A state is any object, which it must not change; an utterance starts from
            the blank and None.
        weight: The output layer's, `[tokens + len(durations), H]`.
        bias: The output layer's, or None.
        blank: Its token. If negative, it counts from the last token.
        activation, negative_slope, topology, hat, durations, big_blank_durations: As for the loss
            that trained the model. Decode a constrained model as "modified".
        beam: How many token sequences the search keeps. 1, without hotwords, is greedy decoding.
        hotwords: Phrases to favour: token sequences or, with `tokenizer`, text.
        hotword_boost: Nats added to a hypothesis's rank for each token in a whole hotword.
        tokenizer: That of transformers, tokenizers, NeMo or SentencePiece, or a function from text
            to tokens.
        max_symbols: The most tokens that are emitted at one frame.
        weight_dtype: "bfloat16" halves the memory that each step reads, and may change tokens.
        restart_after: A fresh predictor also decodes each gap between tokens, at the latest after
            this many frames, and the search begins again where that one clearly hears speech.
            It also begins again after a burst of unsure tokens where that one hears nothing. None
            or 0 is off.
    """

    def __init__(
        self,
        predictor: LstmPredictor | StatelessPredictor | PredictorCallback,
        weight: Any,
        bias: Any = None,
        *,
        blank: int,
        activation: str = "tanh",
        negative_slope: float = 0.01,
        topology: str = "regular",
        hat: bool = False,
        durations: Sequence[int] | None = None,
        big_blank_durations: Sequence[int] | None = None,
        beam: int = 1,
        hotwords: Hotwords | None = None,
        hotword_boost: float = _HOTWORD_BOOST,
        tokenizer: Any = None,
        max_symbols: int = 10,
        weight_dtype: Any = "float32",
        restart_after: int | None = None,
    ) -> None:
        options = {
            "beam": integer(beam, "beam"),
            "max_symbols": integer(max_symbols, "max_symbols"),
            "hotword_boost": real(hotword_boost, "hotword_boost"),
            "weight_dtype": _weight_dtype(weight_dtype),
            "restart_after": integer(restart_after or 0, "restart_after"),
            "hotwords": hotword_tokens(hotwords, tokenizer),
        }
        output = layer_fields((weight, bias), "")
        if weight is None or len(output["weight"].shape) != 2:
            raise ValueError("weight must be the output layer's matrix, [outputs, H]")
        kind, fields = predictor_fields(predictor, width=output["weight"].shape[1])
        self._callback = fields if kind == "callback" else None  # The extension only borrows it.
        model = {
            "predictor_kind": kind,
            "predictor": fields,
            "output": output,
            "blank": integer(blank, "blank"),
            "activation": choice(activation, "activation", ACTIVATIONS),
            "negative_slope": real(negative_slope, "negative_slope"),
            "topology": choice(topology, "topology", TOPOLOGIES),
            "hat": bool(hat),
        }
        for name, given in (("durations", durations), ("big_blank_durations", big_blank_durations)):
            model[name] = [] if given is None else integers(given, name)
        self._native = _core.Decoder(model, options, host_execution(weight))

    @classmethod
    def from_model(
        cls,
        model: Any,
        beam: int = 1,
        hotwords: Hotwords | None = None,
        hotword_boost: float = _HOTWORD_BOOST,
        tokenizer: Any = None,
        max_symbols: int | None = None,
        *,
        blank: int | None = None,
        weight_dtype: Any = "float32",
        restart_after: int | Literal["auto"] | None = "auto",
    ) -> "Decoder":
        """The decoder of a transducer of transformers or NeMo, or of torchaudio's `RNNT`.

        `max_symbols`, `blank` and, in NeMo, `tokenizer` are by default the model's own.
        torchaudio's model names no blank, so there it is by default the last token.
        `restart_after` is by default what the model's family needs; None or 0 switches it off.
        """
        try:
            from transduct._models.registry import read_model
        except ImportError as error:
            raise TypeError("from_model reads PyTorch models, but PyTorch is missing") from error

        given = {"max_symbols": max_symbols, "blank": blank, "tokenizer": tokenizer}
        settings = [*vars(read_model(model)).items(), *given.items()]
        arguments = {name: x for name, x in settings if x is not None}
        if restart_after != "auto":
            arguments["restart_after"] = restart_after
        return cls(
            beam=beam,
            hotwords=hotwords,
            hotword_boost=hotword_boost,
            weight_dtype=weight_dtype,
            **arguments,
        )

    def decode(self, encoder_out: Any, lengths: Any = None) -> list[list[Hypothesis]]:
        """For each utterance, from one to `beam` hypotheses, best first.

        Args:
            encoder_out: `[B, T, H]`, after the encoder's projection. It is copied if on a GPU.
            lengths: `[B]`: each utterance's frames. By default all have T.
        """
        view = host_view(encoder_out, "encoder_out")
        if len(view.shape) != 3:
            raise ValueError(f"encoder_out has shape {view.shape}, but must be [B, T, H]")
        # To the extension, [] means that all have T frames, so a caller's [] is refused if B > 0.
        counts = [] if lengths is None else integers(lengths, "lengths", min(view.shape[0], 1))
        found = self._native.decode(view, counts, host_execution(encoder_out))
        return [[Hypothesis(**fields) for fields in utterance] for utterance in found]

    def align(self, encoder_out: Any, tokens: Any) -> Hypothesis:
        """Forced alignment: the likeliest path that emits `tokens`, in a recording of any length.

        Speech that the tokens leave out, and tokens that were never said, spoil only their own
        stretch, where the confidences are low. If a third are low, it warns. `beam` and the
        hotwords don't apply.

        Args:
            encoder_out: `[T, H]`, after the encoder's projection. It is copied if on a GPU.
            tokens: The transcript's, as a sequence or an array, with no blanks or padding.
        """
        view = host_view(encoder_out, "encoder_out")
        if len(view.shape) != 2:
            raise ValueError(f"encoder_out has shape {view.shape}, but must be [T, H]")
        labels = integers(tokens, "tokens", 0)
        found = Hypothesis(**self._native.align(view, labels, host_execution(encoder_out)))
        warn_of_mismatch(found.confidences)
        return found

    def stream(self) -> DecoderStream:
        """A new utterance, to which frames are pushed as they come."""
        return DecoderStream(self._native.stream(), self)
