"""What training still calls. `open_model` has settled the pixel scaling by then."""

from msml.models.files.opening import OpenedModel


def settle_scaling(model: OpenedModel, faces: object) -> OpenedModel:
    return model
