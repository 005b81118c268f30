"""Deciding who is who: calibrated thresholds, and galleries of known people."""

from msml.matching.calibrating import calibrate
from msml.matching.gallery import Gallery
from msml.matching.results import Enrolment, Match
from msml.matching.saving import save_calibrated

__all__ = ["Enrolment", "Gallery", "Match", "calibrate", "save_calibrated"]
