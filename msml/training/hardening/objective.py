"""Hardening's forward passes: the original on each bare face, the model on its covered copies."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from msml.inference.runners.folding import fold_batch_norms
from msml.inference.runners.quick_layers import use_quick_layers
from msml.losses import LossTerm, TermInputs
from msml.models import Network
from msml.models.designs import Output, realigned
from msml.models.hardening.parts import features_at, features_up_to, run_hardened
from msml.training.hardening.doubtful import DoubtfulFaces
from msml.training.hardening.losses import RecentFaces
from msml.training.tasks.objective import Objective, resize_masks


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
        output = self.network(self._images(torch.cat([faces, bare]), None), self._segments)
        if self.network.config.masking.places:  # Its maps are not those of the teacher's stages.
            teacher = teacher._replace(stages=())
        copies, rows = len(faces) // len(bare), torch.arange(len(bare), device=bare.device)
        whose = torch.cat([rows.repeat_interleave(copies), rows])
        return self._results(output, teacher, whose, covered, self._are_covered(bare)[whose])

    @torch.no_grad()
    def _are_covered(self, bare: Tensor) -> Tensor:
        """The re-aligner's second opinion on faces that were given as bare."""
        if self.network.realigner is None:
            return torch.zeros(len(bare), dtype=torch.bool, device=bare.device)
        return self.network.realigner.place(self._images(bare, None)).kinds > 0

    def _results(
        self, output: Output, teacher: Output, whose: Tensor, covered: Tensor, suspect: Tensor
    ) -> Results:
        """`whose` gives the teacher's row for each of the output's. Bare faces' masks come last.

        On a `suspect` face, which was covered already, whatever is found counts as covered.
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
        )
        first_copies = output.embedding[: len(covered) : len(covered) // count]
        return Results(self._values(inputs), teacher.embedding, first_copies.detach())


class FrozenObjective(CopiesObjective):
    """For parts around a frozen backbone, which is then its own teacher.

    The pass that gives a bare face's targets also gives the finder its example of no cover.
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
            images, moves, _ = realigned(self.network, self._images(faces, None))
        embedding, logit, repaired = run_hardened(backbone, finder, self.network.masking, images)
        whose = torch.arange(len(faces), device=faces.device) // (len(faces) // len(bare))
        suspect, mask, doubts = self._are_covered(torch.cat([bare, doubtful])), None, None
        if self._segments:
            with torch.no_grad():
                again = features_up_to(backbone, self._places[0], self._images(doubtful, None))
            bare_logit, _ = finder(torch.cat([maps[0], again]))
            called = finder.middle_share(bare_logit[: len(bare)].detach().sigmoid()).flatten()
            doubts, side = called * ~suspect[: len(bare)], images.shape[-1]
            mask = torch.cat(
                [finder.mask_logits(logit, side, moves), finder.mask_logits(bare_logit, side)]
            )
        outputs = Output(embedding, mask, repaired), Output(target, None, tuple(maps))
        results = self._results(*outputs, whose, covered, torch.cat([suspect[whose], suspect]))
        return results._replace(doubts=doubts)
