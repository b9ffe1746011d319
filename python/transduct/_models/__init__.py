"""Reads other libraries' models, for `fuse`, `Decoder.from_model` and the commands.

`families` has one file for each kind of model, and `registry` finds the right one. Only
`predictors` works without PyTorch. A model's library is imported only once a model is given.
"""
