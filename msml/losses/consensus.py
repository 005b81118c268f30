"""The structure-consensus loss, which trains the segmentation branch."""

import torch
from torch import Tensor

_TINY = 1e-12
_LOG_OF_NOTHING = -1e30


def consensus_loss(
    logits: Tensor,
    covered: Tensor,
    alpha: float = 10.0,
    beta: float = 5.0,
    covered_share: Tensor | None = None,
) -> Tensor:
    """For mask `logits` (N, 2, H, W), channel 0 covered, and the true bool `covered` (N, H, W).

    Where this batch is one equal part of a larger one, pass the whole's share of covered pixels
    as `covered_share`: the mean of the parts' losses is then the whole's loss.
    """
    log_p = logits.float().log_softmax(1).flatten(2)[:, None]
    regions = torch.stack([covered, ~covered], 1).flatten(2)[:, :, None]
    # From here on, the axes are image, region and predicted class.
    areas = regions.sum(3)
    # In logarithms throughout, so that a branch that is sure and wrong still gets a gradient.
    log_q = torch.where(regions, log_p, _LOG_OF_NOTHING).logsumexp(3) - areas.clamp(min=1).log()
    misjudgement = -(log_q.diagonal(dim1=1, dim2=2) * (areas[:, :, 0] > 0)).mean(0)
    disagreement = (log_q.exp() * (areas * log_q - (regions * log_p).sum(3))).sum((0, 2))

    share = covered.float().mean() if covered_share is None else covered_share
    pixels = torch.stack([share, 1 - share]) * covered.numel()
    terms = alpha * misjudgement + beta * disagreement / (2 * pixels.clamp(min=_TINY))
    occurs = pixels > 0
    return (terms * occurs).sum() / occurs.sum()
