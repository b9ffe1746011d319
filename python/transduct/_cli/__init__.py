"""The `transduct` command."""
