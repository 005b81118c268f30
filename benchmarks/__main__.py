"""Run the benchmarks: python -m benchmarks [NAME ...] [--faces FOLDER]"""

import argparse
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import (
    calibration,
    distractors,
    embedding,
    evaluation,
    hardened,
    hardening,
    head,
    ijb,
    index,
    instant,
    int8,
    lite,
    loading,
    packing,
    photos,
    precision,
    recognisers,
    search,
    startup,
    training,
)
from benchmarks.real import MOBILEFACENET, SFACE, Real
from benchmarks.timing import Row, describe_machine, on_threads, report


class _Benchmark(NamedTuple):
    measure: Callable[[], Iterable[Row]]
    needs: tuple[Path, ...] = ()
    threads: int | None = None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add, faces = parser.add_argument, Path(os.environ.get("MSML_FACES", "../shared/faces"))
    add("names", nargs="*", metavar="NAME", help="default: all of them")
    add("--faces", type=Path, default=faces / "lfw", help="holds train.rec, train.idx and a .bin")
    add("--real-faces", type=Path, default=faces, help="holds cfp/, rof/ and the others")
    models = os.environ.get("MSML_MODELS", "../shared/models")
    add("--models", type=Path, default=models, help="holds sface.onnx and the others")
    detector = os.environ.get("MSML_DETECTOR", ".venv-tools/face_detection_yunet_2023mar.onnx")
    add("--detector", type=Path, default=detector, help="YuNet, which `make judges` fetches")
    add("--hardened", type=Path, default="runs/hardened", help="where `hardening` puts its models")
    add("--threads", type=int, default=1, help="for the comparisons with other tools (default: 1)")
    recipes = [*training.CPU_SIZES]
    add("--recipes", nargs="+", choices=recipes, default=recipes, help="for `training`")
    return parser


def _benchmarks(args: argparse.Namespace) -> dict[str, _Benchmark]:
    real, records = Real(args.real_faces, args.models), args.faces / "train.rec"
    pairs = min(args.faces.glob("*.bin"), default=args.faces / "pairs.bin")
    sface, portraits = real.models / SFACE.file, real.faces / "mfr2/photos"
    both = (real.frontal, sface, real.models / MOBILEFACENET.file)

    hardened_sface = args.hardened / SFACE.file

    return {
        "hardening": _Benchmark(lambda: hardening.measure(real, args.hardened), both),
        "instant": _Benchmark(lambda: instant.measure_gains(real), both),
        "framing": _Benchmark(
            lambda: instant.measure_framing(real, args.detector), (*both, args.detector)
        ),
        "worn": _Benchmark(lambda: instant.measure_worn(real), (real.frontal,)),
        "realigner": _Benchmark(
            lambda: instant.measure_cost(real, args.detector), (*both, args.detector), args.threads
        ),
        "recognisers": _Benchmark(lambda: recognisers.measure(real), both, args.threads),
        "hardened": _Benchmark(lambda: hardened.measure(real), both, args.threads),
        "int8": _Benchmark(lambda: int8.measure(real), both, args.threads),
        "lite": _Benchmark(lite.measure, threads=args.threads),
        "photos": _Benchmark(
            lambda: photos.measure(portraits, sface, args.detector),
            (portraits, sface, args.detector),
            args.threads,
        ),
        "startup": _Benchmark(startup.measure, threads=args.threads),
        "verify": _Benchmark(
            lambda: startup.measure_verify(sface, args.detector, sorted(portraits.glob("*/*.jpg"))),
            (portraits, sface, args.detector),
            args.threads,
        ),
        "distractors": _Benchmark(distractors.measure),
        "loading": _Benchmark(lambda: loading.measure(records), (records,)),
        "packing": _Benchmark(packing.measure),
        "index": _Benchmark(lambda: index.measure() + index.measure(10 * index.MS1M_RECORDS)),
        "head": _Benchmark(head.measure),
        "ijb": _Benchmark(ijb.measure),
        "search": _Benchmark(search.measure),
        "calibration": _Benchmark(
            lambda: calibration.measure(str(hardened_sface), real.faces),
            (hardened_sface, real.frontal),
        ),
        "embedding": _Benchmark(lambda: embedding.measure("cpu"), threads=args.threads),
        "evaluation": _Benchmark(lambda: evaluation.measure(pairs, "cpu"), (pairs,), args.threads),
        "training": _Benchmark(
            lambda: training.measure(args.faces, args.recipes), (records,), args.threads
        ),
        "short-run": _Benchmark(
            lambda: training.measure_short_run(args.faces), (records,), args.threads
        ),
        "precision": _Benchmark(lambda: precision.measure(args.faces), (records,), args.threads),
        "gpu-embedding": _Benchmark(lambda: embedding.measure("cuda")),
        "gpu-evaluation": _Benchmark(lambda: evaluation.measure(pairs, "cuda"), (pairs,)),
        "gpu-hardening": _Benchmark(lambda: hardened.measure_steps(real, "cuda"), (real.frontal,)),
        "gpu-training": _Benchmark(lambda: training.measure_gpu(args.faces), (records,)),
    }


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    benchmarks = _benchmarks(args)
    if unknown := set(args.names) - benchmarks.keys():
        parser.error(f"no benchmark {', '.join(unknown)}. Choose from: {', '.join(benchmarks)}")
    print(describe_machine(), flush=True)
    missed = []
    for name in args.names or benchmarks:
        measure, needs, threads = benchmarks[name]
        missing = [str(path) for path in needs if not path.exists()]
        missing += ["GPU"] * (name.startswith("gpu") and not torch.cuda.is_available())
        if missing:
            print(f"{name}: skipped, since there is no {missing[0]}. See --help.")
            continue
        with on_threads(threads or torch.get_num_threads()):
            missed += report((each | {"threads": threads} for each in measure()), f"{name}: ")
    if missed:
        print("\nTargets that were missed:", *missed, sep="\n")


if __name__ == "__main__":
    main()
