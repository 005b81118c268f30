"""The heads, which classify embeddings among the training set's people: plain, and Partial FC.

Calling a head on embeddings (N, D) and int64 labels (N,) gives the mean cross-entropy, in float32.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.errors import MSMLError
from msml.losses.collectives import Group, gathered, summed
from msml.losses.margins import BatchView, Margin

_ROWS_PER_DRAW = 4096
_CENTRES_AT_ONCE = 1 << 14
_HAS_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


class SoftmaxHead(nn.Module):
    """A linear classifier with a bias, on embeddings that are not normalised.

    Args:
        embedding_size: The length D of an embedding.
        num_classes: The number of people.
    """

    def __init__(self, embedding_size: int, num_classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(_draw_centres(range(num_classes), num_classes, embedding_size))
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(embeddings.device.type, enabled=False):
            return F.cross_entropy(F.linear(embeddings.float(), self.weight, self.bias), labels)

    @torch.no_grad()
    def predict(self, embeddings: Tensor) -> Tensor:
        """The likeliest class (N,) of each of the embeddings (N, D)."""
        return F.linear(embeddings.float(), self.weight, self.bias).argmax(1)


class MarginHead(nn.Module):
    """A normalised head with a margin, such as ArcFace, that holds every class centre.

    Args:
        embedding_size: The length D of an embedding.
        num_classes: The number of people.
        margin: A margin, such as `MARGINS["arcface"]()`.
        group: The process group whose samples an adaptive margin should all see.
    """

    def __init__(
        self, embedding_size: int, num_classes: int, margin: Margin, group: Group = None
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(_draw_centres(range(num_classes), num_classes, embedding_size))
        self.margin, self.group = margin, group
        margin.start(num_classes)

    def logits(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """The scaled logits (N, classes), with the margin on each row's own class."""
        with torch.autocast(embeddings.device.type, enabled=False):
            cosines = cosines_to(embeddings, self.weight)
            own = cosines.gather(1, labels[:, None])[:, 0]
            is_own = labels[:, None] == torch.arange(len(self.weight), device=labels.device)
            lengths = embeddings.detach().float().norm(dim=1)
            if self.training and self.margin.adaptive:
                all_own, all_lengths = gathered(
                    torch.stack([own.detach(), lengths], 1), self.group
                ).T
                _adapt(self.margin, all_own, all_lengths, cosines, is_own, self.group)
            own_logits = self.margin.own_by_length(own, lengths)
            return margin_logits(self.margin, cosines, own_logits, is_own)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(embeddings, labels), labels)

    def predict(self, embeddings: Tensor) -> Tensor:
        """The class (N,) of the centre nearest to each of the embeddings (N, D), with no margin."""
        return _nearest_centres(embeddings, self.weight)[1]


class PartialFC(nn.Module):
    """A margin head whose class centres are split among the processes, and may be sampled.

    The loss is the mean over all processes' samples. Keep it outside `DistributedDataParallel`.

    Args:
        embedding_size: The length D of an embedding.
        num_classes: The number of people, over all processes.
        margin: A margin, such as `MARGINS["arcface"]()`.
        group: The process group, or None for this process alone.
        sample_rate: The share of the centres that a step uses. Below 1, `weight` holds only
            those, so call `select` before each step and `write_back` after it.
        total_batch: The most labels that a step can have. At least as many centres are sampled.

    Raises:
        MSMLError: There are fewer classes than processes.
    """

    centres: Tensor
    selected: Tensor

    def __init__(
        self,
        embedding_size: int,
        num_classes: int,
        margin: Margin,
        group: Group = None,
        sample_rate: float = 1.0,
        total_batch: int = 0,
    ) -> None:
        super().__init__()
        rank, size = (0, 1) if group is None else (group.rank(), group.size())
        if num_classes < size:
            raise MSMLError(f"head.partial_fc cannot split {num_classes} classes {size} ways.")
        each, extra = divmod(num_classes, size)  # The first ranks take the remainder.
        first = rank * each + min(rank, extra)
        self.classes = range(first, first + each + (rank < extra))
        self.margin, self.group = margin, group
        margin.start(num_classes)
        centres = _draw_centres(self.classes, num_classes, embedding_size)
        # A fixed number of rows, so that choosing them needs no wait for the device.
        used = min(len(centres), max(math.ceil(sample_rate * len(centres)), total_batch))
        self.sampled = used < len(centres)
        self.register_buffer("selected", torch.arange(used), persistent=False)
        if self.sampled:
            self.register_buffer("centres", centres)
            centres = centres[:used].clone()
        self.weight = nn.Parameter(centres)

    @torch.no_grad()
    def select(self, labels: Tensor) -> None:
        """Load into `weight` the centres of all processes' `labels`, and random others."""
        rows = gathered(labels, self.group) - self.classes.start
        spare = len(self.classes)
        priority = torch.rand(spare + 1, device=labels.device)
        priority.index_fill_(0, torch.where((rows >= 0) & (rows < spare), rows, spare), 2.0)
        self.selected = priority[:spare].topk(len(self.weight), sorted=False).indices.sort().values
        torch.index_select(self.centres, 0, self.selected, out=self.weight.data)

    @torch.no_grad()
    def write_back(self) -> None:
        """Store the updated `weight` among all of this process's centres."""
        self.centres.index_copy_(0, self.selected, self.weight)

    @torch.no_grad()
    def predict(self, embeddings: Tensor) -> Tensor:
        """As `MarginHead.predict`, among all classes, sampled or not. Every process calls it."""
        centres = self.centres if self.sampled else self.weight
        cosines, rows = _nearest_centres(gathered(embeddings, self.group), centres)
        owner = gathered(cosines[None], self.group).argmax(0, keepdim=True)
        classes = gathered(rows[None] + self.classes.start, self.group).gather(0, owner)[0]
        return classes.split(len(embeddings))[0 if self.group is None else self.group.rank()]

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(embeddings.device.type, enabled=False):
            embeddings = gathered(embeddings.float(), self.group)
            cosines = cosines_to(embeddings, self.weight)
            lengths = embeddings.detach().norm(dim=1)
            rows = gathered(labels, self.group) - self.classes.start
            is_own = rows[:, None] == self.selected
            owned = is_own.any(1)
            own = torch.where(is_own, cosines, 0).sum(1)
            own = torch.where(owned, own, summed(own, self.group))
            if self.training and self.margin.adaptive:
                _adapt(self.margin, own.detach(), lengths, cosines, is_own, self.group)
            own_logits = self.margin.own_by_length(own, lengths)
            log_sum = margin_logits(self.margin, cosines, own_logits, is_own).logsumexp(1)
            whole_log_sum = gathered(log_sum.detach()[None], self.group).logsumexp(0)
            # Worth 0, with the gradient that the whole softmax's denominator has in this slice.
            share = (log_sum - whole_log_sum).exp()
            scaled_own = self.margin.s.clone() * own_logits
            return (whole_log_sum + (share - share.detach()) - scaled_own).mean()


class RingLoss(nn.Module):
    """Half the mean squared distance of the embeddings' lengths from a learned `radius`."""

    def __init__(self, radius: float) -> None:
        super().__init__()
        self.radius = nn.Parameter(torch.tensor(float(radius)))

    def forward(self, embeddings: Tensor) -> Tensor:
        return (embeddings.float().norm(dim=1) - self.radius).square().mean() / 2


def margin_logits(margin: Margin, cosines: Tensor, own_logits: Tensor, is_own: Tensor) -> Tensor:
    """Scaled logits (N, C), from the own-class logits (N,) and the rivals' cosines."""
    own_logits = own_logits[:, None]
    # A copy, because a later batch may adapt the scale before this one's backward pass.
    return margin.s.clone() * torch.where(is_own, own_logits, margin.rivals(cosines, own_logits))


@torch.no_grad()
def _adapt(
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


def cosines_to(embeddings: Tensor, centres: Tensor) -> Tensor:
    return _Cosines.apply(F.normalize(embeddings.float()), centres)


class _Cosines(torch.autograd.Function):
    """Cosines (N, C) whose backward pass makes one tensor of the centres' size, and not four."""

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


def _linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`F.linear`, by oneDNN on an x86 CPU. MKL takes two to three times as long on AMD's."""
    suits = _HAS_ONEDNN and rows.is_cpu and rows.dtype == weight.dtype == torch.float32
    if not suits or torch.compiler.is_compiling():
        return F.linear(rows, weight)
    rows, weight = rows.contiguous(), weight.contiguous()
    with torch.autocast("cpu", enabled=False):
        if len(rows) <= _CENTRES_AT_ONCE:
            return F.linear(rows.to_mkldnn(), weight).to_dense()
        # `to_dense` would copy a large result, so the rows become pixels under a 1×1 convolution.
        # Its stride skips nothing, and makes PyTorch choose oneDNN on a single thread too.
        pixels = rows[None, None].permute(0, 3, 1, 2)
        return F.conv2d(pixels, weight[:, :, None, None], stride=(2, 1))[0, :, 0].T


@torch.no_grad()
def _nearest_centres(embeddings: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each embedding's highest cosine (N,), and the row of `centres` that has it."""
    parts = [cosines_to(embeddings, part).max(1) for part in centres.split(_CENTRES_AT_ONCE)]
    cosines, part = torch.stack([each.values for each in parts]).max(0)
    rows = torch.stack([each.indices for each in parts]).gather(0, part[None])[0]
    return cosines, part * _CENTRES_AT_ONCE + rows


def _draw_centres(classes: range, num_classes: int, size: int) -> Tensor:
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
