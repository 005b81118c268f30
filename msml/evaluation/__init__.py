"""Scores for anything that can embed faces, and perhaps segment them."""

from msml.evaluation.intervals import paired_interval
from msml.evaluation.model_inputs import rank_model_inputs
from msml.evaluation.pairs import PairEvaluator, PairResult, evaluate_pairs
from msml.evaluation.run import Evaluation, evaluate_models
from msml.evaluation.scores import (
    PairScores,
    check_pair_count,
    is_collapsed,
    rates_at,
    score_pairs,
)
from msml.evaluation.search import AllPairScores, score_all_pairs
from msml.evaluation.snapshot_run import SnapshotSummary, snapshot_inputs
from msml.evaluation.snapshots import write_snapshots

__all__ = [
    "AllPairScores",
    "Evaluation",
    "PairEvaluator",
    "PairResult",
    "PairScores",
    "SnapshotSummary",
    "check_pair_count",
    "evaluate_models",
    "evaluate_pairs",
    "is_collapsed",
    "paired_interval",
    "rank_model_inputs",
    "rates_at",
    "score_all_pairs",
    "score_pairs",
    "snapshot_inputs",
    "write_snapshots",
]
