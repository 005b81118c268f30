"""Running a network in PyTorch: as it is, folded for speed, or in bfloat16."""

import copy
import logging
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import masks
from msml.errors import MSMLError
from msml.inference.runners.base import ByStage, Runner, choose_batch_size, export_size
from msml.inference.runners.folding import fold_batch_norms, use_quick_layers
from msml.models import Network
from msml.models.files.opened import OpenedModel
from msml.models.layers import in_float32
from msml.models.weights import embedding_space, keep_space

logger = logging.getLogger(__name__)

LEAST_COSINE_TO_FLOAT32 = 0.999
Results = tuple[Tensor, Tensor | None]
_FACES_TO_CHECK = 8
# The first filters subtract nearly equal pixels. In real recognisers, rounding them causes most of
# the error on a flat cover. They stay in float32 as long as they are small, and so cheap.
_EXACT_CONVOLUTIONS = 3
_LARGEST_EXACT_FILTER = 64


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device if it is here; without a name, the GPU if there is one."""
    if name is None or name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    present = ["cpu"]
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        present.append("mps")
    if str(name).lower() not in present:
        raise MSMLError(f"There is no device '{name}' here. Choose from: {', '.join(present)}.")
    return torch.device(str(name).lower())


def cpu_has_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions, without which bfloat16 is many times slower."""
    return torch.cpu._is_avx512_bf16_supported()


def forward(network: Network, faces: Tensor, with_mask: bool) -> Results:
    """`Runner.run` on tensors: uint8 faces to embeddings and, perhaps, occlusion masks."""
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


class _TorchRunner(Runner):
    """Runs a network in float32, on the device where it lies."""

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


class LiveRunner(_TorchRunner):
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


class FoldedRunner(_TorchRunner):
    """Takes the network over, and runs it in float32 with BN folded and channels last."""

    def __init__(self, network: Network, device: torch.device) -> None:
        keep_space(network)
        fold_batch_norms(network)
        super().__init__(network.to(device, memory_format=torch.channels_last))  # type: ignore[call-overload]

    def run(self, faces: np.ndarray, with_mask: bool) -> tuple[np.ndarray, np.ndarray | None]:
        with torch.inference_mode():
            batch = torch.from_numpy(faces).to(self.device)
            return to_arrays(*forward(self.network, batch, with_mask))


def in_bfloat16(exact: Runner, model: OpenedModel) -> Runner:
    """A faster runner for the same `model`, or else `exact` and a line that says why."""
    if not cpu_has_bfloat16():
        logger.warning("Running in float32, since this CPU has no bfloat16.")
        return exact
    if isinstance(exact, FoldedRunner):
        return _Bfloat16Runner(exact, exact)
    try:
        network = model.network()
    except MSMLError as error:
        logger.warning("Running in float32, since bfloat16 needs PyTorch. %s", error)
        return exact
    return _Bfloat16Runner(exact, FoldedRunner(network, torch.device("cpu")))


def _in_float32(layer: nn.Module, features: Tensor) -> Tensor:
    with in_float32(features):
        return layer(features.float())


def _bfloat16_copy(network: Network) -> Network:
    """A copy with its convolutions in bfloat16, except for the first few."""
    reduced = with_convolutions_in(network, torch.bfloat16)
    use_quick_layers(reduced)
    convolutions = 0
    for name, exact in network.backbone.named_modules():
        if isinstance(exact, nn.Conv2d):
            convolutions += 1
            is_small = exact.weight[0].numel() <= _LARGEST_EXACT_FILTER
            if convolutions > _EXACT_CONVOLUTIONS or not is_small:
                break
        if type(exact) in (nn.Conv2d, nn.PReLU):
            reduced.backbone.get_submodule(name).forward = partial(_in_float32, exact)
    return reduced


class _Bfloat16Runner(Runner):
    """Checks its first faces against `exact`, and hands over to that if they differ."""

    def __init__(self, exact: Runner, folded: FoldedRunner) -> None:
        self._exact = exact
        self.by_stage = exact.by_stage  # type: ignore[method-assign]
        self._network = _bfloat16_copy(folded.network)
        self._left_to_check, self._has_failed = _FACES_TO_CHECK, False
        self.input_size, self.sides = exact.input_size, exact.sides
        self.embedding_size, self.has_segmentation = exact.embedding_size, exact.has_segmentation
        self.batch_size, self.model_input = folded.batch_size, exact.model_input

    @property
    def space(self) -> str:
        return self._exact.space

    def run(self, faces: np.ndarray, with_mask: bool) -> tuple[np.ndarray, np.ndarray | None]:
        try:
            if self._left_to_check > 0 and not self._has_failed:
                self._check(faces[: self._left_to_check])
            if not self._has_failed:
                return to_arrays(*self._forward(faces, with_mask))
        except RuntimeError as error:
            self._give_up(str(error).splitlines()[0])
        return self._exact.run(faces, with_mask)

    def _forward(self, faces: np.ndarray, with_mask: bool) -> Results:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            return forward(self._network, torch.from_numpy(faces), with_mask)

    def _check(self, faces: np.ndarray) -> None:
        # A covered face loses several times as much as a bare one, and may come later.
        block, rng = masks.occluder("block", share=0.3), np.random.default_rng(0)
        both = np.stack([*faces, *(block(face, rng)[0] for face in faces)])
        expected = torch.from_numpy(self._exact.run(both, with_mask=False)[0])
        cosine = F.cosine_similarity(self._forward(both, with_mask=False)[0], expected).min()
        if not cosine >= LEAST_COSINE_TO_FLOAT32:
            self._give_up(f"its cosine to float32 is {cosine:.5f}")
        self._left_to_check -= len(faces)

    def _give_up(self, reason: str) -> None:
        logger.warning("Running in float32, since bfloat16 fails this model: %s.", reason)
        self._has_failed = True
