"""Bare faces that the finder took for covered, kept so that it meets them again."""

import torch
from torch import Tensor, nn

_KEPT = 128
_ONE_IN = 8
# A face with more of its middle called covered probably is, and must not teach that a mask is skin.
_MOST_DOUBT = 0.4
_LARGEST_SHIFT = 4


class DoubtfulFaces(nn.Module):
    """Profiles, beards and odd hair are rare in a set, and are where a finder goes wrong."""

    faces: Tensor
    filled: Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        # Flat, since a module's 4-D buffers are reordered when it is moved.
        self._shape = (side, side, 3)
        self.register_buffer("faces", torch.zeros(_KEPT, side * side * 3, dtype=torch.uint8))
        self.register_buffer("filled", torch.zeros((), dtype=torch.long))

    def add(self, faces: Tensor, doubts: Tensor) -> None:
        """Keep the worst of a step's faces. `doubts` are their middles' shares called covered."""
        worst = doubts.where(doubts < _MOST_DOUBT, 0).topk(max(1, len(faces) // _ONE_IN)).indices
        self.faces.copy_(torch.cat([faces[worst].flatten(1), self.faces])[:_KEPT])
        self.filled.add_(len(worst)).clamp_(max=_KEPT)

    @torch.compiler.disable  # Each new shift would be compiled anew.
    def draw(self, count: int) -> Tensor:
        """uint8 faces (count, side, side, 3), mirrored and shifted at random."""
        rows = (torch.rand(count, device=self.faces.device) * self.filled).long()
        faces = self.faces[rows].unflatten(1, self._shape)
        down, across, mirror = torch.randint(2 * _LARGEST_SHIFT, (3,)).tolist()
        faces = faces.roll((down - _LARGEST_SHIFT, across - _LARGEST_SHIFT), (1, 2))
        return faces.flip(2) if mirror % 2 else faces
