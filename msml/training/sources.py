"""The faces and pair files that a config names, opened and checked before training."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np

from masks import Occluder
from msml.config import Config
from msml.data.faces import UNLABELLED, FaceSet, Subset, even_sample, spread
from msml.data.formats import RecordSet
from msml.data.pairs import PairSet, load_pairs
from msml.data.samples import check_label
from msml.data.sources import open_faces
from msml.data.synthetic import SyntheticSet
from msml.errors import DamagedRecordError, MSMLError
from msml.evaluation import check_pair_count
from msml.files import UnusedNames
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.framing import ANY_MODEL, shape_of
from msml.inference.photos.reader import FaceReader
from msml.terminal import track
from msml.training.runtime.processes import Processes

logger = logging.getLogger(__name__)

_THUMBNAIL_SIDE = 16
# A copy's correlation stays above this when it is compressed again or resized. Another photo's
# stays below.
_SAME_PICTURE = 0.997
_COMPARED_AT_ONCE = 512
_ENOUGH_OF_A_PAIR_FILE = 1024


@dataclass(frozen=True)
class Sources:
    """The faces, pair files and occluders that all the stages of a run share."""

    faces: FaceSet
    name: str = "The set of faces"
    """What messages call the training set."""
    num_classes: int | None = None
    pairs: list[PairSet] = field(default_factory=list)
    made_up_pairs: bool = False
    """Whether the pairs are of synthetic people, who exist in no file."""
    held_out: list[np.ndarray] = field(default_factory=list)
    """Faces that a task keeps out of training, to score the model on."""
    occluders: dict[str, Occluder] = field(default_factory=dict)
    is_synthetic: bool = False

    @property
    def is_made_up(self) -> bool:
        """Whether nobody real is among the faces or in the pairs."""
        return self.is_synthetic and (self.made_up_pairs or not self.pairs)


def open_sources(
    config: Config,
    processes: Processes,
    occluders: dict[str, Occluder],
    own: FaceSet | None,
    side: int,
    resumed: Config | None = None,
) -> Sources:
    """Open and check a run's data.

    `own` takes the place of `data.root`, and `side` is the model's input size. `resumed` is the
    config of a run that goes on, whose data was accepted when it began.
    """
    if own is not None and not isinstance(own, FaceSet):
        raise MSMLError(f"`faces` must be a msml.data.FaceSet, and is a {type(own).__name__}.")
    faces = _open_faces(config, resumed is not None) if own is None else own
    root = config.data.root if own is None else None
    name = root or Sources.name
    if not len(faces):
        raise MSMLError(f"{name} holds no faces.")
    synthetic = isinstance(faces, SyntheticSet)
    pairs = _open_pairs(faces, root, config.data.validation)
    if config.data.people is not None:
        faces = _some_people(faces, name, config, processes)
        config = config.changed({"data.num_classes": None})
    num_classes = _count_classes(faces, name, config, resumed)
    # Labels mostly rise through a set, so a wrong class count shows now rather than hours later.
    shapes = set()
    for index in [len(faces) - 1, *spread(len(faces), 256)]:
        with suppress(DamagedRecordError):
            face, label = faces.face(index)
            check_label(faces, index, label, num_classes)
            shapes.add(shape_of(face))
    made_up_pairs = synthetic and config.data.validation is None and bool(pairs)
    if config.data.check_alignment:
        new_pairs = resumed is None or resumed.data.validation != config.data.validation
        sets: list[FaceSet | PairSet] = [faces] if resumed is None and not synthetic else []
        _require_crops([*sets, *(pairs if new_pairs and not made_up_pairs else [])], side, config)
    if (resumed or config).data.check_alignment:
        faces = _Widened(faces) if ANY_MODEL.narrow in shapes else faces
        pairs = [_WidenedPairs(**vars(each)) for each in pairs]
    return Sources(faces, name, num_classes, pairs, made_up_pairs, [], occluders, synthetic)


def hold_out(sources: Sources, count: int) -> Sources:
    """Move `count` faces, evenly spread, out of training."""
    faces, indices = sources.faces, spread(len(sources.faces), count)
    rest = Subset(faces, np.delete(np.arange(len(faces)), indices))
    return replace(sources, faces=rest, held_out=list(readable_faces(faces, indices).values()))


def _widened(face: np.ndarray) -> np.ndarray:
    """A 112 × 96 crop padded to a square. Stretching it would move the face off the template."""
    return ANY_MODEL.squared(face) if shape_of(face) == ANY_MODEL.narrow else face


class _Widened(FaceSet):
    def __init__(self, narrow: FaceSet) -> None:
        self._narrow, self.num_classes = narrow, narrow.num_classes

    def __len__(self) -> int:
        return len(self._narrow)

    def face(self, index: int) -> tuple[np.ndarray, int]:
        face, label = self._narrow.face(index)
        return _widened(face), label

    def rendered(self, index: int) -> tuple[np.ndarray, np.ndarray] | None:
        if (rendered := self._narrow.rendered(index)) is None:
            return None
        return _widened(rendered[0]), _widened(rendered[1][..., None])[..., 0]

    def describe(self, index: int) -> str:
        return self._narrow.describe(index)

    def fingerprint(self) -> str:
        return self._narrow.fingerprint()


class _WidenedPairs(PairSet):
    def image(self, index: int) -> np.ndarray:
        return _widened(super().image(index))


def _require_crops(sets: list[FaceSet | PairSet], side: int, config: Config) -> None:
    """Refuse photos. Training reads each face many times, so they are aligned once, beforehand."""
    reader = FaceReader(Aligner(config.data.detector))
    way_out = (
        "Cut the faces out with `msml-align PHOTOS OUT`, and train on those. If they are as your "
        "model should see them, add --no-align."
    )
    sizes = replace(ANY_MODEL, sides=(side, *ANY_MODEL.sides))  # All that `msml-pack` takes.
    for images in sets:
        reader.require_crops(images, sizes, way_out)


def readable_faces(faces: FaceSet, indices: list[int]) -> dict[int, np.ndarray]:
    """The faces at `indices`, by index, without damaged records, which the loader reports."""
    found = {}
    for index in indices:
        with suppress(DamagedRecordError):
            found[index] = faces.face(index)[0]
    return found


def _open_faces(config: Config, is_resumed: bool) -> FaceSet:
    if config.data.root is not None:
        # Folders within folders leave no doubt where labels are not used, or were accepted before.
        is_clear = is_resumed or config.head.kind == "none"
        return open_faces(config.data.root, "top" if is_clear else None)
    if config.data.synthetic is None:
        raise MSMLError(
            "No training faces were given. Add --set data.root=FOLDER, for a folder that holds "
            "train.rec and train.idx, or aligned faces in a folder per person."
        )
    what = "drawn people, not real ones" if config.data.synthetic.kind == "people" else "noise"
    logger.info(f"The faces are synthetic: {what}.")
    return SyntheticSet(config.data.synthetic)


def _some_people(faces: FaceSet, name: str, config: Config, processes: Processes) -> FaceSet:
    """The faces of `data.people` people. A smaller choice lies within a larger one."""
    own = np.array_split(np.arange(len(faces)), processes.size)[processes.rank]
    labels = np.full(len(own), UNLABELLED)
    for at, index in enumerate(track(own, "Choosing people", len(own))):
        with suppress(*[DamagedRecordError] * config.data.skip_damaged):
            labels[at] = faces.class_of(int(index))
    labels = np.concatenate(processes.gather(labels))
    people, wanted = np.unique(labels[labels >= 0]), config.data.people or 0
    count = round(wanted * len(people) if wanted < 1 else wanted)
    if not 2 <= count <= len(people):
        raise MSMLError(
            f"data.people={wanted} asks for {count:,} of the {len(people):,} labelled people in "
            f"{name}. Ask for 2 or more of those, or leave it unset to train on all."
        )
    # Unlike a Generator, this gives the same order in every version of NumPy.
    chosen = np.sort(np.random.RandomState(config.data.people_seed).permutation(people)[:count])
    logger.info(f"data.people keeps {count:,} of the {len(people):,} people.")
    return Subset(faces, np.flatnonzero(np.isin(labels, chosen)), chosen)


def _count_classes(faces: FaceSet, name: str, config: Config, resumed: Config | None) -> int | None:
    if config.head.kind == "none":
        return None
    if isinstance(faces, RecordSet):
        stated = config.data.num_classes or (resumed and resumed.data.num_classes)
        if stated and faces.num_classes not in (None, stated):
            faces.take_labels_as_classes(stated)
    if faces.num_classes is None or (config.data.num_classes or faces.num_classes) < 2:
        raise MSMLError(
            f"{name} does not hold two or more labelled people. Put the faces in a "
            "folder per person, or harden a model without labels: --config harden --init MODEL."
        )
    return config.data.num_classes or faces.num_classes


def _open_pairs(faces: FaceSet, source: str | None, names: list[str] | None) -> list[PairSet]:
    root = Path(source or ".").expanduser()
    root = root if root.is_dir() else root.parent
    if names is not None:
        given = [Path(name).expanduser() for name in names]
        paths = [root / p if not p.exists() and (root / p).exists() else p for p in given]
    elif isinstance(faces, SyntheticSet):
        if faces.config.kind == "noise":
            return []
        images, same = faces.unseen_pairs()
        return [PairSet("synthetic", Path("synthetic.bin"), images, np.array(same))]
    elif source is None:
        return []
    else:
        paths = sorted(path for path in root.glob("*.[bB][iI][nN]") if path.name[0] != ".")
    pairs = [load_pairs(path) for path in paths]
    unused = UnusedNames()
    for pair_set in pairs:
        check_pair_count(pair_set)
        pair_set.name = unused.claim(pair_set.name)
    return pairs


def overlap_warnings(sources: Sources) -> list[str]:
    """A warning for each pair file that holds training images, even mirrored or re-encoded."""
    faces, warnings = sources.faces, list[str]()
    if not sources.pairs or sources.is_synthetic:
        return warnings
    rows = even_sample(len(faces))
    trained = _thumbnails(lambda row: faces.face(row)[0], rows).reshape(-1, _THUMBNAIL_SIDE**2)
    for pairs in sources.pairs:
        distinct = list({image: row for row, image in enumerate(pairs.images)}.values())
        # The smaller the share of the training set in view, the more it takes to meet a copy.
        most = _ENOUGH_OF_A_PAIR_FILE * len(faces) // len(rows)
        shown = _thumbnails(pairs.image, [distinct[at] for at in even_sample(len(distinct), most)])
        copies = sum(
            _count_copies(shown[at : at + _COMPARED_AT_ONCE], trained)
            for at in range(0, len(shown), _COMPARED_AT_ONCE)
        )
        if copies:
            among = "" if len(rows) == len(faces) else f" among {len(rows):,} of the faces alone"
            warnings.append(
                f"{pairs.path} holds training images: {copies:,} of the {len(shown):,} that were "
                f"compared{among}. So its scores are too high, and mislead the choice of the best "
                "model and its threshold. Validate on other people, as `msml-pack --holdout` "
                "sets them aside."
            )
    return warnings


def _thumbnails(image: Callable[[int], np.ndarray], rows: Iterable[int]) -> np.ndarray:
    """Small grey copies, scaled so that the dot product of two is their correlation."""
    found, size = [], (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
    for row in rows:
        with suppress(DamagedRecordError):  # Reported when it is used.
            grey = cv2.cvtColor(image(row), cv2.COLOR_RGB2GRAY)
            found.append(cv2.resize(grey, size, interpolation=cv2.INTER_AREA))
    small = np.array(found, np.float32).reshape(-1, *size)
    small -= small.mean((1, 2), keepdims=True)
    return small / np.linalg.norm(small, axis=(1, 2), keepdims=True).clip(min=1)


def _count_copies(shown: np.ndarray, trained: np.ndarray) -> int:
    views = np.stack([shown, shown[:, :, ::-1]]).reshape(2, len(shown), -1)
    return int((views @ trained.T > _SAME_PICTURE).any((0, 2)).sum())
