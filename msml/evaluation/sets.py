"""Test sets as aligned faces that can be read again, for every model and condition."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from msml.data.inputs import AnyInput
from msml.data.pairs import FOLDS, PairSet, load_pairs
from msml.errors import MSMLError
from msml.evaluation.embedding import Model
from msml.evaluation.scores import check_pair_count
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.framing import CropSizes
from msml.inference.photos.reader import FaceReader, LeftOut, Reading

LeftOutFiles = dict[str, Any]
"""`files` that give no face and, in a pair file, their `pair` and whether it is the `same`."""


class AlignedPairs(NamedTuple):
    pairs: PairSet
    left_out: list[LeftOutFiles] | None
    """The pairs of the file that `pairs` lacks; None if it held crops."""


@dataclass(frozen=True)
class SetReader:
    """The one reader of faces, for the crop sizes of all the models."""

    reader: FaceReader
    sizes: CropSizes

    @classmethod
    def of(
        cls,
        models: Iterable[Model],
        aligner: Aligner | FaceReader | None,
        detector: str | Path | None,
    ) -> "SetReader":
        if aligner is None and detector is not None:
            aligner = FaceReader(Aligner(detector))
        each = [getattr(model, "crop_sizes", CropSizes()) for model in models]
        sides = sorted({side for sizes in each for side in sizes.sides}, reverse=True)
        narrow = next((sizes.narrow for sizes in each if sizes.narrow), None)
        sizes = each[0] if len(set(each)) == 1 else CropSizes(tuple(sides), narrow)
        return cls(FaceReader.of(aligner), sizes)

    def read(self, inputs: AnyInput, rows: Sequence[int] | None, description: str) -> Reading:
        return self.reader.read(inputs, self.sizes, rows, description)

    def pairs(self, path: Path, images: str | Path | None) -> AlignedPairs:
        pairs = load_pairs(path, images, lazy=True)
        check_pair_count(pairs)
        seen: dict[object, int] = {}
        rows = [seen.setdefault(key, at) for at, key in enumerate(pairs.files or pairs.images)]
        reading = self.read(pairs, list(seen.values()), f"Aligning {pairs.path}")
        if reading.holds_only_crops:
            return AlignedPairs(pairs, None)
        crops, kept, left_out = keep_crops(reading), [], []
        for pair, same in enumerate(pairs.same.tolist()):
            if lost := [at for at in (2 * pair, 2 * pair + 1) if rows[at] not in crops]:
                files = [str(pairs.files[at]) if pairs.files else f"image {at}" for at in lost]
                left_out.append({"pair": pair, "same": same, "files": files})
            else:
                kept += [2 * pair, 2 * pair + 1]
        if len(kept) < 2 * FOLDS:
            raise MSMLError(
                f"Only {len(kept) // 2} pairs of {pairs.path} have both faces found, too few for "
                f"{FOLDS} folds. There is none in {left_out[0]['files'][0]}, for one."
            )
        numbers = [at // 2 for at in kept[0::2]]
        aligned = replace(
            pairs,
            images=[crops[rows[at]] for at in kept],
            same=pairs.same[numbers],
            own_folds=pairs.folds[numbers],
            files=[pairs.files[at] for at in kept] if pairs.files else (),
        )
        return AlignedPairs(aligned, left_out)


def keep_crops(reading: Reading) -> dict[int, bytes]:
    """Each image's face as a PNG, by row. A photo may show no face, but it must be readable."""
    crops = {}
    for found in reading.by_image():
        if not isinstance(found, LeftOut):
            buffer = io.BytesIO()
            Image.fromarray(found[0].image).save(buffer, "PNG", compress_level=1)
            crops[found[0].row] = buffer.getvalue()
        elif found.kind == "unreadable":
            raise found.error()
    if not crops:
        raise reading.left_out[-1].error(
            "Nor in any other image of its set. If they are aligned already, add --no-align."
        )
    return crops
