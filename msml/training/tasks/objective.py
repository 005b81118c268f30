"""The total loss, and the building of its terms from a config.

    loss = cross-entropy of the head                                        losses/heads.py
         + consensus.weight              × structure-consensus loss         losses/consensus.py
         + distillation.embedding_weight × KD of the embeddings             losses/distillation.py
         + distillation.stage_weight     × KD of the stage outputs          losses/distillation.py
         + head.ring_weight              × ring loss                        losses/heads.py
         + each of the user's `losses`, times its weight

The paper writes this as cross-entropy + λseg · consensus + λkd · distillation, with λseg = 1.
`Objective` computes the terms, and `Task.accumulate_gradients` adds them up.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from msml.config import Config
from msml.config.run import HeadConfig
from msml.data.samples import Batch
from msml.errors import MSMLError, choices_hint
from msml.losses import MARGINS, LossTerm, Margin, MarginHead, PartialFC, SoftmaxHead, TermInputs
from msml.losses.collectives import Group, summed
from msml.losses.consensus import resize_masks
from msml.losses.terms import (
    Consensus,
    EmbeddingDistillation,
    PixelCrossEntropy,
    Ring,
    StageDistillation,
)
from msml.models import Network
from msml.models.network import Output
from msml.plugins import is_plugin, load_plugin
from msml.training.runtime.processes import Processes

# The built-in terms, and the metrics that are logged beside them.
_TAKEN_NAMES = {
    *("cross_entropy", "consensus", "embedding_distillation", "stage_distillation", "ring"),
    *("kind", "step", "epoch", "samples", "loss", "gradient_norm", "faces_per_second"),
    *("pixel_cross_entropy", "mask", "features", "neighbours", "strangers", "recent", "doubtful"),
    *("network", "projection", "terms"),
}


class Objective(nn.Module):
    """The network and every loss term but the head's, as one module that compiles in one piece.

    `segments` says whether the terms get masks. `projection` is the width of an optional linear
    layer between the embedding and the head.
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
        """Run the network on uint8 `faces` (N, H, W, 3). Give the head's input and the terms.

        `spots` are their lighting augmentation, still to be applied, and `covered` the true masks.
        """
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


def loss_terms(config: Config, embedding_size: int, trains_segmentation: bool) -> list[LossTerm]:
    """Every term of the total loss that has a weight, except the head's."""
    terms = [
        *([consensus_term(config)] if trains_segmentation else []),
        EmbeddingDistillation(config.distillation.embedding_weight),
        StageDistillation(config.distillation.stage_weight),
        # The radius starts at the length that BN gives an embedding.
        Ring(config.head.ring_weight, radius=math.sqrt(embedding_size)),
        *own_terms(config),
    ]
    return [term for term in terms if term.weight]


def consensus_term(config: Config) -> LossTerm:
    """The term that trains the segmentation branch."""
    settings = config.consensus
    if settings.kind == "cross_entropy":
        return PixelCrossEntropy(settings.weight, settings.offset)
    return Consensus(settings.weight, settings.alpha, settings.beta, settings.offset)


def own_terms(config: Config) -> list[LossTerm]:
    """The user's own terms, from the config's `losses`. Bad names and options are refused."""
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


def build_margin(config: HeadConfig) -> Margin | None:
    """The head's margin, or None for a head that has none. Bad names and options are refused."""
    kind = config.kind
    if kind in ("softmax", "none"):
        if config.options or _is_partial(config):
            raise MSMLError(
                f"head.kind {kind} takes no head.options, head.partial_fc or head.sample_rate. "
                "Remove them, or choose a normalised head such as cosface."
            )
        return None
    if kind not in MARGINS and not is_plugin(kind):
        hint = choices_hint(kind, ["softmax", *MARGINS, "none"])
        raise MSMLError(f"head.kind '{kind}' is unknown. {hint}")
    try:
        margin = (MARGINS.get(kind) or load_plugin(kind))(**config.options)
    except (TypeError, ValueError) as error:
        raise MSMLError(f"head.options {config.options} do not fit {kind}: {error}.") from None
    if not isinstance(margin, Margin):
        raise MSMLError(f"head.kind '{kind}' must be a subclass of msml.losses.Margin.")
    return margin


def build_head(
    config: HeadConfig, embedding_size: int, num_classes: int, group: Group, total_batch: int
) -> SoftmaxHead | MarginHead | PartialFC:
    size, margin = config.projection or embedding_size, build_margin(config)
    if margin is None:
        return SoftmaxHead(size, num_classes)
    if _is_partial(config):
        return PartialFC(size, num_classes, margin, group, config.sample_rate, total_batch)
    return MarginHead(size, num_classes, margin, group)


def _is_partial(config: HeadConfig) -> bool:
    return config.partial_fc or config.sample_rate < 1


def apply_spots(faces: Tensor, spots: Tensor) -> Tensor:
    """Light faces (N, H, W, 3) by their spots, as `masks.augmentation.apply_spot` does one."""
    x, y, radius, gain = spots[:, :, None].unbind(1)
    down, across = (
        torch.exp(-0.5 * ((torch.linspace(0, 1, side, device=faces.device) - centre) / radius) ** 2)
        for side, centre in zip(faces.shape[1:3], (y, x), strict=True)
    )
    # Over whole rows, since a CPU cannot vectorise along three channels.
    factor = 1 + ((gain - 1) * down)[:, :, None] * across.repeat_interleave(3, 1)[:, None, :]
    return (faces.flatten(2) * factor).clamp(max=255).view(faces.shape)


def covered_share(batches: Sequence[Batch], network: Network, processes: Processes) -> Tensor:
    """The share of occluded pixels in a whole step, over all its batches and processes."""
    masks = [resize_masks(batch.covered, network.backbone.input.size) for batch in batches]
    covered = summed(torch.stack([mask.sum() for mask in masks]).sum(), processes.group)
    return covered / (masks[0].numel() * len(masks) * processes.size)
