"""Classification heads: embeddings and labels in, mean cross-entropy out, all in float32."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.losses.collectives import Group, gathered, summed
from msml.losses.margins import BatchView, Margin

_ROWS_PER_DRAW = 4096
_CENTRES_AT_ONCE = 1 << 14
_HAS_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def draw_centres(classes: range, num_classes: int, size: int) -> Tensor:
    """Xavier-uniform rows for `classes`, the same however the classes are split up."""
    seed = int(torch.randint(2**31, ()))
    bound = math.sqrt(6 / (num_classes + size))
    centres = torch.empty(len(classes), size)
    first = classes.start - classes.start % _ROWS_PER_DRAW
    for start in range(first, classes.stop, _ROWS_PER_DRAW):
        generator = torch.Generator().manual_seed(seed + start)
        rows = torch.empty(_ROWS_PER_DRAW, size).uniform_(-bound, bound, generator=generator)
        low, high = max(start, classes.start), min(start + _ROWS_PER_DRAW, classes.stop)
        centres[low - classes.start : high - classes.start] = rows[low - start : high - start]
    return centres


def _linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`F.linear`, by oneDNN on an x86 CPU. MKL takes two to three times as long on AMD's."""
    suits = _HAS_ONEDNN and rows.is_cpu and rows.dtype == weight.dtype == torch.float32
    if not suits or torch.compiler.is_compiling():  # The compiler wants constant weights for it.
        return F.linear(rows, weight)
    rows, weight = rows.contiguous(), weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")


class _Cosines(torch.autograd.Function):
    """Makes one tensor of the centres' size, their gradient. Autograd would make four."""

    @staticmethod
    def forward(ctx: Any, units: Tensor, centres: Tensor) -> Tensor:
        lengths = centres.norm(dim=1).clamp(1e-12)
        cosines = _linear(units, centres).div_(lengths)
        ctx.save_for_backward(units, centres, lengths, cosines)
        return cosines

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        units, centres, lengths, cosines = ctx.saved_tensors
        gradient = gradient / lengths
        # A centre's length changes no cosine, so its gradient loses the part along it.
        along = (gradient * cosines).sum(0) / lengths
        return gradient @ centres, _linear(gradient.T, units.T).addcmul_(centres, -along[:, None])


def cosines_to(embeddings: Tensor, centres: Tensor) -> Tensor:
    return _Cosines.apply(F.normalize(embeddings.float()), centres)


@torch.no_grad()
def nearest_centres(embeddings: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each embedding's highest cosine (N,), and the row of `centres` that has it."""
    parts = [cosines_to(embeddings, part).max(1) for part in centres.split(_CENTRES_AT_ONCE)]
    cosines, part = torch.stack([each.values for each in parts]).max(0)
    rows = torch.stack([each.indices for each in parts]).gather(0, part[None])[0]
    return cosines, part * _CENTRES_AT_ONCE + rows


class SoftmaxHead(nn.Module):
    def __init__(self, embedding_size: int, num_classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(draw_centres(range(num_classes), num_classes, embedding_size))
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(embeddings.device.type, enabled=False):
            return F.cross_entropy(F.linear(embeddings.float(), self.weight, self.bias), labels)

    @torch.no_grad()
    def predict(self, embeddings: Tensor) -> Tensor:
        """The likeliest class (N,) of each of the embeddings (N, D)."""
        return F.linear(embeddings.float(), self.weight, self.bias).argmax(1)


class MarginHead(nn.Module):
    """Holds every class centre. `group` lets an adaptive margin see all processes' samples."""

    def __init__(
        self, embedding_size: int, num_classes: int, margin: Margin, group: Group = None
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(draw_centres(range(num_classes), num_classes, embedding_size))
        self.margin = margin
        self.group = group
        margin.start(num_classes)

    def logits(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """(N, classes), with the margin on each row's own class."""
        with torch.autocast(embeddings.device.type, enabled=False):
            cosines = cosines_to(embeddings, self.weight)
            own = cosines.gather(1, labels[:, None])[:, 0]
            is_own = labels[:, None] == torch.arange(len(self.weight), device=labels.device)
            lengths = embeddings.detach().float().norm(dim=1)
            if self.training and self.margin.adaptive:
                all_own, all_lengths = gathered(
                    torch.stack([own.detach(), lengths], 1), self.group
                ).T
                adapt(self.margin, all_own, all_lengths, cosines, is_own, self.group)
            own_logits = self.margin.own_by_length(own, lengths)
            return margin_logits(self.margin, cosines, own_logits, is_own)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(embeddings, labels), labels)

    def predict(self, embeddings: Tensor) -> Tensor:
        """The class (N,) of the centre nearest to each of the embeddings (N, D), with no margin."""
        return nearest_centres(embeddings, self.weight)[1]


def margin_logits(margin: Margin, cosines: Tensor, own_logits: Tensor, is_own: Tensor) -> Tensor:
    """Scaled logits (N, C), from the own-class logits (N,) and the rivals' cosines."""
    own_logits = own_logits[:, None]
    # A copy, because a later batch may adapt the scale before this one's backward pass.
    return margin.s.clone() * torch.where(is_own, own_logits, margin.rivals(cosines, own_logits))


@torch.no_grad()
def adapt(
    margin: Margin,
    all_own: Tensor,
    all_lengths: Tensor,
    cosines: Tensor,
    is_own: Tensor,
    group: Group,
) -> None:
    """Show `margin` the whole batch, of whose `cosines` each process holds some rows or columns."""

    def rival_sum(scale: Tensor) -> Tensor:
        return summed((scale * cosines).exp().masked_fill(is_own, 0).sum(), group) / len(all_own)

    margin.adapt(BatchView(all_own, rival_sum, all_lengths))


class RingLoss(nn.Module):
    """Half the mean squared distance of the embeddings' lengths from a learned radius."""

    def __init__(self, radius: float) -> None:
        super().__init__()
        self.radius = nn.Parameter(torch.tensor(float(radius)))

    def forward(self, embeddings: Tensor) -> Tensor:
        return (embeddings.float().norm(dim=1) - self.radius).square().mean() / 2
