"""The scores behind docs/results.md must be those of today's recipes."""

from pathlib import Path

from benchmarks.accuracy.__main__ import _parser
from benchmarks.accuracy.models import MODELS
from benchmarks.accuracy.runs import finished

SCORES = Path(__file__).parent.parent / "benchmarks/accuracy/scores"


def test_every_run_of_the_table_is_stored_under_its_present_recipe():
    args = _parser().parse_args(["--scores", str(SCORES)])
    assert all(finished(args, model, seed) for model in MODELS for seed in range(args.seeds))
