"""Faults that a user can put right."""

import difflib
from collections.abc import Iterable


class MSMLError(Exception):
    """Bad input or a failed run. The message names the cause and the way out."""


class DamagedRecordError(MSMLError):
    """One sample cannot be read; the rest of its data set may be sound."""


class NotImprovedError(MSMLError):
    """Hardening found nothing that does better on occluded faces than the original model."""


def choices_hint(given: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the likely one, then all of them."""
    names = list(choices)
    close = difflib.get_close_matches(given, names, n=1)
    guess = f"Did you mean '{close[0]}'? " if close else ""
    return f"{guess}Choose from: {', '.join(names)}."
