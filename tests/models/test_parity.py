"""Other people's checkpoints give the numbers that their own code gives."""

import numpy as np
import pytest
import torch

from msml import Recognizer
from msml.models import load_model
from tests.models.helpers import PARITY, parity_recipe, write_parity_case

CASES = sorted(path.stem for path in (PARITY / "models").glob("*.json"))


def test_all_twelve_cases_are_present():
    assert len(CASES) == 12


@pytest.mark.parametrize("case", CASES)
def test_parity(case, tmp_path):
    file = write_parity_case(case, tmp_path)
    expected = np.load(PARITY / "models" / f"{case}.npz")
    grey = "lightcnn" in case
    faces = parity_recipe.images(1, 128).repeat(3, 3) if grey else parity_recipe.images(3, 112)

    model = Recognizer.load(file, device="cpu")
    unit = expected["embedding"] / np.linalg.norm(expected["embedding"], axis=1, keepdims=True)
    assert np.abs(model.embed(faces) - unit).max() <= 1e-4 * np.abs(unit).max()
    assert model.has_segmentation == ("seg_logits" in expected)

    network = load_model(file).network
    with torch.no_grad():
        output = network(network.preprocess(torch.from_numpy(faces)))
    found = {"embedding": output.embedding, "seg_logits": output.mask_logits}
    for name, values in expected.items():
        assert np.abs(found[name].numpy() - values).max() <= 1e-4 * np.abs(values).max()
    if model.has_segmentation:
        covered = torch.from_numpy(expected["seg_logits"]).softmax(1)[:, 0].numpy()
        assert np.abs(model.segment(faces) - covered).max() <= 1e-4
    file.unlink()
