"""The structure-consensus loss, which trains the segmentation branch."""

import torch
from torch import Tensor
from torch.nn import functional as F

_TINY = 1e-12
_LOG_OF_NOTHING = -1e30
_LEAST_EXPONENT = -60.0


def resize_masks(covered: Tensor, side: int) -> Tensor:
    if covered.shape[-1] == side:
        return covered
    return F.interpolate(covered[:, None].float(), (side, side), mode="bilinear")[:, 0] >= 0.5


def consensus_loss(
    logits: Tensor,
    covered: Tensor,
    alpha: float = 10.0,
    beta: float = 5.0,
    covered_share: Tensor | None = None,
) -> Tensor:
    """For mask `logits` (N, 2, H, W), channel 0 covered, and the true bool `covered` (N, H, W).

    Square masks of another size, as a loader gives them, are resized to the logits'.
    Where this batch is one equal part of a larger one, pass the whole's share of covered pixels
    as `covered_share`: the mean of the parts' losses is then the whole's loss.
    """
    covered = resize_masks(covered, logits.shape[-1])
    log_p = logits.float().flatten(2).log_softmax(1)
    inside = covered.flatten(1)[:, None].float()
    regions = (inside, 1 - inside)
    # From here on, the axes are image, region and predicted class.
    areas = torch.stack([region.sum(2) for region in regions], 1)
    log_q = _log_of_sums(log_p, regions) - areas.clamp(min=1).log()
    log_right = torch.stack([log_q[:, 0, 0], log_q[:, 1, 1]], 1)
    misjudgement = -(log_right * (areas[:, :, 0] > 0)).mean(0)
    disagreement = (log_q.exp() * (areas * log_q - _by_region(log_p, regions))).sum((0, 2))

    share = covered.float().mean() if covered_share is None else covered_share
    pixels = torch.stack([share, 1 - share]) * covered.numel()
    terms = alpha * misjudgement + beta * disagreement / (2 * pixels.clamp(min=_TINY))
    occurs = pixels > 0
    return (terms * occurs).sum() / occurs.sum()


def _by_region(values: Tensor, regions: tuple[Tensor, Tensor]) -> Tensor:
    return torch.stack([(values * region).sum(2) for region in regions], 1)


def _log_of_sums(log_p: Tensor, regions: tuple[Tensor, Tensor]) -> Tensor:
    """Each region's `logsumexp`, so that a branch that is sure and wrong still gets a gradient."""
    inside, outside = regions
    peaks = [(log_p.detach() + other * _LOG_OF_NOTHING).amax(2) for other in (outside, inside)]
    own_peak = inside * peaks[0][..., None] + outside * peaks[1][..., None]
    # An underflow would slow a CPU's exp tenfold.
    relative = (log_p - own_peak).clamp(min=_LEAST_EXPONENT).exp()
    return torch.stack(peaks, 1) + (_by_region(relative, regions) + _TINY).log()
