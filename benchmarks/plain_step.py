"""The baseline: the same model, losses and precision, trained with plain PyTorch."""

import copy
from typing import NamedTuple

import torch
from torch.nn import functional as F
from torch.optim.swa_utils import get_ema_multi_avg_fn

from msml.config import Config
from msml.data.samples import Batch
from msml.losses.heads import MarginHead, margin_logits
from msml.losses.terms import EmbeddingDistillation, StageDistillation
from msml.models import Network
from msml.training.batch_norm import replacing_statistics
from msml.training.runtime.acceleration import choose_precision
from msml.training.tasks.objective import Objective, apply_spots, build_head, consensus_term


class Variant(NamedTuple):
    """The defaults are a tutorial's: eager, NCHW and the default optimiser."""

    channels_last: bool = False
    fused: bool = False
    compile_mode: str | None = None


class PlainStep:
    """One training step. If compiled, the teacher, the student and the losses are one graph."""

    def __init__(self, config: Config, batch: Batch, variant: Variant) -> None:
        assert config.data.num_classes is not None
        self.device = device = batch.faces.device
        self.precision = getattr(torch, choose_precision(config.train, device, None))
        self.network = network = Network(config.model).to(device)
        if variant.channels_last:
            network.to(memory_format=torch.channels_last)
        else:
            # Preprocessing leaves pixels in NHWC order, which would make every layer channels-last.
            network.preprocess.register_forward_hook(lambda _, __, images: images.contiguous())
        with torch.no_grad(), replacing_statistics([network]):
            network(network.preprocess(apply_spots(batch.faces, batch.spots)))
        segments = config.pretraining.length == 0
        self.teacher, terms = None, [consensus_term(config)] if segments else []
        if not segments:  # As in a run, whose branch has been trained in an earlier stage.
            network.segmentation.requires_grad_(False).eval()
        if config.distillation.teacher != "none":
            self.teacher = copy.deepcopy(network).requires_grad_(False).eval()
            terms += [
                EmbeddingDistillation(config.distillation.embedding_weight),
                StageDistillation(config.distillation.stage_weight),
            ]
        self.objective = Objective(network, terms, segments)
        size = network.backbone.embedding_size
        self.head = build_head(config.head, size, config.data.num_classes, None, 0).to(device)
        self.parameters = [*network.parameters(), *self.head.parameters()]
        self.optimizer = torch.optim.SGD(
            self.parameters, 1e-3, momentum=0.9, weight_decay=5e-4, fused=variant.fused or None
        )
        self.scaler = torch.amp.GradScaler(
            device.type, 256.0, enabled=self.precision == torch.float16
        )
        self._average = get_ema_multi_avg_fn(0.999)
        self._averaged = [
            [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
            for model in filter(None, (self.teacher, network))
        ]
        self._run = self.loss
        if variant.compile_mode:
            self._run = torch.compile(self.loss, dynamic=False, mode=variant.compile_mode)

    def __call__(self, batch: Batch) -> None:
        self.scaler.scale(self._run(batch)).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.parameters, 5.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.teacher:
            self._average(*self._averaged, None)

    def loss(self, batch: Batch) -> torch.Tensor:
        with torch.autocast(self.device.type, self.precision, self.precision != torch.float32):
            target = None
            if self.teacher:
                with torch.no_grad():
                    target = self.teacher(self.teacher.preprocess(batch.clean), with_mask=False)
            features, terms = self.objective(
                batch.faces, batch.spots, batch.labels, batch.covered, None, target
            )
        loss = self._cross_entropy(features, batch.labels)
        for term in self.objective.terms:
            loss = loss + term.weight * terms[term.name]
        return loss

    def _cross_entropy(self, features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        assert isinstance(self.head, MarginHead)
        centres, margin = self.head.weight, self.head.margin
        cosines = F.linear(F.normalize(features), centres) / centres.norm(dim=1).clamp(1e-12)
        own = margin.own_by_length(cosines.gather(1, labels[:, None])[:, 0], features.norm(dim=1))
        is_own = labels[:, None] == torch.arange(len(centres), device=labels.device)
        return F.cross_entropy(margin_logits(margin, cosines, own, is_own), labels)
