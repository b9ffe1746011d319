"""Send and receive between ranks."""
