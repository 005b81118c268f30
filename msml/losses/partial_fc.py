"""Partial FC: each process owns a slice of the class centres, and may use a sample of it."""

import math

import torch
from torch import Tensor, nn

from msml.errors import MSMLError
from msml.losses.collectives import Group, gathered, summed
from msml.losses.heads import adapt, cosines_to, draw_centres, margin_logits, nearest_centres
from msml.losses.margins import Margin


def class_slice(num_classes: int, rank: int, size: int) -> range:
    """The classes that `rank` owns. The first ranks take the remainder."""
    each, extra = divmod(num_classes, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


class PartialFC(nn.Module):
    """A margin head whose loss is the mean over all of `group`'s samples.

    Keep it outside `DistributedDataParallel`. With `sample_rate` below 1, `weight` holds only the
    step's centres: call `select` before a step and `write_back` after it. `total_batch` is the
    most labels that a step can have, all of whose classes must fit in the sample.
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
        self.classes = class_slice(num_classes, rank, size)
        self.margin = margin
        self.group = group
        margin.start(num_classes)
        centres = draw_centres(self.classes, num_classes, embedding_size)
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
        self.centres.index_copy_(0, self.selected, self.weight)

    @torch.no_grad()
    def predict(self, embeddings: Tensor) -> Tensor:
        """As `MarginHead.predict`, among all classes, sampled or not. Every process calls it."""
        centres = self.centres if self.sampled else self.weight
        cosines, rows = nearest_centres(gathered(embeddings, self.group), centres)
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
                adapt(self.margin, own.detach(), lengths, cosines, is_own, self.group)
            own_logits = self.margin.own_by_length(own, lengths)
            log_sum = margin_logits(self.margin, cosines, own_logits, is_own).logsumexp(1)
            whole_log_sum = gathered(log_sum.detach()[None], self.group).logsumexp(0)
            # Worth 0, with the gradient that the whole softmax's denominator has in this slice.
            share = (log_sum - whole_log_sum).exp()
            scaled_own = self.margin.s.clone() * own_logits
            return (whole_log_sum + (share - share.detach()) - scaled_own).mean()
