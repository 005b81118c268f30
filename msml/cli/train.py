"""msml-train: train, fine-tune or harden a recogniser."""

import argparse
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msml.cli._common import MODEL_HELP, Parser, run_command
from msml.cli._flags import (
    add_backbone_flag,
    add_detector_flag,
    add_model_input_flag,
    declared_input,
    refuse_search_flags,
)
from msml.errors import MSMLError

if TYPE_CHECKING:
    from msml.config import Config

logger = logging.getLogger(__name__)


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0", "yes", "no"):
        raise argparse.ArgumentTypeError(f"expected True or False, got {text!r}")
    return text.lower() in ("true", "1", "yes")


def _parser() -> Parser:
    parser = Parser(
        prog="msml-train",
        usage="%(prog)s [--config FILE] [--occ] [--set KEY=VALUE...] [options]",
        description="Train, fine-tune or harden a face recogniser. Use torchrun for several GPUs.",
        epilog="example: msml-train --occ --config small --set data.root=my/faces",
    )
    add = parser.add_argument
    add("--config", metavar="FILE", help="a YAML file, or a recipe such as demo, lite or harden")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--occ", nargs="?", const=True, type=_truth, metavar="BOOL", help="occlude the faces")
    either("--no-occ", dest="occ", action="store_const", const=False, help="train on clean faces")
    add("--output", type=Path, metavar="DIR", help="the run folder (default: runs/CONFIG)")
    add("--resume", nargs="?", const="", metavar="PATH", help="go on with a run or a checkpoint")
    add("--init", metavar="MODEL", help=f"start from {MODEL_HELP}")
    add(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="change settings, such as train.lr=0.05",
    )
    add("--plan", action="store_true", help="print the stages of the run, and train nothing")
    add("--no-align", action="store_true", help="take the images as they are, even if unaligned")
    add_detector_flag(parser)
    add_backbone_flag(parser)
    add_model_input_flag(parser)
    return parser


def _run_folder(args: argparse.Namespace) -> Path:
    """The folder of the run that is resumed, or the usual one for the config."""
    if args.resume:
        path = Path(args.resume)
        inside = (part for part in [path, *path.parents][:3] if part.name == "checkpoints")
        checkpoints = next(inside, None)
        is_run = (path / "config.yaml").exists()
        return path if is_run or checkpoints is None else checkpoints.parent
    if args.output is None and args.config is None:
        raise MSMLError("Name the run to go on with: --resume DIR.")
    return args.output or Path("runs", Path(args.config).stem)


def _declared_inputs(config: "Config", args: argparse.Namespace) -> dict[str, str]:
    models = {
        "init_input": config.init,
        "distillation.teacher_input": config.distillation.teacher_file,
    }
    declared = {
        key: text
        for key, model in models.items()
        if model and (text := declared_input(model, args))
    }
    if args.model_input and not declared and args.resume is None:
        raise MSMLError(
            "--model-input describes the --init model or a teacher, and fits none here."
        )
    return declared


def _train(args: argparse.Namespace) -> None:
    if args.config is None and args.resume is None:
        raise MSMLError("Give --config FILE or a recipe's name. Try: msml-train --config demo")
    if args.no_align:
        refuse_search_flags(args, "with --no-align")
    run = _run_folder(args)
    if args.config is None and not (run / "config.yaml").is_file():
        raise MSMLError(
            f"Cannot resume: {args.resume or run} is not in a run folder. Check the path."
        )

    from msml.config import load_config

    for key, count in Counter(setting.partition("=")[0] for setting in args.set).items():
        if count > 1:
            logger.warning(f"--set has {key} {count} times. Later values go over earlier ones.")
    init = [] if args.init is None else [f"init={args.init}"]
    config = load_config(args.config or run / "config.yaml", [*args.set, *init])
    if args.config is None and not any(key.startswith("train.max_steps=") for key in args.set):
        config.train.max_steps = None  # That stop belonged to the earlier command.
    flags = {
        "occlusion.enabled": args.occ,
        "model.backbone": args.backbone,
        "trusted_backbones": [*config.trusted_backbones, *args.trust] if args.trust else None,
        "data.check_alignment": False if args.no_align else None,
        "data.detector": args.detector and str(args.detector),
    }
    config = config.changed({key: value for key, value in flags.items() if value is not None})
    config = config.changed(_declared_inputs(config, args))

    from msml.training import plan_training, train

    resume = None if args.resume is None else args.resume or run
    if args.plan:
        print(plan_training(config, resume and (args.output or run), resume=resume))
    else:
        train(config, args.output or run, resume=resume)


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_parser(), _train, argv)


if __name__ == "__main__":
    raise SystemExit(main())
