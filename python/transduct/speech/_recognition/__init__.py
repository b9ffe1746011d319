"""The method round the decoder: where to cut a recording, what to decode again, and what to drop."""
