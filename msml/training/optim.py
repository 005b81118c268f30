"""Optimisation: the LR groups, the LR schedules, `MaxClipGradScaler` and the update."""

import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from msml.config import Config
from msml.config.run import TrainConfig
from msml.losses import PartialFC
from msml.losses.collectives import Group, summed
from msml.training.soap import Soap

REFERENCE_BATCH = 512
# What `rate_tolerance` finds, or a little less, in a trained model of the `small` recipe.
_REFERENCE_TOLERANCE = 0.005


def lr_groups(config: Config, total_batch: int) -> dict[str, float]:
    """The peak learning rate of each LR group. There is one group for each branch.

    Unless the config sets a group's own rate, these are the paper's:

        group                     from scratch    from a trained backbone
        recognition               lr              lr
        masking (FM operators)    lr              0.1
        segmentation              0.01            0.01
        head                      lr              10 × lr

    Each is stated for a total batch of 512, and is scaled in proportion to `total_batch`.
    """
    train, trained = config.train, config.init is not None
    usual_masking, usual_head = (0.1, 10 * train.lr) if trained else (train.lr, train.lr)
    rates = {
        "recognition": train.lr,
        "masking": usual_masking if train.masking_lr is None else train.masking_lr,
        "segmentation": train.segmentation_lr,
        "head": usual_head if train.head_lr is None else train.head_lr,
    }
    return {branch: rate * total_batch / REFERENCE_BATCH for branch, rate in rates.items()}


def rate_factor(config: TrainConfig, start: float, end: float) -> float:
    """The LR schedule: the factor on every peak rate, for a step from `start` to `end` epochs.

    It rises linearly over the warm-up. With t the share of the later epochs that is done, it is:

        steps          gamma ^ (milestones passed)
        exponential    gamma ^ (epochs since the warm-up)
        cosine         (1 + cos πt) / 2
        polynomial     (1 − t) ^ power
    """
    warmup = config.warmup_epochs
    rise = min(1.0, end / warmup) if warmup else 1.0
    if config.schedule == "steps":
        return rise * config.gamma ** sum(start >= milestone for milestone in config.milestones)
    if start <= warmup:
        return rise
    if config.schedule == "exponential":
        return config.gamma ** (start - warmup)
    done = (start - warmup) / (config.epochs - warmup)
    if config.schedule == "cosine":
        return (1 + math.cos(math.pi * done)) / 2
    return (1 - done) ** config.power


class MaxClipGradScaler(torch.amp.GradScaler):
    """The paper's loss scaler for float16: a `torch.amp.GradScaler` whose scale has a ceiling.

    The scale starts at the batch size, doubles after 100 steps without an overflow, halves at an
    overflow, and never passes 128 × the batch size.

    Args:
        batch_size: The number of faces in one process's batch.
        device: "cuda" or "cpu".
        enabled: False turns scaling off, as bfloat16 and float32 need none.
    """

    def __init__(self, batch_size: int, device: str = "cuda", enabled: bool = True) -> None:
        super().__init__(device, float(batch_size), growth_interval=100, enabled=enabled)
        self.max_scale = 128.0 * batch_size

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        """Adjust the scale after a step, or set it to `new_scale`, but not above the ceiling."""
        super().update(new_scale)
        if self.is_enabled() and self._scale is not None:
            self._scale.clamp_(max=self.max_scale)  # In place, to spare a wait for the device.


def rate_tolerance(backbone: nn.Module) -> float:
    """The factor, at most 1, for the rates that act on a trained backbone's features.

    Adam moves every weight by about its rate, and so a layer's output by that times √fan-in over
    the size of its weights. A rate that suits a narrow model would wreck a full-size one.
    """
    kernels = [weight.detach() for weight in backbone.parameters() if weight.ndim > 1]
    tolerance = statistics.median(float(k.std()) / k[0].numel() ** 0.5 for k in kernels)
    return min(1.0, float(f"{tolerance / _REFERENCE_TOLERANCE:.2g}"))


class Updater:
    """The update of the weights: unscale the gradients, clip them, and step unless they overflow.

    `shard` is the head under Partial FC, whose centres are split among the processes of `group`.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        scaler: MaxClipGradScaler,
        clip_norm: float,
        shard: PartialFC | None,
        group: Group,
    ) -> None:
        self.optimizer, self.scaler = optimizer, scaler
        self._clip_norm, self._shard, self._group = clip_norm, shard, group
        self._peak_rates = [group["lr"] for group in optimizer.param_groups]
        self._parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.row_state: dict[str, Tensor] = {}
        """With sampled classes, the optimiser's state for every centre and not only the step's."""
        if shard is not None and shard.sampled:
            state = self.optimizer.state[shard.weight]
            self.row_state = {
                key: torch.zeros_like(shard.centres) for key in state if key != "step"
            }

    def set_rates(self, factor: float) -> dict[str, float]:
        """Set each LR group to `factor` times its peak rate, and give the rates by name."""
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * factor
        return {group["name"]: group["lr"] for group in self.optimizer.param_groups}

    def update(self, loss: Tensor) -> Tensor:
        """Clip and apply the gradients. Gives their norm, which is not finite if they were skipped.

        All processes find the same norm, so all of them step or all of them skip.
        """
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        norm = self._norm(gradients, loss)
        finite = norm.isfinite()
        # NaN in every gradient is how a scaler learns of an overflow in another process.
        factor = torch.where(finite, (self._clip_norm / norm).clamp(max=1), torch.nan)
        torch._foreach_mul_(gradients, factor)
        with self._sampled_rows():
            if self.scaler.is_enabled():
                self.scaler.step(self.optimizer)
            elif self.optimizer.defaults.get("fused"):
                # Fused optimisers read this on the device, and skip the step without a wait.
                self.optimizer.found_inf = (~finite).float()  # type: ignore[attr-defined]
                self.optimizer.step()
            elif finite:
                self.optimizer.step()
        self.scaler.update()
        self.optimizer.zero_grad()
        return norm

    def branch_norms(self) -> dict[str, Tensor]:
        """The norm of each group's gradients, over all processes. Call it before `update`."""
        zero = self._parameters[0].new_zeros((), dtype=torch.float32)
        return {
            f"gradient_norm/{group['name']}": self._norm(
                [p.grad for p in group["params"] if p.grad is not None], zero
            )
            for group in self.optimizer.param_groups
        }

    def _norm(self, gradients: list[Tensor], loss: Tensor) -> Tensor:
        """The unscaled norm of `gradients`, counting every process's shard of the head."""
        own = None if self._shard is None else self._shard.weight.grad
        common = [gradient for gradient in gradients if gradient is not own]
        local = 0 * loss  # Lets a loss that is not finite spoil the norm.
        if len(common) < len(gradients):
            local = local + torch.linalg.vector_norm(own).square()
        scaled = (nn.utils.get_total_norm(common).square() + summed(local, self._group)).sqrt()
        return scaled / self.scaler.scale(torch.ones_like(loss))

    @contextmanager
    def _sampled_rows(self) -> Iterator[None]:
        """Around a step with sampled classes, swap their optimiser state in and out."""
        if self._shard is None or not self._shard.sampled:
            yield
            return
        state, selected = self.optimizer.state[self._shard.weight], self._shard.selected
        for key, rows in self.row_state.items():
            torch.index_select(rows, 0, selected, out=state[key])
        yield
        for key, rows in self.row_state.items():
            rows.index_copy_(0, selected, state[key])
        self._shard.write_back()


def build_optimizer(groups: list[Any], config: TrainConfig) -> torch.optim.Optimizer:
    """The optimiser for these LR groups, with its state already made.

    A resume copies into that state, and a skipped first step would leave fused SGD's uninitialised.
    """
    optimizer: torch.optim.Optimizer
    if config.optimizer == "soap":
        return Soap(groups, config.momentum, config.weight_decay)
    if config.optimizer == "sgd":
        optimizer = torch.optim.SGD(
            groups, momentum=config.momentum, weight_decay=config.weight_decay, fused=True
        )
    else:
        adam = torch.optim.Adam if config.optimizer == "adam" else torch.optim.AdamW
        betas = (config.momentum, 0.999)
        optimizer = adam(groups, betas=betas, weight_decay=config.weight_decay, fused=True)
    moments = ["momentum_buffer"] if config.optimizer == "sgd" else ["exp_avg", "exp_avg_sq"]
    for parameter in (parameter for group in groups for parameter in group["params"]):
        optimizer.state[parameter] = {key: torch.zeros_like(parameter) for key in moments}
        if config.optimizer != "sgd":
            optimizer.state[parameter]["step"] = torch.zeros((), device=parameter.device)
    return optimizer
