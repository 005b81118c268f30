"""Hardening's forward pass: the original on each clean face, the model on its occluded copies."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from masks.augmentation import draw_look, draw_movement
from masks.faces import middle_of_face
from msml.data.faces import FaceSet
from msml.images import resize
from msml.inference.runners.folding import fold_batch_norms, use_quick_layers
from msml.losses import LossTerm, TermInputs
from msml.losses.consensus import resize_masks
from msml.models import Network
from msml.models.hardening.adapters import features_at, features_up_to, run_hardened
from msml.training.hardening.losses import RecentFaces
from msml.training.sources import readable_faces
from msml.training.tasks.objective import Objective

_ONE_IN_UNREPAIRED = 4
_HARD_FACES_KEPT, _ONE_IN_HARD = 128, 8
# A face with more of its middle called occluded probably is, and is no false alarm.
_LARGEST_FALSE_ALARM = 0.4
_JITTER = 0.04


class Results(NamedTuple):
    terms: dict[str, Tensor]
    clean: Tensor
    """The original's embedding of each face."""
    occluded: Tensor
    """The network's embedding of one occluded copy of each."""
    false_alarms: Tensor | None
    """The share of each clean face's middle that is called occluded, if the branch trains."""


class HardeningObjective(Objective):
    """KD for the parts around a frozen backbone, which is its own teacher.

    The pass that gives a clean face's targets also gives the segmentation branch its example of no
    occlusion. A copy that leaves the repairs little to do, such as one in sunglasses, goes only as
    far as that branch.
    """

    def __init__(
        self,
        network: Network,
        terms: Sequence[LossTerm],
        segments: bool,
        recent: RecentFaces,
        device: torch.device,
    ) -> None:
        super().__init__(network, terms, segments)
        self.recent, self.doubtful = recent, HardNegatives()
        self._places = [int(place) for place in network.masking]
        quick = copy.deepcopy(network)
        fold_batch_norms(quick)
        use_quick_layers(quick)
        quick.backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._quick = (quick.backbone,)  # In a tuple, to stay out of checkpoints.

    def forward(  # type: ignore[override]
        self, faces: Tensor, clean: Tensor, covered: Tensor, hard: Tensor
    ) -> Results:
        """`faces` are the occluded copies of `clean`, face by face, and `covered` their masks.

        `hard` are more clean faces, for the segmentation branch alone.
        """
        [backbone], branch = self._quick, self.network.segmentation
        copies = len(faces) // len(clean)
        with torch.no_grad():
            target, maps = features_at(backbone, self._places, self._images(clean, None))
            images, moves, repairing = self.network.realign(self._images(faces, None))
        taught, spared = split_copies(covered, repairing, copies)
        embedding, logit, repaired = run_hardened(
            backbone, branch, self.network.masking, _rows(images, taught)
        )
        rows = torch.cat([taught, spared])
        source = rows // copies  # The clean face that each row is a copy of.
        logits, truth, false_alarms = None, None, None
        if self._segments:
            with torch.no_grad():
                suspect = self._look_occluded(torch.cat([clean, hard]))
                others = torch.cat([_rows(images, spared), self._images(hard, None)])
                read = features_up_to(backbone, self._places[0], others)
            read = torch.cat([read[: len(spared)], maps[0], read[len(spared) :]])
            spared_logit, clean_logit = branch(read)[0].tensor_split([len(spared)])
            called = branch.middle_share(clean_logit[: len(clean)].detach().sigmoid()).flatten()
            false_alarms, side = called * ~suspect[: len(clean)], images.shape[-1]
            logit, moves = torch.cat([logit, spared_logit]), None if moves is None else moves[rows]
            logits = torch.cat(
                [branch.mask_logits(logit, side, moves), branch.mask_logits(clean_logit, side)]
            )
            truth = mask_targets(logits, covered[rows], torch.cat([suspect[source], suspect]))
        source = source[: len(taught)]
        later = slice((len(repaired) + 1) // 2, None)  # Earlier maps hold much besides identity.
        inputs = TermInputs(
            embedding,
            repaired[later],
            torch.full_like(source, -1),
            logits,
            truth,
            teacher_embedding=target[source],
            teacher_stages=tuple(_rows(features, source) for features in maps[later]),
        )
        first_copies = embedding[:: len(taught) // len(clean)].detach()
        return Results(self._values(inputs), target, first_copies, false_alarms)

    def _look_occluded(self, faces: Tensor) -> Tensor:
        """Which of the faces that were given as clean wear something, says the re-aligner."""
        if self.network.realigner is None:
            return torch.zeros(len(faces), dtype=torch.bool, device=faces.device)
        return self.network.realigner.place(self._images(faces, None)).kinds > 0


def split_copies(covered: Tensor, repairing: Tensor | None, copies: int) -> tuple[Tensor, Tensor]:
    """The rows that teach the repairs, and those of each face that leave them least to do."""
    rows, columns = middle_of_face(*covered.shape[1:])
    work = covered[:, rows, columns].float().mean((1, 2))
    if repairing is not None:
        work = work * repairing.flatten()
    order = work.view(-1, copies).argsort(dim=1, stable=True)
    order = order + torch.arange(0, len(work), copies, device=work.device)[:, None]
    spared = copies // _ONE_IN_UNREPAIRED
    return order[:, spared:].sort().values.flatten(), order[:, :spared].flatten()


def mask_targets(logits: Tensor, covered: Tensor, suspect: Tensor) -> Tensor:
    """The true masks for `logits`: first the drawn ones, `covered`, and then empty ones.

    A `suspect` face wore something before anything was drawn on it. Whatever the branch finds
    there counts as occluded, or the face would teach it that a face mask is skin.
    """
    nothing = covered.new_zeros(len(logits) - len(covered), *covered.shape[1:])
    drawn = resize_masks(torch.cat([covered, nothing]), logits.shape[-1])
    return drawn | ((logits[:, 0] > logits[:, 1]) & suspect[:, None, None])


def _rows(features: Tensor, rows: Tensor) -> Tensor:
    # Indexing would lose channels-last order, and every later sum of two orders is slow.
    return features.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)


class HardNegatives(nn.Module):
    """The clean faces that the segmentation branch lately took for occluded, to be shown again.

    Profiles, beards and odd hair are rare in a set, and are where the branch goes wrong. Only
    their places in the set are kept, so that no checkpoint holds a picture.
    """

    places: Tensor
    filled: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("places", torch.zeros(_HARD_FACES_KEPT, dtype=torch.long))
        self.register_buffer("filled", torch.zeros((), dtype=torch.long))

    def add(self, places: Tensor, false_alarms: Tensor) -> None:
        """Keep the worst of a step's faces."""
        false_alarms = false_alarms.where(false_alarms < _LARGEST_FALSE_ALARM, 0)
        worst = false_alarms.topk(max(1, len(places) // _ONE_IN_HARD)).indices
        self.places.copy_(torch.cat([places[worst], self.places])[:_HARD_FACES_KEPT])
        self.filled.add_(len(worst)).clamp_(max=_HARD_FACES_KEPT)

    def draw(self, faces: FaceSet, count: int, side: int) -> Tensor:
        """uint8 faces (count, side, side, 3), each moved and lit anew."""
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        chosen = self.places.cpu()[rng.integers(max(1, int(self.filled)), size=count)].tolist()
        found, shown = readable_faces(faces, chosen), np.zeros((count, side, side, 3), np.uint8)
        for row, place in enumerate(chosen):
            if place in found:
                moved = draw_movement(side, 0.5, _JITTER, rng).apply(resize(found[place], side))
                shown[row] = draw_look(side, rng).apply(moved)
        return torch.from_numpy(shown).to(self.places.device)
