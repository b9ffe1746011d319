"""The multi-stream allocator."""
