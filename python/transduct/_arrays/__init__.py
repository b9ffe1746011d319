"""Reading and making each framework's arrays."""
