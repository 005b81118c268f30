"""The network and every loss term but the head's, as one module that compiles in one piece."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from msml.config import Config
from msml.data.samples import Batch
from msml.errors import MSMLError
from msml.losses import LossTerm, TermInputs
from msml.losses.collectives import summed
from msml.losses.consensus import resize_masks
from msml.losses.terms import Consensus, PixelCrossEntropy
from msml.models import Network
from msml.models.network import Output
from msml.plugins import is_plugin, load_plugin
from msml.training.runtime.processes import Processes

# The built-in terms, and the figures that are logged beside them.
_TAKEN_NAMES = {
    *("cross_entropy", "consensus", "embedding_distillation", "stage_distillation", "ring"),
    *("kind", "step", "epoch", "samples", "loss", "gradient_norm", "faces_per_second"),
    *("pixel_cross_entropy", "mask", "features", "neighbours", "strangers", "recent", "doubtful"),
    *("network", "projection", "terms"),
}


def apply_spots(faces: Tensor, spots: Tensor) -> Tensor:
    """`masks.augmentation.apply_spot` for a whole batch (N, H, W, 3), as floats."""
    x, y, radius, gain = spots[:, :, None].unbind(1)
    down, across = (
        torch.exp(-0.5 * ((torch.linspace(0, 1, side, device=faces.device) - centre) / radius) ** 2)
        for side, centre in zip(faces.shape[1:3], (y, x), strict=True)
    )
    # Over whole rows, since a CPU cannot vectorise along three channels.
    factor = 1 + ((gain - 1) * down)[:, :, None] * across.repeat_interleave(3, 1)[:, None, :]
    return (faces.flatten(2) * factor).clamp(max=255).view(faces.shape)


def covered_share(batches: Sequence[Batch], network: Network, processes: Processes) -> Tensor:
    """Of all the pixels of a step, in every process, at the network's size."""
    masks = [resize_masks(batch.covered, network.backbone.input.size) for batch in batches]
    covered = summed(torch.stack([mask.sum() for mask in masks]).sum(), processes.group)
    return covered / (masks[0].numel() * len(masks) * processes.size)


def consensus_term(config: Config) -> LossTerm:
    """The term that trains the segmentation branch."""
    settings = config.consensus
    if settings.kind == "cross_entropy":
        return PixelCrossEntropy(settings.weight, settings.offset)
    return Consensus(settings.weight, settings.alpha, settings.beta, settings.offset)


def own_terms(config: Config) -> list[LossTerm]:
    """The terms in `losses`. Bad names and options are refused here."""
    terms, taken = [], _TAKEN_NAMES | set(dir(nn.Module()))
    for name, settings in config.losses.items():
        kind = load_plugin(name) if is_plugin(name) else None
        if not (isinstance(kind, type) and issubclass(kind, LossTerm)):
            raise MSMLError(
                f"losses: '{name}' must be the module:Class of a subclass of msml.losses.LossTerm."
            )
        try:
            term = kind(**settings.options)
        except (TypeError, ValueError) as error:
            raise MSMLError(f"losses: {settings.options} do not fit {name}: {error}.") from None
        if not getattr(term, "name", "").isidentifier() or term.name in taken:
            raise MSMLError(f"losses: give {name} a `name` of its own, such as 'centre_loss'.")
        taken.add(term.name)
        term.weight = settings.weight
        terms.append(term)
    return terms


class Objective(nn.Module):
    """The network with its loss terms.

    `segments` says whether the terms get masks, and `projection` is the width of a head's input.
    """

    def __init__(
        self,
        network: Network,
        terms: Sequence[LossTerm],
        segments: bool,
        projection: int | None = None,
    ) -> None:
        super().__init__()
        self.network, self.terms, self._segments = network, tuple(terms), segments
        # Only a user's own terms read each stage's mask and map.
        self._by_stage = any(not type(term).__module__.startswith("msml.") for term in terms)
        self.projection: nn.Module = nn.Identity()
        if projection:
            self.projection = nn.Linear(network.backbone.embedding_size, projection, bias=False)
        for term in terms:
            self.add_module(term.name, term)

    def forward(
        self,
        faces: Tensor,
        spots: Tensor | None,
        labels: Tensor,
        covered: Tensor | None,
        share: Tensor | None,
        teacher: Output | None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The head's input, and the unweighted terms by name."""
        output = self.network(self._images(faces, spots), self._segments, self._by_stage)
        inputs = TermInputs(
            output.embedding,
            output.stages,
            labels,
            output.mask_logits,
            self._true_masks(covered),
            share,
            None if teacher is None else teacher.embedding,
            () if teacher is None else teacher.stages,
            output.fm_masks,
            output.segmentation_maps,
        )
        values = self._values(inputs)
        with torch.autocast(faces.device.type, enabled=False):
            return self.projection(output.embedding.float()), values

    def _images(self, faces: Tensor, spots: Tensor | None) -> Tensor:
        # Resized before the lighting, which then has fewer pixels to light.
        faces = self.network.preprocess.resize(faces.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return self.network.preprocess(faces if spots is None else apply_spots(faces, spots))

    def _true_masks(self, covered: Tensor | None) -> Tensor | None:
        if covered is None or not self._segments:
            return None
        return resize_masks(covered, self.network.backbone.input.size)

    def _values(self, inputs: TermInputs) -> dict[str, Tensor]:
        values = {term.name: term(inputs) for term in self.terms}
        return {name: value for name, value in values.items() if value is not None}


class MaskObjective(Objective):
    """The objective of the segmentation branch alone."""

    def forward(  # type: ignore[override]
        self, faces: Tensor, spots: Tensor | None, labels: Tensor, covered: Tensor, share: Tensor
    ) -> dict[str, Tensor]:
        _, logits = self.network.segment(self._images(faces, spots))
        return self._values(TermInputs(None, (), labels, logits, self._true_masks(covered), share))
