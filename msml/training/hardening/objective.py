"""Hardening's forward pass: the original on each clean face, the model on its occluded copies."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from masks.augmentation import random_look, random_movement
from masks.faces import middle_of_face
from msml.data.faces import FaceSet
from msml.images import resize
from msml.inference.runners.folding import fold_batch_norms, use_quick_layers
from msml.losses import LossTerm, TermInputs
from msml.losses.consensus import resize_masks
from msml.models import Network
from msml.models.hardening.adapters import features_at, features_up_to, run_hardened
from msml.training.hardening.losses import MemoryBank
from msml.training.sources import readable_faces
from msml.training.tasks.objective import Objective

_ONE_IN_EASY = 4
_HARD_FACES_KEPT, _ONE_IN_HARD = 128, 8
# A face with more of its middle predicted as occluded probably is, and so is no false positive.
_LARGEST_FALSE_POSITIVE = 0.4
_JITTER = 0.04


class Results(NamedTuple):
    terms: dict[str, Tensor]
    clean: Tensor
    """The original's embedding of each face."""
    occluded: Tensor
    """The network's embedding of one occluded copy of each."""
    false_positives: Tensor | None
    """The share of each clean face's middle that is predicted as occluded, if masks train."""


class HardeningObjective(Objective):
    """KD for the parts around a frozen backbone, which is its own teacher.

    The pass that gives a clean face's targets also gives the segmentation branch its example of no
    occlusion. The easiest copies, such as those in sunglasses, train only that branch.
    """

    def __init__(
        self,
        network: Network,
        terms: Sequence[LossTerm],
        segments: bool,
        bank: MemoryBank,
        device: torch.device,
    ) -> None:
        super().__init__(network, terms, segments)
        self.recent, self.doubtful = bank, HardNegatives()  # These names are checkpoints' keys.
        self._fm_blocks = [int(place) for place in network.masking]
        folded = copy.deepcopy(network)  # The same frozen backbone, made faster.
        fold_batch_norms(folded)
        use_quick_layers(folded)
        folded.backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._folded = (folded.backbone,)  # In a tuple, to stay out of checkpoints.

    def forward(  # type: ignore[override]
        self, faces: Tensor, clean: Tensor, masks: Tensor, hard: Tensor
    ) -> Results:
        """`faces` are the occluded copies of `clean`, face by face, and `masks` their true masks.

        `hard` are hard negatives: more clean faces, for the segmentation branch alone.
        """
        [backbone], branch = self._folded, self.network.segmentation
        copies = len(faces) // len(clean)
        with torch.no_grad():
            target, maps = features_at(backbone, self._fm_blocks, self._images(clean, None))
            images, moves, repairing = self.network.realign(self._images(faces, None))
        for_kd, easy = split_copies(masks, repairing, copies)
        embedding, logit, repaired = run_hardened(
            backbone, branch, self.network.masking, _rows(images, for_kd)
        )
        rows = torch.cat([for_kd, easy])
        source = rows // copies  # The clean face that each row is a copy of.
        logits, truth, false_positives = None, None, None
        if self._segments:
            with torch.no_grad():
                suspect = self._look_occluded(torch.cat([clean, hard]))
                others = torch.cat([_rows(images, easy), self._images(hard, None)])
                features = features_up_to(backbone, self._fm_blocks[0], others)
            features = torch.cat([features[: len(easy)], maps[0], features[len(easy) :]])
            easy_logit, clean_logit = branch(features)[0].tensor_split([len(easy)])
            share = branch.middle_share(clean_logit[: len(clean)].detach().sigmoid()).flatten()
            false_positives, side = share * ~suspect[: len(clean)], images.shape[-1]
            logit, moves = torch.cat([logit, easy_logit]), None if moves is None else moves[rows]
            logits = torch.cat(
                [branch.mask_logits(logit, side, moves), branch.mask_logits(clean_logit, side)]
            )
            truth = mask_targets(logits, masks[rows], torch.cat([suspect[source], suspect]))
        source = source[: len(for_kd)]
        later = slice((len(repaired) + 1) // 2, None)  # Earlier maps hold much besides identity.
        inputs = TermInputs(
            embedding,
            repaired[later],
            torch.full_like(source, -1),
            logits,
            truth,
            teacher_embedding=target[source],
            teacher_stages=tuple(_rows(each, source) for each in maps[later]),
        )
        first_copies = embedding[:: len(for_kd) // len(clean)].detach()
        return Results(self._values(inputs), target, first_copies, false_positives)

    def _look_occluded(self, faces: Tensor) -> Tensor:
        """Which of the faces that were given as clean the re-aligner classifies as occluded."""
        if self.network.realigner is None:
            return torch.zeros(len(faces), dtype=torch.bool, device=faces.device)
        return self.network.realigner.place(self._images(faces, None)).kinds > 0


def split_copies(masks: Tensor, repairing: Tensor | None, copies: int) -> tuple[Tensor, Tensor]:
    """The rows for KD, and the easy rest: each face's quarter of copies that are least occluded.

    Occlusion is measured in the face's middle, and weighted by the FM operators' gate `repairing`.
    """
    rows, columns = middle_of_face(*masks.shape[1:])
    occlusion = masks[:, rows, columns].float().mean((1, 2))
    if repairing is not None:
        occlusion = occlusion * repairing.flatten()
    order = occlusion.view(-1, copies).argsort(dim=1, stable=True)
    order = order + torch.arange(0, len(occlusion), copies, device=occlusion.device)[:, None]
    easy = copies // _ONE_IN_EASY
    return order[:, easy:].sort().values.flatten(), order[:, :easy].flatten()


def mask_targets(logits: Tensor, masks: Tensor, suspect: Tensor) -> Tensor:
    """The true masks for `logits`: first the synthetic occlusions' `masks`, then empty ones.

    A `suspect` face wore something before anything was painted on it. Whatever the branch finds
    there counts as occluded, or the face would teach it that a face mask is skin.
    """
    nothing = masks.new_zeros(len(logits) - len(masks), *masks.shape[1:])
    synthetic = resize_masks(torch.cat([masks, nothing]), logits.shape[-1])
    return synthetic | ((logits[:, 0] > logits[:, 1]) & suspect[:, None, None])


def _rows(features: Tensor, rows: Tensor) -> Tensor:
    # Indexing would lose channels-last order, and every later sum of two orders is slow.
    return features.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)


class HardNegatives(nn.Module):
    """The clean faces that the segmentation branch lately took for occluded, to be shown again.

    Profiles, beards and odd hair are rare in a set, and are where the branch goes wrong. Only
    their indices in the set are kept, in `places`, so that no checkpoint holds a picture.
    """

    places: Tensor
    filled: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("places", torch.zeros(_HARD_FACES_KEPT, dtype=torch.long))
        self.register_buffer("filled", torch.zeros((), dtype=torch.long))

    def add(self, indices: Tensor, false_positives: Tensor) -> None:
        """Keep the worst of a step's faces."""
        false_positives = false_positives.where(false_positives < _LARGEST_FALSE_POSITIVE, 0)
        worst = false_positives.topk(max(1, len(indices) // _ONE_IN_HARD)).indices
        self.places.copy_(torch.cat([indices[worst], self.places])[:_HARD_FACES_KEPT])
        self.filled.add_(len(worst)).clamp_(max=_HARD_FACES_KEPT)

    def sample(self, faces: FaceSet, count: int, side: int) -> Tensor:
        """uint8 faces (count, side, side, 3), each augmented anew."""
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        chosen = self.places.cpu()[rng.integers(max(1, int(self.filled)), size=count)].tolist()
        found, shown = readable_faces(faces, chosen), np.zeros((count, side, side, 3), np.uint8)
        for row, index in enumerate(chosen):
            if index in found:
                moved = random_movement(side, 0.5, _JITTER, rng).apply(resize(found[index], side))
                shown[row] = random_look(side, rng).apply(moved)
        return torch.from_numpy(shown).to(self.places.device)
