"""Fine-tunes a pretrained transducer.

`finetune` checks the inputs and calls `run`, which goes through the other modules in this order:
`keep` adds lines to the manifest's `utterances`, `frames` reads and encodes them, `holdout` sets
some aside, `parameters` chooses what is trained, `trainer` trains on `batches`, and `folder` stores
the result. The speech to keep is speech that the model should stay good at.
The head is what follows the encoder: the projector of its frames, the predictor and the joint.
"""
