"""Every setting of a training run, in the sections of its YAML file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PrivateAttr, field_validator, model_validator

from msml.config.model import ModelConfig
from msml.config.section import Section

# The settings of hardening.


class HardeningConfig(Section):
    retired = ("around",)

    enabled: bool = False
    """Harden the `--init` model: judge on held-out faces, and hand over only a better model."""
    realigner: bool = False
    """Put the ready-made re-aligner in front, and train the repairs behind it."""
    real: str | None = None
    """A folder per person, with real covered photos to be judged on."""
    covers: int = Field(default=4, ge=1, le=16)
    """Covered copies of each face in a batch, which share one pass of the original."""
    neighbour_weight: NonNegativeFloat = 0.3
    """Weight of the term that keeps a covered face's similarities to other, bare faces."""
    stranger_weight: NonNegativeFloat = 0.6
    """Weight of the term that keeps covered strangers apart."""

    @model_validator(mode="before")
    @classmethod
    def _from_stored_runs(cls, values: Any) -> Any:
        """Runs once trained their own re-aligner, for a share of their time."""
        if isinstance(values, dict) and "realigner_share" in values:
            values = dict(values)
            values["realigner"] = bool(values.pop("realigner_share"))
        return values


NonNegative = Annotated[float, Field(ge=0)]

PUBLISHED_MIX = {
    "rendered": 1.75,
    **dict.fromkeys(["rectangle", "ellipse", "polygon", "glasses", "scarf", "object", "none"], 1.0),
}


class SyntheticConfig(Section):
    kind: Literal["people", "noise"] = "noise"
    """Drawn `people`, or `noise` to measure a machine."""
    images: int = Field(default=100_000, ge=2)
    """Images in an epoch."""
    classes: int = Field(default=1000, ge=2)
    """People among them."""
    size: int = Field(default=112, ge=16, le=1024)
    """Their side in pixels."""


class DataConfig(Section):
    retired = ("skip_covered_input",)

    root: str | None = None
    """A record set, or a folder per person."""
    synthetic: SyntheticConfig | None = None
    """Made-up input, used when `root` is unset."""
    num_classes: int | None = Field(default=None, ge=2)
    """Unset, the people are counted. Any other count takes the labels as they are stored."""
    people: int | float | None = Field(default=None, gt=0)
    """Train on this many of the people, or below 1 on this share. It replaces `num_classes`."""
    people_seed: int = Field(default=0, ge=0, lt=2**32)
    """Decides who they are. `seed` has no part in that."""
    validation: list[str] | None = None
    """Pair files, looked for as given and then in `root`. Unset, every `.bin` in `root`."""
    workers: int | None = Field(default=None, ge=0, le=256)
    """For each process. Unset, up to 8 on a GPU and none on a CPU."""
    check_alignment: bool = True
    """Refuse photos that are not aligned. `--no-align` turns it off."""
    detector: str | None = None
    """`--detector`: YuNet's file, for that check."""
    skip_damaged: bool = False
    """Replace and count unreadable images."""
    skip_covered: str | None = Field(default=None, exclude=True)
    """Read from stored configs, so that they open. Training refuses it."""

    @field_validator("validation", mode="before")
    @classmethod
    def _one_file_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("people")
    @classmethod
    def _a_count_or_a_share(cls, people: float | None) -> float | None:
        if people is not None and people >= 1 and (people < 2 or people % 1):
            raise ValueError("give a whole number of 2 or more, or a share below 1, such as 0.1")
        return people


class OcclusionConfig(Section):
    enabled: bool = True
    """`--occ` or `--no-occ`."""
    mix: dict[str, NonNegative] = PUBLISHED_MIX
    """Relative weights of occluders, `none` and your `module:Class`."""
    options: dict[str, dict[str, Any]] = {}
    """Arguments for each occluder, such as `cutouts: {folder: my/pictures}`."""


class AugmentationConfig(Section):
    mirror: float = Field(default=0.5, ge=0, le=1)
    """The share of faces that are mirrored."""
    lighting: bool = True
    """A soft spot of light scales brightness by 0.7 to 1.4."""
    jitter: float = Field(default=0.0, ge=0, le=0.25)
    """The largest shift and zoom, in sides, and turn, in radians."""
    reframe: float = Field(default=0.0, ge=0, le=1)
    """The share of faces whose margins are replaced by a reflection."""
    transforms: list[str | dict[str, dict[str, Any]]] = []
    """Albumentations transforms, such as `[ToGray, {GaussianBlur: {p: 0.1}}]`."""


class HeadConfig(Section):
    kind: str = "arcface"
    """`softmax`, `arcface`, `cosface`, `sphereface`, `combined`, `curricularface`, `adacos`,
    `cadface`, `adaface` or `module:Class`. `none` trains without labels."""
    options: dict[str, Any] = {}
    """Constants other than the usual ones, such as `{s: 64, m: 0.5}`."""
    projection: int | None = Field(default=None, ge=2)
    """Width of a linear layer before the head."""
    ring_weight: NonNegative = 0.0
    """Weight of the ring loss on the embedding's length."""
    partial_fc: bool = False
    """Split the class centres across processes."""
    sample_rate: float = Field(default=1.0, gt=0, le=1)
    """The share of centres in a step. Below 1, implies `partial_fc`."""

    @field_validator("kind")
    @classmethod
    def _any_letter_case(cls, kind: str) -> str:
        return kind if ":" in kind else kind.lower()


class ConsensusConfig(Section):
    kind: Literal["consensus", "cross_entropy"] = "consensus"
    """The segmentation branch's loss: `consensus`, or `cross_entropy` by pixel."""
    weight: NonNegative = 1.0
    """Its weight."""
    alpha: NonNegative = 10.0
    """`consensus`: weight of getting each region right on average."""
    beta: NonNegative = 5.0
    """`consensus`: weight of making a region's pixels agree."""
    offset: NonNegative = 0.0
    """Added to the log-odds of covered inside the loss, for tighter masks."""


class PretrainingConfig(Section):
    length: NonNegative = 0.0
    """The branch first trains alone for this many times `train.epochs`, and is then frozen."""
    lr: NonNegative = 0.24
    """Its rate, for AdamW."""


class DistillationConfig(Section):
    retired = ("cuda_graph",)

    teacher: str = "ema"
    """`ema` (the student's moving average), `clean` (a plain model, trained first), `init`, a
    MODEL, or `none`."""
    teacher_input: str | None = None
    """What a MODEL that teaches is fed, as for `init_input`."""
    decay: float = Field(default=0.999, ge=0, lt=1)
    """The moving average's decay, reached after a warm-up."""
    embedding_weight: NonNegative = 5.0
    """Weight of 1 − cosine to the teacher's embedding."""
    stage_weight: NonNegative = 0.1
    """Weight of the squared difference between their stage outputs. Keep it low for `ema`."""

    @property
    def teacher_file(self) -> str | None:
        return None if self.teacher in ("ema", "clean", "init", "none") else self.teacher


class LossConfig(Section):
    weight: NonNegative = 1.0
    """The term's weight in the loss."""
    options: dict[str, Any] = {}
    """Arguments for its class."""


class TrainConfig(Section):
    epochs: int = Field(default=25, ge=1)
    """Length of the schedule."""
    steps: int | None = Field(default=None, ge=1)
    """The length in steps instead, over which that schedule is stretched."""
    minutes: float | None = Field(default=None, gt=0, le=1e6)
    """Keeps setting `steps` by the clock. A teacher's stage and pretraining come on top."""
    max_steps: int | None = Field(default=None, ge=0)
    """Stop and save here, leaving the schedule as it is."""
    batch_size: int = Field(default=256, ge=2)
    """Faces in each process at a time."""
    accumulate: int = Field(default=1, ge=1)
    """Batches in one step."""
    optimizer: Literal["sgd", "adam", "adamw", "soap"] = "sgd"
    """`sgd`, `adam`, `adamw`, or `soap`, which is Adam in each layer's eigenbasis."""
    lr: NonNegative = 0.1
    """The backbone's learning rate. Rates are for a total batch of 512, and scale in proportion,
    except in hardening. Unless you give it, `--init` lowers that of a recipe for new models."""
    head_lr: NonNegative | None = None
    """Unset, `lr`, or 10 × `lr` with `--init`."""
    masking_lr: NonNegative | None = None
    """Unset, `lr`, or 0.1 with `--init`."""
    segmentation_lr: NonNegative = 0.01
    """The segmentation branch's rate."""
    fit_lr_to_backbone: bool = False
    """With `--init` and Adam: lower `lr` and `masking_lr` for wide layers of small weights."""
    momentum: float = Field(default=0.9, gt=0, lt=1)
    """SGD's momentum, or Adam's first beta."""
    weight_decay: NonNegative = 5e-4
    """Applies to every trained weight."""
    clip_norm: float = Field(default=5.0, gt=0)
    """The largest gradient norm, over all branches and processes."""
    schedule: Literal["steps", "cosine", "polynomial", "exponential"] = "steps"
    """How the rates fall."""
    milestones: list[NonNegative] = [10, 16, 21]
    """`steps`: the full epochs after which the rates fall."""
    gamma: float = Field(default=0.1, gt=0, le=1)
    """The factor at each milestone, or over each epoch for `exponential`."""
    power: float = Field(default=2.0, gt=0)
    """The exponent for `polynomial`."""
    warmup_epochs: NonNegative = 0.0
    """The rates rise from zero over these."""
    segmentation_only: bool = False
    """Train the segmentation branch alone."""
    freeze_backbone: bool = False
    """Keep the backbone's weights."""
    freeze_batch_norm: bool = False
    """Keep its BN statistics."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cpu`, `cuda`, or `auto` for a GPU if there is one."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is `bfloat16` where the hardware has it, else `float16` on a GPU and `float32` on a
    CPU. A resumed run keeps its own on that kind of device."""
    compile: bool | None = None
    """Use `torch.compile`. Unset, long runs do, after 50 steps."""
    deterministic: bool = False
    """Use only kernels that give the same result each time. They may be slower."""
    log_every: int = Field(default=50, ge=1)
    """Steps between log lines."""
    validate_every: int = Field(default=8000, ge=1)
    """Steps between validations. The last step has one too."""
    checkpoint_every: int = Field(default=2000, ge=1)
    """Steps between checkpoints."""
    keep_checkpoints: int = Field(default=3, ge=1)
    """How many of the latest stay."""
    keep_best: bool = True
    """In training with a head, keep the weights that validate best. Without them, the run's folder
    stands for its last weights, as it must when the pair files are the test."""
    keep_epochs: bool = False
    """Keep each epoch's weights, as `epochs/epoch-001.safetensors` and so on."""
    timeout: float = Field(default=600.0, gt=0)
    """Seconds to wait for a silent process or worker. Validating and judging may take longer."""


@dataclass(frozen=True)
class Origin:
    """Where a config's settings came from. It has no part in comparing configs."""

    recipe: str | None = field(default=None, compare=False)
    """The shipped recipe that was named, or extended."""
    inherited: dict[str, Any] = field(default_factory=dict, compare=False)
    """The settings that the user left to it, with their values."""
    not_followed: tuple[str, ...] = field(default=(), compare=False)
    """For a config of the published trainer: each thing that a run does otherwise."""


class Config(Section):
    format_version: Literal[1] = 1
    """Of this file, and the run folder around it."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Decides every random choice, except that of `data.people`."""
    init: str | None = None
    """`--init`: a MODEL to start from. Its architecture replaces `model`'s."""
    init_input: str | None = None
    """`--model-input`: what that model is fed, such as `imagenet` or `unit,bgr`."""
    needs_init: bool = False
    """Refuse to start without `init`."""
    trusted_backbones: list[str] = []
    """`--trust`: each `module:Class`, beside the student's, that `init` or a teacher may need:
    a backbone, a segmentation branch or an FM operator."""
    data: DataConfig = DataConfig()
    occlusion: OcclusionConfig = OcclusionConfig()
    augmentation: AugmentationConfig = AugmentationConfig()
    model: ModelConfig = ModelConfig()
    head: HeadConfig = HeadConfig()
    consensus: ConsensusConfig = ConsensusConfig()
    pretraining: PretrainingConfig = PretrainingConfig()
    distillation: DistillationConfig = DistillationConfig()
    hardening: HardeningConfig = HardeningConfig()
    losses: dict[str, LossConfig] = {}
    """Loss terms of your own, such as `{mine:CentreLoss: {weight: 0.1, options: {size: 512}}}`."""
    train: TrainConfig = TrainConfig()

    _origin: Origin = PrivateAttr(default_factory=Origin)

    @property
    def origin(self) -> Origin:
        return self._origin

    def flat(self) -> dict[str, Any]:
        """Every setting by its dotted key. A section that may be unset counts as one setting."""
        return _flatten(self, "")

    def stated_keys(self) -> list[str]:
        """The settings that were not left to a shipped recipe. Without one, that is all."""
        inherited = self._origin.inherited
        return [k for k, v in self.flat().items() if k not in inherited or inherited[k] != v]

    def is_given(self, key: str) -> bool:
        """Whether the user gave this setting, and left it to neither a recipe nor its default."""
        *sections, name = key.split(".")
        is_set = name in reduce(getattr, sections, self).model_fields_set
        return is_set and key in self.stated_keys()

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """A copy with these values for the keys that are not given. They still are not."""
        taken = {key: value for key, value in defaults.items() if not self.is_given(key)}
        copy = self.changed(taken)
        copy._origin = replace(copy._origin, inherited=copy._origin.inherited | taken)
        return copy

    def changed(self, changes: Mapping[str, Any]) -> "Config":
        """A copy with other values for these dotted keys. They are not checked."""
        copy, origin = self.model_copy(deep=True), self._origin
        inherited = {key: value for key, value in origin.inherited.items() if key not in changes}
        copy._origin = replace(origin, inherited=inherited)
        for key, value in changes.items():
            *sections, name = key.split(".")
            setattr(reduce(getattr, sections, copy), name, value)
        return copy

    @model_validator(mode="after")
    def _has_something_to_learn_from(self) -> "Config":
        trained_teacher = self.distillation.teacher not in ("none", "ema", "clean")
        distils = trained_teacher and self.distillation.embedding_weight
        if self.head.kind == "none" and not distils:
            raise ValueError(
                "head.kind is none, so distillation.teacher must be init or a MODEL, "
                "with an embedding_weight above 0"
            )
        return self


def _flatten(section: Section, prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in section:
        if isinstance(type(section).model_fields[name].default, Section):
            flat |= _flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat
