"""`transduct bench`."""
