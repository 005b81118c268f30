"""Run the speed and memory benchmarks: python -m benchmarks [NAME ...] [--faces FOLDER]"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import embedding, evaluation, head, ijb, index, loading, startup, training
from benchmarks.timing import Row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all of them")
    parser.add_argument(
        "--faces",
        type=Path,
        default=Path(os.environ.get("MSML_FACES", "../shared/faces"), "lfw"),
        help="a folder with train.rec, train.idx and a .bin pair file",
    )
    args = parser.parse_args()
    faces = args.faces

    def pairs() -> Path:
        return min(faces.glob("*.bin"))

    benchmarks: dict[str, Callable[[], list[Row]]] = {
        "startup": startup.measure,
        "loading": lambda: loading.measure(faces / "train.rec"),
        "index": lambda: index.measure() + index.measure(10 * index.MS1M_RECORDS),
        "head": head.measure,
        "ijb": ijb.measure,
        "embedding": lambda: embedding.measure("cpu"),
        "evaluation": lambda: evaluation.measure(pairs(), "cpu"),
        "training": lambda: training.measure(faces, "cpu"),
        "gpu-embedding": lambda: embedding.measure("cuda"),
        "gpu-evaluation": lambda: evaluation.measure(pairs(), "cuda"),
        "gpu-training": lambda: training.measure(faces, "cuda"),
    }
    if unknown := set(args.names) - benchmarks.keys():
        parser.error(f"no benchmark {', '.join(unknown)}. Choose from: {', '.join(benchmarks)}")
    if not (faces / "train.rec").exists() or not any(faces.glob("*.bin")):
        parser.error(f"{faces} needs train.rec, train.idx and a .bin pair file. Set --faces.")
    for name in args.names or benchmarks:
        if name.startswith("gpu") and not torch.cuda.is_available():
            print(f"{name}: skipped, since there is no GPU")
            continue
        for result in benchmarks[name]():
            print(f"{name}: {_describe(result)}", flush=True)


def _describe(result: Row) -> str:
    figures = {key: value for key, value in result.items() if key != "work" and value is not None}
    shown = (f"{k} {v:.5g}" if isinstance(v, float) else f"{k} {v}" for k, v in figures.items())
    return " | ".join([result["work"], *shown])


if __name__ == "__main__":
    main()
