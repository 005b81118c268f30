"""Scores for anything that can embed faces, and perhaps segment them."""

from msml.evaluation.intervals import paired_interval
from msml.evaluation.pairs import PairEvaluator, PairResult, evaluate_pairs
from msml.evaluation.scores import (
    PairScores,
    check_pair_count,
    is_collapsed,
    rates_at,
    score_pairs,
)
from msml.evaluation.snapshots import write_snapshots

__all__ = [
    "PairEvaluator",
    "PairResult",
    "PairScores",
    "check_pair_count",
    "evaluate_pairs",
    "is_collapsed",
    "paired_interval",
    "rates_at",
    "score_pairs",
    "write_snapshots",
]
