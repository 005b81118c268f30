"""Writing a model as a plain, drop-in or 8-bit file."""
