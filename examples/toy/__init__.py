"""What the training examples share: speech, a small model, and a loop. Each example has a loss."""
