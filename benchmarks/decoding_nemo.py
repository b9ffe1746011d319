"""NeMo's batched decoders, with the weights of a Parakeet TDT from transformers."""

from typing import Any

import torch
from nemo.collections.asr.modules import RNNTDecoder, RNNTJoint
from nemo.collections.asr.parts.submodules.rnnt_greedy_decoding import GreedyBatchedTDTInfer
from nemo.collections.asr.parts.submodules.tdt_beam_decoding import BeamBatchedTDTInfer
from torch import Tensor

from transduct._cli.bench.measure import Contender


def nemo_networks(model: Any) -> tuple[Any, Any]:
    """The predictor, and a joint that takes `encoder_out` as it is."""
    config, width = model.config, model.config.decoder_hidden_size
    labels = config.vocab_size - 1
    predictor = RNNTDecoder(
        {"pred_hidden": width, "pred_rnn_layers": config.num_decoder_layers}, labels
    )
    predictor.prediction["embed"] = model.decoder.embedding
    predictor.prediction["dec_rnn"].lstm.load_state_dict(model.decoder.lstm.state_dict())
    widths = dict.fromkeys(("encoder_hidden", "pred_hidden", "joint_hidden"), width)
    joint = RNNTJoint(
        widths | {"activation": config.hidden_act}, labels, num_extra_outputs=len(config.durations)
    )
    joint.enc, joint.pred = torch.nn.Identity(), model.decoder.decoder_projector
    joint.joint_net[-1] = model.joint.head
    return predictor.eval(), joint.eval()


def nemo_contenders(model: Any, encoder_out: Tensor, lengths: Tensor, beam: int) -> list[Contender]:
    networks = nemo_networks(model)
    settings = {
        "blank_index": model.config.blank_token_id,
        "durations": list(model.config.durations),
        "max_symbols_per_step": model.max_symbols_per_step,
    }
    greedy = GreedyBatchedTDTInfer(*networks, use_cuda_graph_decoder=False, **settings)
    wide = BeamBatchedTDTInfer(*networks, beam_size=beam, allow_cuda_graphs=False, **settings)
    inputs = {"encoder_output": encoder_out.mT, "encoded_lengths": lengths.long()}
    return [
        Contender("NeMo, greedy", lambda: greedy(**inputs)),
        Contender(f"NeMo, beam {beam}", lambda: wide(**inputs)),
    ]
