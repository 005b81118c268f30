"""Readers for other people's model files."""
