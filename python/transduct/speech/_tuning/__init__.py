"""Fine-tunes a pretrained transducer.

`finetune` checks the inputs and calls `run`, which goes through the other modules in this order:
`utterances` and `holdout` choose the lines, `keep` labels more, `frames` reads and encodes them,
`parameters` chooses what is trained, `trainer` trains on `batches`, and `folder` stores the result.
The head is what follows the encoder: the projector of its frames, the predictor and the joint.
"""
