"""Changing what a logger lets through for a while, since its level belongs to the caller."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def at_level(level: int, *loggers: logging.Logger) -> Iterator[None]:
    before = {logger: logger.level for logger in loggers}
    for logger in loggers:
        logger.setLevel(level)
    try:
        yield
    finally:
        for logger, own_level in before.items():
            logger.setLevel(own_level)
