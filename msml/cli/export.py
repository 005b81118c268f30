"""msml-export: write a model as ONNX, or as one self-describing weight file."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from msml.cli._common import MODEL_HELP, add_json_flag, print_json, run_command
from msml.cli._model import add_backbone_flag, add_threshold_flag
from msml.errors import MSMLError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-export",
        description="Write a model as ONNX, which drops into InsightFace and is checked against "
        "PyTorch, or as an MSML weight file.",
    )
    parser.add_argument("model", type=Path, metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("output", type=Path, metavar="OUT", help="ends in .onnx or .safetensors")
    parser.add_argument(
        "--mask", action="store_true", help="give the ONNX file a second output: what is covered"
    )
    add_threshold_flag(parser)
    add_backbone_flag(parser)
    add_json_flag(parser)
    return run_command(parser, _export, argv)


def _export(args: argparse.Namespace) -> None:
    from msml.inference.onnx_export import export_onnx
    from msml.models.formats import find_model_file
    from msml.models.loading import load_model
    from msml.models.weights import check_threshold, save_weights

    source = find_model_file(args.model)
    _check_output(args.output, source, args.mask)
    given = check_threshold(args.threshold)
    network, saved = load_model(source, backbone=args.backbone)
    threshold, difference = saved if given is None else given, None
    if args.output.suffix.lower() == ".onnx":
        difference = export_onnx(args.output, network, threshold=threshold, mask=args.mask)
    else:
        save_weights(args.output, network, threshold=threshold)
    if args.json:
        print_json({"output": str(args.output), "threshold": threshold, "difference": difference})
        return
    stored = "no threshold" if threshold is None else f"cosine threshold {threshold:.3f}"
    print(f"Wrote {args.output}, with {stored}.")
    if difference is not None:
        print(f"Its embeddings are within {difference:.1e} of PyTorch's.")


def _check_output(output: Path, source: Path, mask: bool) -> None:
    suffix = output.suffix.lower()
    if suffix not in (".onnx", ".safetensors") or output.is_dir():
        raise MSMLError(f"Cannot write {output}: name a file that ends in .onnx or .safetensors.")
    if mask and suffix != ".onnx":
        raise MSMLError("--mask is for ONNX. A weight file always keeps the segmentation branch.")
    if output.exists() and output.samefile(source):
        raise MSMLError(f"{output} is the model being read. Choose another name.")
    is_run_weights = output.name in ("best.safetensors", "model.safetensors")
    if output.exists() and is_run_weights and output.with_name("config.yaml").exists():
        raise MSMLError(f"{output} holds the weights of a training run. Choose another name.")


if __name__ == "__main__":
    sys.exit(main())
