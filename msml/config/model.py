"""The settings that define a network. Weight files store them to rebuild it."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from msml.config.section import Section
from msml.plugins import is_plugin


class SegmentationConfig(Section):
    enabled: bool = True
    """If this is off, the model has no segmentation branch, and so no FM operators either."""
    design: str = "published"
    """`published` is an IResNet encoder under large-kernel modules. `lite` is a thin U-Net, and
    `separable` is a deeper one that finds more for the same compute. `features` is hardening's,
    which reads the backbone's own features. `module:Class` names a branch of your own, to which
    `width`, `blocks` and `channels` do not apply."""
    options: dict[str, Any] = {}
    """These are passed as keywords to a branch of your own."""
    width: float | None = Field(default=1.0, gt=0, le=16)
    """This multiplies the encoder's channels. `null` takes the backbone's width, from 0.25 to 1."""
    blocks: int = Field(default=2, ge=1, le=16)
    """Each stage of the encoder has this many blocks."""
    channels: int = Field(default=18, ge=2, le=512, multiple_of=2)
    """In the `published` design, the maps that go to the FM operators have this many channels."""

    @field_validator("design")
    @classmethod
    def _any_letter_case(cls, design: str) -> str:
        return design if is_plugin(design) else design.lower()


class MaskingConfig(Section):
    """The FM operators, which correct features Y by a mask M made from Y and a segmentation map."""

    operator: str = "published"
    """The FM operator is `published`, which corrects a stage's features Y by a mask M, or a
    `module:Class` of your own, to which only `options` and `stages` apply."""
    options: dict[str, Any] = {}
    """These are passed as keywords to an operator of your own."""
    stages: list[Annotated[int, Field(ge=1, le=4)]] = [1, 2, 3, 4]
    """An FM operator follows each of these stages of the backbone."""
    sees_features: bool = True
    """If this is off, M is made from the segmentation map alone, for much less compute."""
    sees_map: bool = True
    """If this is off, M is made from the features alone."""
    kernel: Literal[1, 3] = 3
    """The convolution that joins the features and the segmentation map has this side."""
    blocks: int = Field(default=2, ge=0, le=2)
    """This many bottlenecks follow that convolution."""
    activation: Literal["sigmoid", "tanh"] = "sigmoid"
    """This function turns their output into the mask M."""
    combine: Literal["mul", "add", "sub", "div"] = "mul"
    """The operator gives Y + combine(Y, M)."""
    skip: bool = True
    """If this is off, the operator gives combine(Y, M) alone."""
    guided: bool = False
    """The guided operator also adds P1(m·Y), with m and P1 as the next two settings say."""
    guide_mask: Literal["conv", "invert"] = "conv"
    """With `conv`, m is a convolution of M, and with `invert` it is 1 − M."""
    guide_projection: bool = True
    """P1 is two convolutions, or the identity if this is off."""
    identity_start: bool = False
    """The operators start with M = 0, which leaves a trained backbone's features as they are."""
    places: list[int] | None = Field(default=None, max_length=64)
    """In hardening, an operator follows each of these blocks, and the branch reads the first. If
    unset, they are up to nine blocks, from the one whose maps have a quarter of the input's side to
    the last, or six in a backbone of under 1 G multiply-accumulates."""
    width: int | None = Field(default=None, ge=4, le=512)
    """In hardening, the operators have this many channels. If unset, they have as many as keep the
    added parts within a fifth of the backbone's multiply-accumulates, and 48 at least."""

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
    """The `model` section, from which `Network` is built. docs/config.md lists its settings."""

    backbone: str = "iresnet18"
    """The backbone is `iresnet18`, `34`, `50`, `100` or `200`, AdaFace's `ir18`, `34`, `50` or
    `101`, `lightcnn29`, `mobilefacenet`, `timm:NAME` or a `module:Class` of your own."""
    input_size: int | None = Field(default=None, ge=16, le=1024)
    """Faces are resized to this side in pixels. If unset, it is the backbone's usual one."""
    width: float = Field(default=1.0, gt=0, le=16)
    """This multiplies the backbone's channels."""
    blocks: list[Annotated[int, Field(ge=1, le=128)]] | None = Field(
        default=None, min_length=4, max_length=4
    )
    """The four stages have this many blocks each. If unset, they have the backbone's usual ones."""
    embedding_size: int | None = Field(default=None, ge=2, le=16384)
    """An embedding has this many numbers. If unset, it has the backbone's usual length."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """This is the dropout rate at the embedding layer."""
    pretrained: bool = False
    """A timm backbone starts from its pretrained weights, which are downloaded."""
    options: dict[str, Any] = {}
    """These are further settings for a backbone of your own."""
    realigner: bool = False
    """Hardening sets this when it puts a re-aligner in front of the model."""
    realigner_version: int = Field(default=1, ge=1, le=2)
    """Hardening sets this to the version of that re-aligner's design."""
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
