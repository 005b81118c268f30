"""Bare faces that the finder took for covered, remembered so that it meets them again."""

import numpy as np
import torch
from torch import Tensor, nn

from masks.looks import draw_look
from masks.transforms import draw_movement
from msml.data.faces import FaceSet
from msml.images import resize
from msml.training.sources import readable_faces

_KEPT = 128
_ONE_IN = 8
# A face with more of its middle called covered probably is, and must not teach that a mask is skin.
_MOST_DOUBT = 0.4
_JITTER = 0.04


class DoubtfulFaces(nn.Module):
    """Profiles, beards and odd hair are rare in a set, and are where a finder goes wrong.

    Only their places in the set are kept, so that no checkpoint holds a picture.
    """

    places: Tensor
    filled: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("places", torch.zeros(_KEPT, dtype=torch.long))
        self.register_buffer("filled", torch.zeros((), dtype=torch.long))

    def add(self, places: Tensor, doubts: Tensor) -> None:
        """Keep the worst of a step's faces. `doubts` are their middles' shares called covered."""
        worst = doubts.where(doubts < _MOST_DOUBT, 0).topk(max(1, len(places) // _ONE_IN)).indices
        self.places.copy_(torch.cat([places[worst], self.places])[:_KEPT])
        self.filled.add_(len(worst)).clamp_(max=_KEPT)

    def draw(self, faces: FaceSet, count: int, side: int) -> Tensor:
        """uint8 faces (count, side, side, 3), each moved and lit anew."""
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        chosen = self.places.cpu()[rng.integers(max(1, int(self.filled)), size=count)].tolist()
        found, shown = readable_faces(faces, chosen), np.zeros((count, side, side, 3), np.uint8)
        for row, place in enumerate(chosen):
            if place in found:
                moved = draw_movement(side, 0.5, _JITTER, rng).apply(resize(found[place], side))
                shown[row] = draw_look(side, rng).apply(moved)
        return torch.from_numpy(shown).to(self.places.device)
