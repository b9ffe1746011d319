"""Finds the lines of a manifest whose text is not what was said.

`check` runs the model on each line, and hands its `model_output` to `text_checker`. That finds the
words in which the text differs from the model's reading. A difference is a problem if its
`local_loss` is above its `allowance`.
"""
