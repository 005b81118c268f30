"""Running a network in PyTorch: as it is, or prepared for speed."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from msml.errors import MSMLError
from msml.inference.runners.base import ByStage, Runner, choose_batch_size, export_size
from msml.inference.runners.folding import fold_batch_norms
from msml.models import Network
from msml.models.spaces import embedding_space, keep_space

LEAST_COSINE_TO_FLOAT32 = 0.999
Results = tuple[Tensor, Tensor | None]


def forward(network: Network, faces: Tensor, with_mask: bool) -> Results:
    output = network(network.preprocess(faces), with_mask)
    covered = output.mask_logits.float().softmax(1)[:, 0] if with_mask else None
    return output.embedding.float(), covered


def to_arrays(embeddings: Tensor, covered: Tensor | None) -> tuple[np.ndarray, np.ndarray | None]:
    return embeddings.cpu().numpy(), None if covered is None else covered.cpu().numpy()


def with_convolutions_in(network: Network, dtype: torch.dtype) -> Network:
    """A copy that spares autocast from converting these weights at every call."""
    network = copy.deepcopy(network)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.PReLU):
            layer.to(dtype)
    return network


class TorchRunner(Runner):
    def __init__(self, network: Network) -> None:
        self.network = network
        self.input_size = network.backbone.input.size
        self.model_input = network.backbone.model_input
        self.embedding_size = network.backbone.embedding_size
        self.has_segmentation = network.segmentation is not None
        self.sides = (export_size(self.input_size), self.input_size)
        self.is_on_cpu = self.device.type == "cpu"
        self.batch_size = choose_batch_size(self.is_on_cpu, self.input_size)

    @property
    def space(self) -> str:
        return embedding_space(self.network)

    @property
    def device(self) -> torch.device:
        return self.network.preprocess.mean.device

    @torch.no_grad()
    def by_stage(self, faces: np.ndarray) -> tuple[ByStage, ByStage]:
        network = copy.deepcopy(self.network).eval()  # A caller's own may be in training.
        images = network.preprocess(torch.from_numpy(faces).to(self.device))
        output = network(images, with_mask=False, by_stage=True)
        if not output.segmentation_maps:
            raise MSMLError(
                "This model is plain or hardened, and has no maps or FM masks by stage. "
                "A model from `msml-train --occ` has them."
            )
        maps, masks = (
            {stage: values.float().cpu().numpy() for stage, values in each.items()}
            for each in (output.segmentation_maps, output.fm_masks)
        )
        return maps, masks


class LiveRunner(TorchRunner):
    """Runs the caller's network as it is at each call, and leaves it as it was."""

    def run(self, faces: np.ndarray, with_mask: bool) -> tuple[np.ndarray, np.ndarray | None]:
        # Each layer's own mode, since a frozen backbone stays in eval mode while the rest trains.
        modes = {layer: layer.training for layer in self.network.modules()}
        self.network.eval()
        try:
            with torch.no_grad():
                batch = torch.from_numpy(faces).to(self.device)
                return to_arrays(*forward(self.network, batch, with_mask))
        finally:
            for layer, training in modes.items():
                layer.training = training


class FoldedRunner(TorchRunner):
    """Takes the network over, and runs it in float32 with BN folded and channels last."""

    def __init__(self, network: Network, device: torch.device) -> None:
        keep_space(network)
        fold_batch_norms(network)
        super().__init__(network.to(device, memory_format=torch.channels_last))  # type: ignore[call-overload]

    def run(self, faces: np.ndarray, with_mask: bool) -> tuple[np.ndarray, np.ndarray | None]:
        with torch.inference_mode():
            batch = torch.from_numpy(faces).to(self.device)
            return to_arrays(*forward(self.network, batch, with_mask))
