"""Hardening's forward passes: the original on each clean face, the model on its occluded copies."""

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
from msml.models import Network
from msml.models.hardening.adapters import features_at, features_up_to, run_hardened
from msml.models.network import Output
from msml.training.hardening.losses import RecentFaces
from msml.training.sources import readable_faces
from msml.training.tasks.objective import Objective, resize_masks

# Bare faces that the finder took for covered, remembered so that it meets them again.

_KEPT = 128
_ONE_IN = 8
# A face with more of its middle called covered probably is, and must not teach that a mask is skin.
_MOST_DOUBT = 0.4
_JITTER = 0.04


class DoubtfulFaces(nn.Module):
    """Profiles, beards and odd hair are rare in a set, and are where a finder goes wrong.

    Only their places in the set are kept, so that no checkpoint holds a picture.
    """

    places: Tensor
    filled: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("places", torch.zeros(_KEPT, dtype=torch.long))
        self.register_buffer("filled", torch.zeros((), dtype=torch.long))

    def add(self, places: Tensor, doubts: Tensor) -> None:
        """Keep the worst of a step's faces. `doubts` are their middles' shares called covered."""
        worst = doubts.where(doubts < _MOST_DOUBT, 0).topk(max(1, len(places) // _ONE_IN)).indices
        self.places.copy_(torch.cat([places[worst], self.places])[:_KEPT])
        self.filled.add_(len(worst)).clamp_(max=_KEPT)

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


# Hardening's forward passes: the original on each bare face, the model on its covered copies.

_ONE_IN_UNREPAIRED = 4


class Results(NamedTuple):
    terms: dict[str, Tensor]
    bare: Tensor
    """The original's embedding of each face."""
    covered: Tensor
    """The network's, of one copy of each."""
    doubts: Tensor | None = None
    """The share of each bare face's middle that is wrongly called covered."""


def _rows(features: Tensor, rows: Tensor) -> Tensor:
    # Indexing would lose channels-last order, and every later sum of two orders is slow.
    return features.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)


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


class CopiesObjective(Objective):
    """For any network and teacher. The bare faces go through the network too."""

    def __init__(
        self, network: Network, terms: Sequence[LossTerm], segments: bool, recent: RecentFaces
    ) -> None:
        super().__init__(network, terms, segments)
        self.recent = recent

    def forward(  # type: ignore[override]
        self, faces: Tensor, bare: Tensor, covered: Tensor, teacher: Output
    ) -> Results:
        images = self._images(torch.cat([faces, bare]), None)
        output = self.network(images, self._segments, self._by_stage)
        if self.network.config.masking.places:  # Its maps are not those of the teacher's stages.
            teacher = teacher._replace(stages=())
        copies, rows = len(faces) // len(bare), torch.arange(len(bare), device=bare.device)
        whose = torch.cat([rows.repeat_interleave(copies), rows])
        suspect = self._are_covered(bare)[whose]
        return self._results(output, teacher, whose, covered, suspect, copies)

    @torch.no_grad()
    def _are_covered(self, bare: Tensor) -> Tensor:
        """The re-aligner's second opinion on faces that were given as bare."""
        if self.network.realigner is None:
            return torch.zeros(len(bare), dtype=torch.bool, device=bare.device)
        return self.network.realigner.place(self._images(bare, None)).kinds > 0

    def _results(
        self,
        output: Output,
        teacher: Output,
        whose: Tensor,
        covered: Tensor,
        suspect: Tensor,
        copies: int,
    ) -> Results:
        """`whose` gives the teacher's row for each of the output's. Bare faces' masks come last.

        On a `suspect` face, which was covered already, whatever is found counts as covered.
        The output begins with as many `copies` of each face.
        """
        count, truth = len(teacher.embedding), None
        if self._segments and (logits := output.mask_logits) is not None:
            nothing = covered.new_zeros(len(logits) - len(covered), *covered.shape[1:])
            drawn = resize_masks(torch.cat([covered, nothing]), logits.shape[-1])
            truth = drawn | ((logits[:, 0] > logits[:, 1]) & suspect[:, None, None])
        # Earlier maps hold much that is not identity.
        later = slice((len(output.stages) + 1) // 2, None)
        inputs = TermInputs(
            output.embedding,
            output.stages[later],
            torch.full_like(whose, -1),
            output.mask_logits,
            truth,
            teacher_embedding=teacher.embedding[whose],
            teacher_stages=tuple(_rows(features, whose) for features in teacher.stages[later]),
            fm_masks=output.fm_masks,
            segmentation_maps=output.segmentation_maps,
        )
        first_copies = output.embedding[: count * copies : copies]
        return Results(self._values(inputs), teacher.embedding, first_copies.detach())


class FrozenObjective(CopiesObjective):
    """For parts around a frozen backbone, which is then its own teacher.

    The pass that gives a bare face's targets also gives the finder its example of no cover. A copy
    that leaves the repairs little to do, as one in sunglasses, goes only as far as the finder.
    """

    def __init__(
        self, network: Network, terms: Sequence[LossTerm], segments: bool, recent: RecentFaces
    ) -> None:
        super().__init__(network, terms, segments, recent)
        self._places = [int(place) for place in network.masking]
        self.doubtful = DoubtfulFaces()
        quick = copy.deepcopy(network)
        fold_batch_norms(quick)
        use_quick_layers(quick)
        self._quick = (quick.backbone,)  # In a tuple, to stay out of checkpoints.

    def move_backbone(self, device: torch.device) -> None:
        self._quick[0].to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(  # type: ignore[override]
        self, faces: Tensor, bare: Tensor, covered: Tensor, doubtful: Tensor
    ) -> Results:
        """`doubtful` are more bare faces, for the finder alone."""
        [backbone], finder = self._quick, self.network.segmentation
        with torch.no_grad():
            target, maps = features_at(backbone, self._places, self._images(bare, None))
            images, moves, repairing = self.network.realign(self._images(faces, None))
        taught, spared = split_copies(covered, repairing, len(faces) // len(bare))
        embedding, logit, repaired = run_hardened(
            backbone, finder, self.network.masking, _rows(images, taught)
        )
        rows = torch.cat([taught, spared])
        whose = rows // (len(faces) // len(bare))
        suspect, mask, doubts = self._are_covered(torch.cat([bare, doubtful])), None, None
        if self._segments:
            with torch.no_grad():
                others = torch.cat([_rows(images, spared), self._images(doubtful, None)])
                read = features_up_to(backbone, self._places[0], others)
            read = torch.cat([read[: len(spared)], maps[0], read[len(spared) :]])
            spared_logit, bare_logit = finder(read)[0].tensor_split([len(spared)])
            called = finder.middle_share(bare_logit[: len(bare)].detach().sigmoid()).flatten()
            doubts, side = called * ~suspect[: len(bare)], images.shape[-1]
            logit, moves = torch.cat([logit, spared_logit]), None if moves is None else moves[rows]
            mask = torch.cat(
                [finder.mask_logits(logit, side, moves), finder.mask_logits(bare_logit, side)]
            )
        results = self._results(
            Output(embedding, mask, repaired),
            Output(target, None, tuple(maps)),
            whose[: len(taught)],
            covered[rows],
            torch.cat([suspect[whose], suspect]),
            len(taught) // len(bare),
        )
        return results._replace(doubts=doubts)
