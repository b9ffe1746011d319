"""The losses' options, and their calls for any framework's arrays."""
