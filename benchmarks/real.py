"""Where the real faces and recognisers are, which are not part of the repository."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from msml.image_files import find_images
from msml.images import read_image


class Model(NamedTuple):
    name: str
    file: str
    input: str | None


SFACE = Model("SFace", "sface.onnx", None)
MOBILEFACENET = Model("MobileFaceNet", "mobilefacenet.onnx", "imagenet")
ESPRESSIF = Model("Espressif", "espressif_mbf.onnx", None)
EDGEFACE = Model("EdgeFace-XS", "edgeface_xs.onnx", None)
HARDENED = (SFACE, ESPRESSIF, MOBILEFACENET, EDGEFACE)


class Real(NamedTuple):
    faces: Path
    models: Path

    @property
    def frontal(self) -> Path:
        return self.faces / "cfp/frontal"

    def some_faces(self, count: int) -> np.ndarray:
        """Noise or a blank face would not do: onnxruntime's PRelu takes longer on real ones."""
        files = find_images(self.frontal)
        return np.stack([read_image(file) for file in files[:: len(files) // count][:count]])
