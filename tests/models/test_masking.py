import pytest
import torch

from msml.config.model import MaskingConfig
from msml.models.fm_operator import FeatureMasking


@pytest.mark.parametrize("sees_features", [False, True])
def test_the_gate_follows_the_map_and_the_features_only_if_it_sees_them(sees_features):
    torch.manual_seed(0)
    config = MaskingConfig(sees_features=sees_features, kernel=1, blocks=0, activation="tanh")
    operator = FeatureMasking(6, 4, config)
    features, maps = torch.rand(2, 1, 6, 5, 5) + 1, torch.randn(2, 1, 4, 5, 5)

    def gate(face, found):
        return operator(features[face], maps[found])[0] / features[face]

    assert not torch.allclose(gate(0, 0), gate(0, 1), atol=1e-4)
    assert torch.allclose(gate(0, 0), gate(1, 0), atol=1e-4) != sees_features


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("sees_map", [False, True])
def test_the_ablated_operators_follow_their_formulas(skip, sees_map):
    operator = FeatureMasking(6, 4, MaskingConfig(skip=skip, sees_map=sees_map, kernel=1, blocks=0))
    features, found = torch.randn(2, 6, 5, 5), torch.randn(2, 4, 5, 5)
    seen = torch.cat([features, found], 1) if sees_map else features
    mask = torch.einsum("oi,nihw->nohw", operator.join.weight[..., 0, 0], seen).sigmoid()
    torch.testing.assert_close(operator(features, found), (skip * features + features * mask, mask))
