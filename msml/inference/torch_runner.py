"""Running a network in PyTorch."""

import numpy as np
import torch
from torch import Tensor

from msml.inference.runner import Runner, export_size
from msml.models import Network


class LiveRunner(Runner):
    """Runs the caller's network as it is at each call, and leaves it as it was."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.input_size = network.backbone.input.size
        self.embedding_size = network.backbone.embedding_size
        self.has_segmentation = network.segmentation is not None
        self.sides = (export_size(self.input_size), self.input_size)
        self.batch_size = 64

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def run(self, faces: np.ndarray, with_mask: bool) -> tuple[np.ndarray, np.ndarray | None]:
        # Each layer's own mode, since a frozen backbone stays in eval mode while the rest trains.
        modes = {layer: layer.training for layer in self.network.modules()}
        self.network.eval()
        try:
            with torch.no_grad():
                return _to_arrays(*self._forward(torch.tensor(faces).to(self.device), with_mask))
        finally:
            for layer, training in modes.items():
                layer.training = training

    def _forward(self, faces: Tensor, with_mask: bool) -> tuple[Tensor, Tensor | None]:
        output = self.network(self.network.preprocess(faces), with_mask)
        covered = output.mask_logits.float().softmax(1)[:, 0] if with_mask else None
        return output.embedding.float(), covered


def _to_arrays(embeddings: Tensor, covered: Tensor | None) -> tuple[np.ndarray, np.ndarray | None]:
    return embeddings.cpu().numpy(), None if covered is None else covered.cpu().numpy()
