"""Code that all families from the transformers library share: weights, forward and Trainer."""
