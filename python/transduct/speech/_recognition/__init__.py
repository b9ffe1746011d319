"""The method round the decoder: where to cut a recording, what to retry, and what to drop."""
