"""`msml-eval` on a pair file, beside embedding that file's distinct images.

python -m benchmarks.evaluation PAIRS [--device cuda] [--model MODEL]
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.networks import settled_network
from benchmarks.timing import at_most, fair_clock, report, side_by_side
from msml.cli import evaluate
from msml.config import ModelConfig
from msml.data.pairs import load_pairs
from msml.images import decode_image
from msml.inference import Recognizer
from msml.models.weights import save_weights

_TARGET = at_most(1.15)
# The cheaper the model, the more the command's own work shows.
_NARROW = {"width": 0.25, "input_size": 56, "segmentation": {"width": 0.25, "blocks": 1}}


def measure(pairs: Path, device: str, model: Path | None = None) -> list[dict[str, Any]]:
    """The command also pays for reading the pairs and loading the model; imports are not timed.

    Without `model`, an untrained IResNet-18 with MSML: full size on a GPU, narrow on a CPU.
    """
    with tempfile.TemporaryDirectory() as folder:
        if model is None:
            model = Path(folder) / "model.safetensors"
            config = ModelConfig.model_validate(_NARROW if device == "cpu" else {})
            save_weights(model, settled_network(config))
        recognizer = Recognizer.load(model, device=device).for_crops()
        distinct = list(dict.fromkeys(load_pairs(pairs).images))
        seconds = side_by_side(
            {
                "command": lambda: _run([str(model), "--pairs", str(pairs), "--device", device]),
                "embedding": lambda: recognizer.embed(map(decode_image, distinct), flip=True),
            },
            repeats=3,
            clock=fair_clock() if device == "cpu" else time.perf_counter,
        )
    return [
        {
            "work": f"msml-eval on {pairs.name}, {device}: time",
            "beside": f"decoding and embedding its {len(distinct):,} distinct images",
            "ratio": round(seconds["command"] / seconds["embedding"], 3),
            "target": _TARGET,
        }
    ]


def _run(arguments: list[str]) -> None:
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        failed = evaluate.main(arguments)
    if failed:
        raise RuntimeError(output.getvalue())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", type=Path)
    args = parser.parse_args()
    report(measure(args.pairs, args.device, args.model))


if __name__ == "__main__":
    main()
