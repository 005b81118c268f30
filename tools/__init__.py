"""Commands for developers, which are not installed."""
