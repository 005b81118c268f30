"""Every setting of a training run, in the sections of its YAML file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PrivateAttr, field_validator, model_validator

from msml.config.model import ModelConfig
from msml.config.section import Section

PUBLISHED_MIX = {
    "rendered": 1.75,
    **dict.fromkeys(["rectangle", "ellipse", "polygon", "glasses", "scarf", "object", "none"], 1.0),
}


class HardeningConfig(Section):
    retired = ("around",)

    enabled: bool = False
    """The run hardens the `--init` model, and keeps the result only if it scores better."""
    realigner: bool = False
    """The ready-made re-aligner is put in front, and the repairs train behind it."""
    real: str | None = None
    """The result is also scored on these real occluded photos, in a folder per person."""
    covers: int = Field(default=4, ge=1, le=16)
    """A batch has this many occluded copies of each face, which share one pass of the original."""
    neighbour_weight: NonNegativeFloat = 0.3
    """This weights the term that keeps an occluded face's similarities to other, clean faces."""
    stranger_weight: NonNegativeFloat = 0.6
    """This weights the term that keeps occluded impostors apart."""

    @model_validator(mode="before")
    @classmethod
    def _from_stored_runs(cls, values: Any) -> Any:
        """Runs once trained their own re-aligner, for a share of their time."""
        if isinstance(values, dict) and "realigner_share" in values:
            values = dict(values)
            values["realigner"] = bool(values.pop("realigner_share"))
        return values


class SyntheticConfig(Section):
    kind: Literal["people", "noise"] = "noise"
    """The images are drawn `people`, or `noise` for measuring a machine's speed."""
    images: int = Field(default=100_000, ge=2)
    """An epoch has this many images."""
    classes: int = Field(default=1000, ge=2)
    """The images are of this many people."""
    size: int = Field(default=112, ge=16, le=1024)
    """Each image has this side in pixels."""


class DataConfig(Section):
    retired = ("skip_covered_input",)

    root: str | None = None
    """The training set is this record set, or this folder with a folder per person."""
    synthetic: SyntheticConfig | None = None
    """If `root` is unset, the run trains on the synthetic images that this section describes."""
    num_classes: int | None = Field(default=None, ge=2)
    """If unset, the people are counted. Any other count takes the labels as they are stored."""
    people: int | float | None = Field(default=None, gt=0)
    """The run trains on only this many people, or below 1 this share, and ignores `num_classes`."""
    people_seed: int = Field(default=0, ge=0, lt=2**32)
    """This seed chooses those people, and `seed` does not."""
    validation: list[str] | None = None
    """These pair files are sought as given, then in `root`. If unset, they are its `.bin` files."""
    workers: int | None = Field(default=None, ge=0, le=256)
    """Each process has this many loader workers. If unset, a GPU gets up to 8 and a CPU none."""
    check_alignment: bool = True
    """Photos that are not aligned are refused. `--no-align` turns this off."""
    detector: str | None = None
    """That check uses this YuNet file, which `--detector` also sets."""
    skip_damaged: bool = False
    """An unreadable image is replaced and counted, instead of ending the run."""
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
    """The training faces are occluded. `--occ` and `--no-occ` set this."""
    mix: dict[str, NonNegativeFloat] = PUBLISHED_MIX
    """Each occluder, `none` or your own `module:Class` is drawn with this relative weight."""
    options: dict[str, dict[str, Any]] = {}
    """These are each occluder's arguments, such as `cutouts: {folder: my/pictures}`."""


class AugmentationConfig(Section):
    mirror: float = Field(default=0.5, ge=0, le=1)
    """This share of the faces is mirrored."""
    lighting: bool = True
    """A soft spot of light scales brightness by 0.7 to 1.4."""
    jitter: float = Field(default=0.0, ge=0, le=0.25)
    """Faces are shifted and zoomed by up to this share of a side, and turned by as many radians."""
    reframe: float = Field(default=0.0, ge=0, le=1)
    """This share of the faces has its margins replaced by a reflection."""
    transforms: list[str | dict[str, dict[str, Any]]] = []
    """These Albumentations transforms are applied, as in `[ToGray, {GaussianBlur: {p: 0.1}}]`."""


class HeadConfig(Section):
    kind: str = "arcface"
    """The head is `softmax`, `arcface`, `cosface`, `sphereface`, `combined`, `curricularface`,
    `adacos`, `cadface`, `adaface` or your own `module:Class`. `none` trains without labels."""
    options: dict[str, Any] = {}
    """These replace the margin's usual constants, as in `{s: 64, m: 0.5}`."""
    projection: int | None = Field(default=None, ge=2)
    """If set, a linear layer of this width comes between the embedding and the head."""
    ring_weight: NonNegativeFloat = 0.0
    """This weights the ring loss, which draws the embeddings' lengths to a learned radius."""
    partial_fc: bool = False
    """Partial FC splits the class centres among the processes."""
    sample_rate: float = Field(default=1.0, gt=0, le=1)
    """A step uses this share of the class centres. A value below 1 implies `partial_fc`."""

    @field_validator("kind")
    @classmethod
    def _any_letter_case(cls, kind: str) -> str:
        return kind if ":" in kind else kind.lower()


class ConsensusConfig(Section):
    kind: Literal["consensus", "cross_entropy"] = "consensus"
    """The segmentation branch learns by the `consensus` loss, or by `cross_entropy` per pixel."""
    weight: NonNegativeFloat = 1.0
    """This weights that loss in the total. It is the paper's λseg."""
    alpha: NonNegativeFloat = 10.0
    """In the consensus loss, α weights classifying each region correctly on average."""
    beta: NonNegativeFloat = 5.0
    """In the consensus loss, β weights making a region's pixels agree."""
    offset: NonNegativeFloat = 0.0
    """This is added to the log-odds of occlusion inside the loss, which gives tighter masks."""


class PretrainingConfig(Section):
    length: NonNegativeFloat = 0.0
    """The segmentation branch first trains alone for this many times `train.epochs`, and is then
    frozen."""
    lr: NonNegativeFloat = 0.24
    """It does so with AdamW, at this learning rate."""


class DistillationConfig(Section):
    retired = ("cuda_graph",)

    teacher: str = "ema"
    """The teacher for KD is `ema` (the student's moving average), `clean` (a plain model that is
    trained first), `init` (the `--init` model), the path of a model, or `none`."""
    teacher_input: str | None = None
    """This says how a teacher's pixels are scaled, as `init_input` does for the `--init` model."""
    decay: float = Field(default=0.999, ge=0, lt=1)
    """The EMA reaches this decay after a warm-up."""
    embedding_weight: NonNegativeFloat = 5.0
    """This weights 1 − cosine between the student's and the teacher's embeddings."""
    stage_weight: NonNegativeFloat = 0.1
    """This weights the mean squared error between their stage outputs. Keep it low for `ema`."""

    @property
    def teacher_file(self) -> str | None:
        return None if self.teacher in ("ema", "clean", "init", "none") else self.teacher


class LossConfig(Section):
    weight: NonNegativeFloat = 1.0
    """This weights the term in the total loss."""
    options: dict[str, Any] = {}
    """These are passed to its class as keywords."""


class TrainConfig(Section):
    epochs: int = Field(default=25, ge=1)
    """The schedule lasts this many epochs."""
    steps: int | None = Field(default=None, ge=1)
    """If set, that schedule is stretched or shrunk to last this many steps."""
    minutes: float | None = Field(default=None, gt=0, le=1e6)
    """If set, `steps` is adjusted so that the model's own stage lasts this many minutes."""
    max_steps: int | None = Field(default=None, ge=0)
    """The run stops and saves at this step, and its schedule stays as it is."""
    batch_size: int = Field(default=256, ge=2)
    """Each process takes this many faces at a time."""
    accumulate: int = Field(default=1, ge=1)
    """A step adds up the gradients of this many batches."""
    optimizer: Literal["sgd", "adam", "adamw", "soap"] = "sgd"
    """The optimiser is `sgd`, `adam`, `adamw` or `soap`, which is Adam in a layer's eigenbasis."""
    lr: NonNegativeFloat = 0.1
    """This is the backbone's learning rate. Rates are for a total batch of 512, and scale in
    proportion to it, except in hardening. `--init` lowers it in a from-scratch recipe."""
    head_lr: NonNegativeFloat | None = None
    """This is the head's rate. If unset, it is `lr`, or 10 × `lr` with `--init`."""
    masking_lr: NonNegativeFloat | None = None
    """This is the FM operators' rate. If unset, it is `lr`, or 0.1 with `--init`."""
    segmentation_lr: NonNegativeFloat = 0.01
    """This is the segmentation branch's rate."""
    fit_lr_to_backbone: bool = False
    """For `--init` with Adam, this lowers `lr` and `masking_lr` if the layers are wide and their
    weights small."""
    momentum: float = Field(default=0.9, gt=0, lt=1)
    """This is SGD's momentum, or Adam's first beta."""
    weight_decay: NonNegativeFloat = 5e-4
    """This decay applies to every trained weight."""
    clip_norm: float = Field(default=5.0, gt=0)
    """Gradients are clipped to this norm, taken over all branches and processes."""
    schedule: Literal["steps", "cosine", "polynomial", "exponential"] = "steps"
    """The learning rates fall by this schedule."""
    milestones: list[NonNegativeFloat] = [10, 16, 21]
    """Under `steps`, the rates fall after each of these numbers of epochs."""
    gamma: float = Field(default=0.1, gt=0, le=1)
    """The rates fall by this factor at each milestone, or in each epoch under `exponential`."""
    power: float = Field(default=2.0, gt=0)
    """This is the exponent of the `polynomial` schedule."""
    warmup_epochs: NonNegativeFloat = 0.0
    """The rates first rise from zero over this many epochs."""
    segmentation_only: bool = False
    """Only the segmentation branch is trained."""
    freeze_backbone: bool = False
    """The backbone's weights stay as they are."""
    freeze_batch_norm: bool = False
    """The backbone's BatchNorm statistics stay as they are."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The run trains on `cpu` or `cuda`. `auto` takes a GPU if there is one."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is `bfloat16` where the hardware has it, and otherwise `float16` on a GPU and
    `float32` on a CPU. A resumed run keeps its precision on the same kind of device."""
    compile: bool | None = None
    """The step runs through `torch.compile`. If unset, long runs compile after 50 steps."""
    deterministic: bool = False
    """Only kernels that give the same result each time are used. They may be slower."""
    log_every: int = Field(default=50, ge=1)
    """A line is logged after this many steps."""
    validate_every: int = Field(default=8000, ge=1)
    """The model is validated after this many steps, and after the last one."""
    checkpoint_every: int = Field(default=2000, ge=1)
    """A checkpoint is saved after this many steps."""
    keep_checkpoints: int = Field(default=3, ge=1)
    """This many of the latest checkpoints are kept."""
    keep_best: bool = True
    """Training with a head keeps the weights that validate best. Turn this off when the pair files
    are your test set, so that the run folder stands for the last weights."""
    keep_epochs: bool = False
    """Each epoch's weights are kept, as `epochs/epoch-001.safetensors` and so on."""
    timeout: float = Field(default=600.0, gt=0)
    """A process or loader worker that is silent for this many seconds ends the run."""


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
    """All the settings of a run, as from `load_config`. docs/config.md lists them."""

    format_version: Literal[1] = 1
    """This is the format version of this file, and of the run folder around it."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """The seed decides every random choice, except that of `data.people`."""
    init: str | None = None
    """The run starts from this model, whose architecture replaces `model`. `--init` sets it."""
    init_input: str | None = None
    """This says how that model's pixels are scaled, as in `unit,bgr`. `--model-input` sets it."""
    needs_init: bool = False
    """The config is made for a trained model, and is refused without `init`."""
    trusted_backbones: list[str] = []
    """`init` or a teacher may import each `module:Class` here, be it a backbone, a segmentation
    branch or an FM operator. The student's own parts need no entry. `--trust` adds to the list."""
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
    """These are your own loss terms, as in `{mine:Centre: {weight: 0.1, options: {size: 512}}}`."""
    train: TrainConfig = TrainConfig()

    _origin: Origin = PrivateAttr(default_factory=Origin)

    @property
    def origin(self) -> Origin:
        """The recipe that the config came from, and which settings were left to it."""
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
        """A copy with these values for the keys that the user did not give, still as not given."""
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
