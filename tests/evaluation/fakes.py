"""A model whose answers can be worked out by hand, and people for it to recognise."""

import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from masks import TEMPLATE
from msml.config import ModelConfig
from msml.data.pairs import PairSet
from msml.evaluation import evaluate_models
from msml.images import resize, write_image
from msml.models import Network
from msml.models.weights import save_weights

SIDE = 32


class PixelModel:
    """Embeds a face as its own thumbnail, and takes pure black for cover."""

    def __init__(self, has_segmentation=True, threshold=None):
        self.has_segmentation = has_segmentation
        self.threshold = threshold
        self.seen = []

    def embed(self, faces, flip=False, normalize=True):
        self.seen.extend(faces)
        return np.stack([pixel_embedding(face, flip, normalize) for face in faces])

    def segment(self, faces):
        assert self.has_segmentation
        return np.stack([(face == 0).all(axis=2) for face in faces]).astype(np.float32)


def pixel_embedding(face, flip=True, normalize=True):
    small = resize(face, 8).astype(np.float32) - 128
    vector = (small + small[:, ::-1] if flip else small).ravel()
    return vector / np.linalg.norm(vector) if normalize else vector


def portrait(person, take, side=SIDE, noise=45):
    """Never pure black, so that a black block is the only cover."""
    looks = np.random.default_rng(person).normal(128, 35, (4, 4, 3))
    day = np.random.default_rng([person, take]).normal(0, noise, (4, 4, 3))
    return resize((looks + day).clip(5, 250).astype(np.uint8), side)


def png(image):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG")
    return buffer.getvalue()


def pair_images(count):
    """Alternately same and different; each person's first picture occurs twice."""
    images = []
    for pair in range(count):
        person = pair // 2
        images += [portrait(person, 0), portrait(person + 1000 * (pair % 2), 1)]
    return [png(image) for image in images], np.arange(count) % 2 == 0


def make_pairs(count=40):
    return PairSet("made-up", Path("made-up.bin"), *pair_images(count))


def write_people(folder, people, takes):
    for person in people:
        for take in takes:
            write_image(folder / f"person{person}" / f"{take}.png", portrait(person, take))
    return folder


def score(models=None, **options):
    """The JSON objects of `evaluate_models`, by default for one `PixelModel`."""
    return evaluate_models(models or {"model": PixelModel()}, **options).results


def save_tiny_model(path, segmentation=True, threshold=None, embedding_size=16):
    config = {
        "input_size": SIDE,
        "width": 0.125,
        "blocks": [1, 1, 1, 1],
        "embedding_size": embedding_size,
        "segmentation": {"enabled": segmentation, "width": 0.125, "blocks": 1},
    }
    torch.manual_seed(0)
    save_weights(path, Network(ModelConfig.model_validate(config)), threshold=threshold)
    return str(path)


def write_ijb(root, prefix="ijbc"):
    """Eight templates of four people. Returns (face, template, medium, score) rows, and pairs."""
    rng, rows, faces, points = np.random.default_rng(0), [], [], []
    for number in range(48):
        person, template = number % 4, 100 + 7 * (number % 8)
        face, medium, score = portrait(person, number, 112, 120), rng.integers(3), rng.random()
        top, left = rng.integers(0, 20, 2)
        write_image(
            root / "loose_crop" / f"{number}.png", np.pad(face, ((top, 9), (left, 9), (0, 0)))
        )
        rows.append((face, template, medium, score))
        faces.append(f"{number}.png {template} {medium}")
        landmarks = " ".join(map(str, (TEMPLATE + np.array([left, top])).ravel()))
        points.append(f"{number}.png {landmarks} {score}")
    pairs = [(100 + 7 * a, 100 + 7 * b, int(a % 4 == b % 4)) for a in range(8) for b in range(a)]
    lists = {
        "face_tid_mid": faces,
        "name_5pts_score": points,
        "template_pair_label": [" ".join(map(str, pair)) for pair in pairs],
    }
    (root / "meta").mkdir()
    for name, lines in lists.items():
        (root / "meta" / f"{prefix}_{name}.txt").write_text("\n".join(lines) + "\n")
    return rows, pairs
