"""The settings that define a network. Weight files store them to rebuild it."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from msml.config.section import Section
from msml.plugins import is_plugin


class SegmentationConfig(Section):
    enabled: bool = True
    """Off, there are no masking operators either."""
    design: str = "published"
    """`published` is an IResNet encoder under large-kernel modules; `lite` is a thin U-Net, and
    `separable` a deeper one that finds more for the same compute. `features`, for hardening, reads
    a trained backbone's own features, and brings operators of its own. `module:Class` is a branch
    of your own, to which `width`, `blocks` and `channels` do not apply."""
    options: dict[str, Any] = {}
    """Further arguments for a branch of your own."""
    width: float | None = Field(default=1.0, gt=0, le=16)
    """Multiplies the encoder's channels. `null` follows the backbone's width, from 0.25 to 1."""
    blocks: int = Field(default=2, ge=1, le=16)
    """Blocks in each encoder stage."""
    channels: int = Field(default=18, ge=2, le=512, multiple_of=2)
    """`published`: channels of the maps that go to the masking operators."""

    @field_validator("design")
    @classmethod
    def _any_letter_case(cls, design: str) -> str:
        return design if is_plugin(design) else design.lower()


class MaskingConfig(Section):
    operator: str = "published"
    """The FM operator: `published`, or your own `module:Class`, to which only `options` and
    `stages` apply."""
    options: dict[str, Any] = {}
    """Further arguments for an operator of your own."""
    stages: list[Annotated[int, Field(ge=1, le=4)]] = [1, 2, 3, 4]
    """The backbone stages that are followed by an operator."""
    sees_features: bool = True
    """Off, M comes from the segmentation map alone, for much less compute."""
    sees_map: bool = True
    """Off, M comes from the features alone."""
    kernel: Literal[1, 3] = 3
    """Side of the convolution that joins face features and segmentation map."""
    blocks: int = Field(default=2, ge=0, le=2)
    """Bottlenecks after that convolution."""
    activation: Literal["sigmoid", "tanh"] = "sigmoid"
    """Turns their output into the mask M."""
    combine: Literal["mul", "add", "sub", "div"] = "mul"
    """The operator gives Y + combine(Y, M)."""
    skip: bool = True
    """Off, it gives combine(Y, M) alone."""
    guided: bool = False
    """Also add P1(m·Y)."""
    guide_mask: Literal["conv", "invert"] = "conv"
    """m is a convolution of M, or 1 − M."""
    guide_projection: bool = True
    """P1 is two convolutions, rather than the identity."""
    identity_start: bool = False
    """Start with M = 0, which leaves a trained backbone's features as they are."""
    places: list[int] | None = Field(default=None, max_length=64)
    """`features`: the blocks that are followed by an operator. The branch reads the first. Unset,
    up to nine from a quarter of the input's side to the end, or six in a backbone of under 1 G
    multiply-accumulates."""
    width: int | None = Field(default=None, ge=4, le=512)
    """`features`: the operators' channels. Unset, as many as keep all the added parts within a
    fifth of the backbone's multiply-accumulates, but 48 at least."""

    @model_validator(mode="after")
    def _settings_agree(self) -> "MaskingConfig":
        adds_nothing = self.activation == "tanh" and self.combine != "div" and not self.guided
        if self.identity_start and not (adds_nothing and self.skip):
            raise ValueError(
                "identity_start needs activation tanh and skip, and neither div nor guided"
            )
        if not (self.sees_features or self.sees_map):
            raise ValueError("an operator needs sees_features or sees_map")
        return self


class ModelConfig(Section):
    backbone: str = "iresnet18"
    """`iresnet18`, `34`, `50`, `100` or `200`, AdaFace's `ir18`, `34`, `50` or `101`,
    `lightcnn29`, `mobilefacenet`, `timm:NAME` or `module:Class`."""
    input_size: int | None = Field(default=None, ge=16, le=1024)
    """Side to which faces are resized. Unset, the backbone's usual one."""
    width: float = Field(default=1.0, gt=0, le=16)
    """Multiplies the backbone's channels."""
    blocks: list[Annotated[int, Field(ge=1, le=128)]] | None = Field(
        default=None, min_length=4, max_length=4
    )
    """Blocks in each of the four stages. Unset, the backbone's usual ones."""
    embedding_size: int | None = Field(default=None, ge=2, le=16384)
    """Length of an embedding. Unset, the backbone's usual one."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout at the embedding layer."""
    pretrained: bool = False
    """Download a timm backbone's weights."""
    options: dict[str, Any] = {}
    """Further settings for a backbone of your own."""
    realigner: bool = False
    """Whether a re-aligner stands in front. Hardening sets this."""
    realigner_version: int = Field(default=1, ge=1, le=2)
    """Which design that is. Hardening sets this too."""
    segmentation: SegmentationConfig = SegmentationConfig()
    masking: MaskingConfig = MaskingConfig()

    @model_validator(mode="after")
    def _nothing_is_passed_over(self) -> "ModelConfig":
        design, operator = self.segmentation.design, self.masking.operator
        if design == "features" and operator != "published":
            raise ValueError(f"the design 'features' brings its own operators, and not {operator}")
        for section, name in ("segmentation", design), ("masking", operator):
            if getattr(self, section).options and not is_plugin(name):
                raise ValueError(
                    f"{section}.options are for a module:Class of your own, and not for '{name}'. "
                    f"Set model.{section}.options={{}}"
                )
        return self

    def parts_to_trust(self) -> list[str]:
        """The parts whose building imports a user's module, or makes timm fetch from a place."""
        branches = [self.segmentation.design, self.masking.operator] * self.segmentation.enabled
        names = [self.backbone, *branches]
        return [name for name in names if {":", "/"} & set(name.removeprefix("timm:"))]
