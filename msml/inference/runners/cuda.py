"""Running a network on an NVIDIA GPU, in half precision and as replayed CUDA graphs."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from msml.inference.runners.pytorch import (
    LEAST_COSINE_TO_FLOAT32,
    FoldedRunner,
    Results,
    forward,
    to_arrays,
    with_convolutions_in,
)
from msml.models import Network

logger = logging.getLogger(__name__)

_Shape = tuple[int, int, bool]
"""Batch size, side, and whether the mask is wanted."""


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    faces: Tensor
    results: Results


class CudaRunner(FoldedRunner):
    """Runs in float16 and replays CUDA graphs. It drops either for a network that fails in it."""

    def __init__(self, network: Network, device: torch.device, exact: bool) -> None:
        super().__init__(network, device)
        self._half = None if exact else with_convolutions_in(self.network, torch.float16)
        self._half_is_checked = False
        self._can_record = True
        self._seen: set[_Shape] = set()
        self._recordings: dict[_Shape, _Recording] = {}
        # Recordings share their buffers between calls.
        self._lock = threading.Lock()

    def run(self, faces: np.ndarray, with_mask: bool) -> tuple[np.ndarray, np.ndarray | None]:
        # Recording under inference_mode would spoil the generator for later recordings outside it.
        with self._lock, torch.no_grad(), torch.cuda.device(self.device):
            batch = torch.from_numpy(faces)
            if self._half is not None and not self._half_is_checked:
                self._check_half(batch[:2].to(self.device))
            embeddings, covered = self._launch(batch, with_mask)
            if self._half is not None and not np.isfinite(embeddings).all():
                self._give_up_half("it overflows")
                return self._launch(batch, with_mask)
            return embeddings, covered

    def _launch(self, faces: Tensor, with_mask: bool) -> tuple[np.ndarray, np.ndarray | None]:
        count, side = faces.shape[:2]
        shape = (_padded(count), side, with_mask)
        # Recording pays only for a shape that comes again.
        if self._can_record and shape in self._seen and shape not in self._recordings:
            self._record(shape)
        self._seen.add(shape)
        if shape not in self._recordings:
            return to_arrays(*self._forward(faces.to(self.device), with_mask))
        graph, slots, (embeddings, covered) = self._recordings[shape]
        slots[:count].copy_(faces)
        graph.replay()
        return to_arrays(embeddings[:count], None if covered is None else covered[:count])

    def _forward(self, faces: Tensor, with_mask: bool) -> Results:
        if self._half is not None:
            # A cached cast would be freed while a recording still reads it.
            with torch.autocast("cuda", torch.float16, cache_enabled=False):
                return forward(self._half, faces, with_mask)
        return self._forward_in_float32(faces, with_mask)

    def _forward_in_float32(self, faces: Tensor, with_mask: bool) -> Results:
        with without_tf32():
            return forward(self.network, faces, with_mask)

    def _record(self, shape: _Shape) -> None:
        count, side, with_mask = shape
        faces = torch.zeros(count, side, side, 3, dtype=torch.uint8, device=self.device)
        pool = next((each.graph.pool() for each in self._recordings.values()), None)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                # cuDNN plans a new shape on first sight, which cannot be recorded.
                self._forward(faces, with_mask)
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    results = self._forward(faces, with_mask)
        except RuntimeError as error:
            logger.warning("Running without CUDA graphs: %s", str(error).splitlines()[0])
            self._can_record = False
        else:
            self._recordings[shape] = _Recording(graph, faces, results)

    def _check_half(self, faces: Tensor) -> None:
        expected, _ = self._forward_in_float32(faces, with_mask=False)
        try:
            cosine = F.cosine_similarity(self._forward(faces, with_mask=False)[0], expected).min()
        except RuntimeError as error:
            self._give_up_half(str(error).splitlines()[0])
        else:
            if not cosine >= LEAST_COSINE_TO_FLOAT32:
                self._give_up_half(f"its cosine to float32 is {cosine:.4f}")
        self._half_is_checked = True

    def _give_up_half(self, reason: str) -> None:
        logger.warning("Running in float32, since half precision fails this model: %s.", reason)
        self._half = None
        self._recordings.clear()


@contextmanager
def without_tf32() -> Iterator[None]:
    """Full float32 in convolutions and linear layers, whatever the host program has chosen."""
    # Once a program has set `fp32_precision`, PyTorch refuses even to read `allow_tf32`.
    is_new = hasattr(torch.backends.cudnn, "conv")
    name, off = ("fp32_precision", "ieee") if is_new else ("allow_tf32", False)
    owners = [
        getattr(torch.backends.cudnn, "conv", torch.backends.cudnn),
        torch.backends.cuda.matmul,
    ]
    before = [getattr(owner, name) for owner in owners]
    try:
        for owner in owners:
            setattr(owner, name, off)
        yield
    finally:
        for owner, value in zip(owners, before, strict=True):
            setattr(owner, name, value)


def _padded(count: int) -> int:
    """Few distinct batch sizes keep the recordings few: 1, 2, 4, 8, then steps of 16."""
    return 1 << (count - 1).bit_length() if count <= 8 else -(-count // 16) * 16
