"""The structure-consensus loss, which trains the occlusion segmentation branch.

p is a pixel's softmax over (occluded, visible). For a class c and an image i in whose true mask
it occurs, R(i) is that class's pixels, and q(i) is the mean of p over R(i):

    term(c) = α · Σi −ln q(i)[c] / N  +  β · Σi Σ(pixel in R(i)) KL(q(i) ‖ p) / (2 · Σi |R(i)|)
    loss    = the mean of term(c) over the classes that occur in the batch

The α part classifies each region correctly on average, and the β part makes its pixels agree.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

_TINY = 1e-12
_LOG_OF_NOTHING = -1e30
_LEAST_EXPONENT = -60.0


def resize_masks(occluded: Tensor, side: int) -> Tensor:
    """Square bool masks (N, H, H), resized to (N, side, side)."""
    if occluded.shape[-1] == side:
        return occluded
    return F.interpolate(occluded[:, None].float(), (side, side), mode="bilinear")[:, 0] >= 0.5


def consensus_loss(
    logits: Tensor,
    covered: Tensor,
    alpha: float = 10.0,
    beta: float = 5.0,
    covered_share: Tensor | None = None,
) -> Tensor:
    """The structure-consensus loss of a batch, as a float32 scalar.

    Args:
        logits: The mask logits (N, 2, H, W), of which channel 0 is occluded.
        covered: The true masks, bool (N, H, W), true where occluded. Square masks of another
            size are resized.
        alpha: The weight of the cross-entropy of each region's mean prediction.
        beta: The weight of the KL divergence between that mean and the region's pixels.
        covered_share: Where this batch is one equal part of a larger one, the share of occluded
            pixels in the whole. The mean of the parts' losses is then the whole's loss.
    """
    covered = resize_masks(covered, logits.shape[-1])
    log_p = logits.float().flatten(2).log_softmax(1)
    inside = covered.flatten(1)[:, None].float()
    regions = (inside, 1 - inside)
    # From here on, the axes are image, region and predicted class.
    areas = torch.stack([region.sum(2) for region in regions], 1)
    log_q = _log_of_sums(log_p, regions) - areas.clamp(min=1).log()
    log_q_true = torch.stack([log_q[:, 0, 0], log_q[:, 1, 1]], 1)
    cross_entropy = -(log_q_true * (areas[:, :, 0] > 0)).mean(0)
    kl_divergence = (log_q.exp() * (areas * log_q - _by_region(log_p, regions))).sum((0, 2))

    share = covered.float().mean() if covered_share is None else covered_share
    pixels = torch.stack([share, 1 - share]) * covered.numel()
    terms = alpha * cross_entropy + beta * kl_divergence / (2 * pixels.clamp(min=_TINY))
    occurs = pixels > 0
    return (terms * occurs).sum() / occurs.sum()


def _by_region(values: Tensor, regions: tuple[Tensor, Tensor]) -> Tensor:
    return torch.stack([(values * region).sum(2) for region in regions], 1)


def _log_of_sums(log_p: Tensor, regions: tuple[Tensor, Tensor]) -> Tensor:
    """ln Σ p over each region, as a `logsumexp`, so that a confident error still has a gradient."""
    inside, outside = regions
    peaks = [(log_p.detach() + other * _LOG_OF_NOTHING).amax(2) for other in (outside, inside)]
    own_peak = inside * peaks[0][..., None] + outside * peaks[1][..., None]
    # An underflow would slow a CPU's exp tenfold.
    relative = (log_p - own_peak).clamp(min=_LEAST_EXPONENT).exp()
    return torch.stack(peaks, 1) + (_by_region(relative, regions) + _TINY).log()
