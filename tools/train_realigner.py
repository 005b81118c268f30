"""Train the re-aligner that ships with MSML: python -m tools.train_realigner PHOTOS OUT

PHOTOS is a folder of unaligned photos of bare faces, without labels. The same command resumes.
"""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from masks import TEMPLATE
from masks.faces import TEMPLATE_SIDE
from msml.cli._common import Parser, positive_int, run_command
from msml.cli._flags import add_detector_flag
from msml.errors import MSMLError
from msml.files import atomic_path
from msml.image_files import find_images
from msml.images import read_image
from msml.inference.photos.detector import FaceDetector
from msml.inference.runners.pytorch import cpu_has_bfloat16
from msml.models.hardening.layers import columns, inverse
from msml.models.hardening.realigner import Realigner, raw_pixels
from msml.models.onnx.realigner import COVER_KINDS, GRID, SIDE, pixel_centres
from msml.terminal import track
from msml.training.soap import Soap
from tools.realigner_samples import Portrait, draw_sample, portraits_in

logger = logging.getLogger("msml.tools")

_FORMAT = {"format_version": "2"}
_STEPS, _BATCH, _RATE, _WARM_UP, _SAVE_EVERY = 18_000, 64, 5e-3, 100, 500
# Drawing a sample takes as long as learning from it, so each is shown a few times.
_NEW_IN_A_STEP, _POOL = 16, 32_768
_WEIGHTS = {"placing": 1, "votes": 1, "cover_kind": 0.1}
# Some "bare" faces wear sunglasses already. Once the re-aligner is sure of that, they teach little.
_CHANCE_OF_WRONG_LABEL = 0.1
# Added to the scores of the kinds at the end: hands and objects are far rarer than in training.
_RARITY = (0, -0.5, 0, -2.5)
# Wider than the template, since the outline of a face matters too.
_LANDMARKS = 1.5 * (2 * (TEMPLATE.T + 0.5) / TEMPLATE_SIDE - 1)


def loss_terms(
    network: Realigner, faces: Tensor, moves: Tensor, kinds: Tensor
) -> dict[str, Tensor]:
    """For uint8 thumbnails (N, SIDE, SIDE, 3), their true moves, and places in `COVER_KINDS`."""
    found = network.place(faces.permute(0, 3, 1, 2))
    with torch.autocast("cpu", enabled=False):
        x, y = _moved(pixel_centres(GRID), inverse(moves))
        on_the_face = (-2 * (x * x + y * y)).softmax(1)
        missed = _distance(found.votes[0] - x, found.votes[1] - y)
        chance = found.kind_logits.softmax(1).gather(1, kinds[:, None])[:, 0]
        return {
            "placing": _distance(*_moved(_LANDMARKS, found.moves - moves)).mean(),
            "votes": (on_the_face * missed).sum(1).mean(),
            "cover_kind": -(chance + 1e-6 + _CHANCE_OF_WRONG_LABEL * (kinds == 0)).log().mean(),
        }


def _moved(points: np.ndarray, moves: Tensor) -> tuple[Tensor, Tensor]:
    (x, y), (a, b, right, down) = torch.tensor(points), columns(moves)
    return a * x - b * y + right, b * x + a * y + down


def _distance(x: Tensor, y: Tensor) -> Tensor:
    return (x * x + y * y + 1e-5).sqrt()


class Pool:
    """The latest samples, from which batches are drawn."""

    def __init__(self, portraits: Sequence[Portrait], rng: np.random.Generator) -> None:
        self._portraits, self._rng, self._drawn = portraits, rng, 0
        self._faces = np.empty((_POOL, SIDE, SIDE, 3), np.uint8)
        self._moves, self._kinds = np.empty((_POOL, 4), np.float32), np.empty(_POOL, np.int64)

    def batch(self) -> tuple[Tensor, Tensor, Tensor]:
        """Half of it is mirrored."""
        for _ in range(_BATCH if self._drawn < _POOL // 2 else _NEW_IN_A_STEP):
            at, self._drawn = self._drawn % _POOL, self._drawn + 1
            self._faces[at], self._moves[at], kind = draw_sample(self._portraits, SIDE, self._rng)
            self._kinds[at] = COVER_KINDS.index(kind)
        rows = self._rng.integers(min(self._drawn, _POOL), size=_BATCH)
        faces, moves, kinds = self._faces[rows], self._moves[rows], self._kinds[rows]
        faces[::2], moves[::2, 1:3] = faces[::2, :, ::-1], -moves[::2, 1:3]
        return torch.from_numpy(faces), torch.from_numpy(moves), torch.from_numpy(kinds)


def train(portraits: Sequence[Portrait], steps: int, checkpoint: Path) -> Realigner:
    torch.manual_seed(0)
    network = Realigner(raw_pixels(SIDE))
    network.to(memory_format=torch.channels_last)
    optimizer, start = Soap([{"params": list(network.parameters())}], 0.9, weight_decay=0.01), 0
    if checkpoint.exists():
        start, weights, state = torch.load(checkpoint, weights_only=True)
        network.load_state_dict(weights)
        optimizer.load_state_dict(state)
    pool, sums = Pool(portraits, np.random.default_rng(start)), torch.zeros(len(_WEIGHTS))
    for step in range(start + 1, steps + 1):
        optimizer.param_groups[0]["lr"] = _RATE * min(step / _WARM_UP, 1 - (step - 1) / steps)
        with torch.autocast("cpu", torch.bfloat16, cpu_has_bfloat16()):
            terms = loss_terms(network, *pool.batch())
        optimizer.zero_grad()
        torch.stack([weight * terms[name] for name, weight in _WEIGHTS.items()]).sum().backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        sums += torch.stack([*terms.values()]).detach()
        if step % _SAVE_EVERY == 0:
            means = (
                f"{name} {total / _SAVE_EVERY:.4f}" for name, total in zip(terms, sums, strict=True)
            )
            logger.info(f"step {step}/{steps}: {', '.join(means)}")
            sums.zero_()
            with atomic_path(checkpoint) as partial:
                torch.save((step, network.state_dict(), optimizer.state_dict()), partial)
    network.kind.bias.data += torch.tensor(_RARITY)
    return network


def _run(args: argparse.Namespace) -> None:
    detector, files = FaceDetector(args.detector), find_images(args.photos)
    portraits = [
        portrait
        for file in track(files, "Labelling", len(files))
        for portrait in portraits_in(read_image(file), detector)
    ]
    if not portraits:
        raise MSMLError(f"There is no clear face in {args.photos}.")
    logger.info(f"{len(portraits):,} faces in {len(files):,} photos.")
    checkpoint = args.output.with_suffix(".checkpoint")
    weights = train(portraits, args.steps, checkpoint).state_dict()
    with atomic_path(args.output) as partial:
        save_file(
            {name: each.half().contiguous() for name, each in weights.items()}, partial, _FORMAT
        )
    checkpoint.unlink(missing_ok=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="train_realigner", description=__doc__)
    parser.add_argument("photos", type=Path, metavar="PHOTOS")
    parser.add_argument("output", type=Path, metavar="OUT.safetensors")
    parser.add_argument("--steps", type=positive_int, default=_STEPS, help="default: %(default)s")
    add_detector_flag(parser)
    return run_command(parser, _run, argv)


if __name__ == "__main__":
    raise SystemExit(main())
