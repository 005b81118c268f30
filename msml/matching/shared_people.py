"""Finding the people whom two sets share, by their faces."""

import logging
from array import array
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

import numpy as np

from msml.data.faces import spread
from msml.data.formats.streams import FaceStream
from msml.data.inputs import open_inputs
from msml.data.pairs import PAIR_SUFFIXES, PairSet, load_pairs
from msml.data.shared_people import SharedPerson
from msml.data.sources import open_sets
from msml.errors import MSMLError
from msml.files import Paths, as_paths
from msml.images import decode_image, encode_jpeg, resize, write_image
from msml.inference.embedding import in_steps
from msml.inference.photos.reader import Face
from msml.inference.recognizer import Recognizer
from msml.metrics.roc import expected_z_score
from msml.metrics.similarity import row_blocks, unit_length
from msml.models.files.calibration import USUAL_FAR, ImpostorTail
from msml.models.files.facts import check_threshold
from msml.terminal import track

logger = logging.getLogger(__name__)

_FACES_OF_A_PERSON, _FACES_SHOWN, _SIDE_SHOWN = 8, 4, 112
_SCORES_AT_ONCE = 1 << 23
# The share of the smaller set's people that each of the two searches may match with an impostor.
_FPIR = 3e-3
# The ranks, from 0, that are taken for a person's near and far impostors. The first two may be
# the person, twice.
_NEAR_RANKS, _FAR_RANKS = np.arange(2, 7), np.arange(7, 12)
_LEAST_COHORT = 30


@dataclass(frozen=True)
class Overlap:
    """The `shared` people, most alike first, and how many `people` were compared in each set."""

    shared: list[SharedPerson]
    people: dict[str, int]


def find_shared_people(
    model: Recognizer,
    source: str | Path,
    others: Paths,
    *,
    threshold: float | None = None,
    images: str | Path | None = None,
    pictures: str | Path | None = None,
) -> Overlap:
    """The people of `source` who are in `others` too. Each is a set of any kind, or a pair file.

    A person is the mean embedding of up to eight faces. Two match if they pass the model's
    threshold and stand out from their nearest impostors.

    Args:
        threshold: A cosine that replaces both tests.
        images: Where a pair list's files lie.
        pictures: A new folder for a picture of each match.

    Raises:
        MSMLError: A set has no labels or no usable face.
    """
    least = _least_similarity(model) if threshold is None else check_threshold(threshold)
    if pictures is not None and Path(pictures).exists() and any(Path(pictures).iterdir()):
        raise MSMLError(f"{pictures} already exists. Unpack into a new or empty folder.")
    paths = [path.absolute() for path in as_paths(source) + as_paths(others)]
    if len({path.resolve() for path in paths}) < len(paths):
        raise MSMLError("A set is given twice, and would share everyone. Name each set once.")
    own, *rest = sets = [_People(path, model, images) for path in paths]
    for each in sets:  # Only now, so that a bad set is refused before the long part.
        each.embed()
    shared = [
        SharedPerson(
            *(own.path, own.names[a], other.path, other.names[b]),
            round(similarity, 4),
            *(own.examples[own.names[a]], other.examples[other.names[b]]),
        )
        for other in rest
        for a, b, similarity in _matches(own.centroids, other.centroids, least, threshold is None)
    ]
    shared.sort(key=lambda row: -row.similarity)
    if pictures is not None:
        _write_pictures(shared, sets, Path(pictures))
    return Overlap(shared, {each.path: len(each.names) for each in sets})


class _People:
    """A set's people, and the mean embedding of each. No more than that is kept of their faces."""

    def __init__(self, path: Path, model: Recognizer, images: str | Path | None) -> None:
        self.path, self._model = str(path), model
        self._rows: dict[str, array] = defaultdict(lambda: array("q"))
        self._stream = None
        if path.suffix.lower() in PAIR_SUFFIXES:
            pairs = load_pairs(path, images, lazy=True)
            self._inputs, owners = open_inputs(pairs), _people_in(pairs)
        elif isinstance((stored := open_sets(path)[0]).faces, FaceStream):
            self._stream = stored
            owners = [str(label) for label in stored.counts if label >= 0]
        else:
            self._inputs = open_inputs(stored.faces)
            owners = track(self._inputs.people, "Counting", len(self._inputs))  # type: ignore[assignment]
        for row, name in enumerate(owners):
            if name:
                self._rows[name].append(row)
        if not self._rows:
            raise MSMLError(f"{path} does not say who is who. Give a set that has labels.")

    def embed(self) -> None:
        model, numbers = self._model.for_crops(), {name: n for n, name in enumerate(self._rows)}
        sums = np.zeros((len(numbers), model.embedding_size), np.float32)
        self.examples: dict[str, str] = {}
        faces = self.faces(numbers, _FACES_OF_A_PERSON)
        steps = in_steps(
            lambda some: model.embed([f.image for f in some]), np.concatenate, faces, model.callers
        )
        for step, embeddings in steps:
            np.add.at(sums, [numbers[face.person] for face in step], embeddings)
            for face in step:
                self.examples.setdefault(face.person, face.path)
        self.names = [name for name in numbers if name in self.examples]
        if not self.names:
            raise MSMLError(f"No face of {self.path} can be used. Check it with msml-inspect.")
        if lost := [name for name in numbers if name not in self.examples]:
            logger.warning(
                f"{len(lost):,} people of {self.path}, such as {lost[0]}, gave no face, and are "
                "not compared."
            )
        self.centroids = unit_length(sums[[numbers[name] for name in self.names]])

    def faces(self, names: Container[str], most: int) -> Iterator[Face]:
        """Up to `most` of each of these people, spread over their images. Bad ones are skipped."""
        activity, sizes = f"Reading {Path(self.path).name}", self._model.crop_sizes
        if self._stream is None:
            wanted = ((name, rows) for name, rows in self._rows.items() if name in names)
            owners = {rows[at]: name for name, rows in wanted for at in spread(len(rows), most)}
            for face in self._model.reader.read(self._inputs, sizes, sorted(owners), activity):
                yield face._replace(person=owners[face.row])
            return
        seen: Counter[int] = Counter()
        row = 0
        for chunk in self._stream.chunks(activity):
            for at, label in enumerate(chunk.labels):
                if str(label) in names and seen[label] in spread(self._stream.counts[label], most):
                    with suppress(MSMLError):
                        image, row = sizes.squared(decode_image(chunk.images[at])), row + 1
                        yield Face(image, row, "", chunk.describe(at), str(label))
                seen[label] += 1


def _people_in(pairs: PairSet) -> list[str]:
    """Whose each image is, or "" for a repeat. Images that true pairs link are one person's."""
    seen: dict[object, int] = {}
    firsts = np.array(
        [seen.setdefault(key, at) for at, key in enumerate(pairs.files or pairs.images)]
    )
    links, owners = firsts.reshape(-1, 2)[pairs.same], np.arange(len(firsts))
    while (owners[links[:, 0]] != owners[links[:, 1]]).any():
        np.minimum.at(owners, links, owners[links[:, ::-1]])
    return [f"image {owners[at]}" * int(first == at) for at, first in enumerate(firsts)]


def _least_similarity(model: Recognizer) -> float | None:
    """The model's own threshold, raised for a search among a few people."""
    if (rule := model.deciding_rule()).threshold is None:
        return None
    far = rule.far or USUAL_FAR
    raised = ImpostorTail.guess(rule.threshold, far).threshold(min(far, _FPIR / _LEAST_COHORT))
    return min(raised, (1 + rule.threshold) / 2)


def _matches(
    own: np.ndarray, others: np.ndarray, least: float | None, adapts: bool
) -> list[tuple[int, int, float]]:
    """Pairs with a cosine above `least`. If it `adapts`, they must also stand out in the cohort."""
    most, first, second = max(len(own), len(others)), own, others
    if adapts := adapts and most >= _LEAST_COHORT:
        mean = (own.sum(0) + others.sum(0)) / (len(own) + len(others))  # Common to all faces.
        first, second = unit_length(own - mean), unit_length(others - mean)
    elif least is None:
        raise MSMLError(
            "These sets have too few people to show how alike strangers are, and the model has "
            "no threshold. Give one with --threshold."
        )
    # Both ways, so that neither set hides a person by holding them many times.
    threshold = None if adapts else least
    pairs = {(a, b) for b, a in _search(second, first, most, threshold)}
    pairs.update(_search(first, second, most, threshold))
    scored = ((a, b, float(own[a] @ others[b])) for a, b in sorted(pairs))
    return [match for match in scored if least is None or match[2] > least]


def _search(
    probes: np.ndarray, gallery: np.ndarray, most: int, threshold: float | None
) -> list[tuple[int, int]]:
    """Each probe's matches among its nearest. Without a threshold, the runners-up give one."""
    count = len(gallery)
    if threshold is None and count < _LEAST_COHORT:
        return []
    kept, step = min(count, _FAR_RANKS[-1] + 1), max(1, _SCORES_AT_ONCE // count)
    nearest, scores = np.empty((len(probes), kept), int), np.empty((len(probes), kept))
    blocks = row_blocks(len(probes), step)
    for rows in track(blocks, "Comparing", len(blocks)):
        similarity = probes[rows] @ gallery.T
        nearest[rows] = similarity.argpartition(-kept)[:, -kept:]
        scores[rows] = np.take_along_axis(similarity, nearest[rows], 1)
    least: np.ndarray | float | None = threshold
    if least is None:
        # The highest impostor scores fall off as a normal tail does. Its level is each probe's own,
        # since a model finds some kinds of people more alike than others.
        ranked = -np.sort(-scores)
        near, far = (ranked[:, at].mean(1, keepdims=True) for at in (_NEAR_RANKS, _FAR_RANKS))
        to_near, to_far = (expected_z_score(at, count) for at in (_NEAR_RANKS, _FAR_RANKS))
        usual = probes.mean(0) @ gallery.mean(0)
        scale = max((near - far).mean() / (to_near - to_far), (far.mean() - usual) / to_far)
        beyond = -NormalDist().inv_cdf(_FPIR / most) - (to_near + to_far) / 2
        least = (near + far) / 2 + scale * beyond
    found = scores > least
    return list(zip(found.nonzero()[0].tolist(), nearest[found].tolist(), strict=True))


def _write_pictures(shared: list[SharedPerson], sets: list[_People], folder: Path) -> None:
    """A picture for each match, with a row for each of its two people. It is named by its line."""
    shown: dict[tuple[str, str], list[bytes]] = defaultdict(list)
    sides = [((row.set, row.person), (row.other_set, row.other_person)) for row in shared]
    for each in sets:
        names = {name for pair in sides for path, name in pair if path == each.path}
        for face in each.faces(names, _FACES_SHOWN):
            shown[each.path, face.person].append(encode_jpeg(resize(face.image, _SIDE_SHOWN), 85))
    for line, pair in enumerate(sides, 2):
        picture = np.zeros((2, _SIDE_SHOWN, _FACES_SHOWN, _SIDE_SHOWN, 3), np.uint8)
        for side, person in enumerate(pair):
            for at, data in enumerate(shown[person]):
                picture[side, :, at] = decode_image(data)
        name = f"{line:0{len(str(len(sides) + 1))}d}.jpg"
        write_image(folder / name, picture.reshape(2 * _SIDE_SHOWN, -1, 3))
