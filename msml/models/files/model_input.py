"""What a model file expects to be fed, and how users and files declare it."""

import logging
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, model_validator

from msml.config.section import Section
from msml.errors import MSMLError, choices_hint

logger = logging.getLogger(__name__)

PER_IMAGE = "per-image"
# Mean and std of red, green and blue, on pixels of 0 to 255.
SCALINGS = {
    "insightface": ((127.5,) * 3, (127.5,) * 3),
    "raw": ((0.0,) * 3, (1.0,) * 3),
    "unit": ((0.0,) * 3, (255.0,) * 3),
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    PER_IMAGE: ((0.0,) * 3, (1.0,) * 3),
}
ChannelOrder = Literal["RGB", "BGR"]
Source = Literal["declared", "metadata", "graph", "tested", "assumed"]
Declaration = dict[str, Any]
"""Some fields of a `ModelInput`, and perhaps `scaling`, a key of `SCALINGS`."""

_CHOICES = {"channel_order": ("RGB", "BGR"), "layout": ("NCHW", "NHWC")}
_WORD = re.compile(r"(?:mean|std)=(?:(?!\d+[x×])(?:\de-?)?[^a-z])*|[^\s,;+]+")
LARGEST_SIDE = 1024
_ASSUMED_KEY = "assumed_input"
INPUT_KEYS = (*_CHOICES, "pixel_mean", "pixel_std", _ASSUMED_KEY)
"""The ONNX metadata that describes an input."""


class ModelInput(Section):
    """What a model file is fed: (pixel − mean) / std, on pixels of 0 to 255."""

    height: int = Field(default=112, ge=1, le=LARGEST_SIDE)
    width: int = Field(default=112, ge=1, le=LARGEST_SIDE)
    """A model that is narrower than high sees the middle columns of a square face."""
    layout: Literal["NCHW", "NHWC"] = "NCHW"
    channel_order: ChannelOrder = "RGB"
    mean: tuple[float, ...] = SCALINGS["insightface"][0]
    """In the model's own channel order, like `std`. One number means grey."""
    std: tuple[Annotated[float, Field(gt=0)], ...] = SCALINGS["insightface"][1]
    per_image: bool = False
    """Whether the mean and std are each image's own, as FaceNet's are."""
    source: Source = "assumed"
    """Where the scaling came from: the user, the metadata, the first nodes, a test, or nowhere."""
    order_source: Source = "assumed"
    """Where the channel order came from."""

    @model_validator(mode="after")
    def _is_colour_or_grey(self) -> "ModelInput":
        if (len(self.mean), len(self.std)) not in ((1, 1), (3, 3)):
            raise ValueError("needs one mean and std, or three of each")
        return self

    def declared(self, declaration: Declaration, source: Source = "declared") -> "ModelInput":
        """This input with the declared parts replaced."""
        changes, channels = dict(declaration), len(self.mean)
        if channels == 1:
            changes.pop("channel_order", None)
        elif "channel_order" in changes:
            changes["order_source"] = source
        order = changes.get("channel_order", self.channel_order)
        if scaling := changes.pop("scaling", None):
            step = -1 if order == "BGR" else 1
            changes["mean"], changes["std"] = (each[::step] for each in SCALINGS[scaling])
        elif order != self.channel_order and "mean" not in changes:
            # The numbers belong to their colours.
            return self.model_copy(
                update=changes | {"mean": self.mean[::-1], "std": self.std[::-1]}
            )
        if "mean" in changes:
            changes["source"], changes["per_image"] = source, scaling == PER_IMAGE
            for key in ("mean", "std"):
                if channels == 1 and len(set(changes[key])) > 1:
                    raise MSMLError(f"it takes grey faces, so its {key} is one number.")
                changes[key] = (changes[key] * 3)[:channels]
        return self.model_copy(update=changes)

    def has_pixels_of(self, other: "ModelInput") -> bool:
        """Whether both get the same numbers for a pixel."""
        kinds = [(each.channel_order, len(each.mean), each.per_image) for each in (self, other)]
        return kinds[0] == kinds[1] and np.allclose(
            [self.mean, self.std], [other.mean, other.std], rtol=1e-4
        )

    def contradicts(self, other: "ModelInput") -> bool:
        """Whether `other` differs in something that is known, and not only assumed."""
        is_reordered = other.channel_order != self.channel_order
        is_rescaled = not other.has_pixels_of(self.declared({"channel_order": other.channel_order}))
        return (is_rescaled and self.source != "assumed") or (
            is_reordered and self.order_source != "assumed"
        )

    @property
    def pixels(self) -> str:
        """The scaling and channel order, as a user would declare them."""
        words = f"mean={_listed(self.mean)} std={_listed(self.std)}"
        if len(self.mean) == 3 or self.per_image:
            kinds = [PER_IMAGE] if self.per_image else SCALINGS
            named = (n for n in kinds if self.has_pixels_of(self.declared({"scaling": n})))
            words = next(named, words)
        return words + ",bgr" * (self.channel_order == "BGR")

    def as_metadata(self) -> dict[str, str]:
        """The entries by which an ONNX file declares this input, and says what is a guess."""
        entries: dict[str, str] = {"layout": self.layout, "channel_order": self.channel_order}
        for key, numbers in {"pixel_mean": self.mean, "pixel_std": self.std}.items():
            entries[key] = PER_IMAGE if self.per_image else _listed(numbers)
        sources = {"scaling": self.source, "channel_order": self.order_source}
        guesses = ",".join(part for part, source in sources.items() if source == "assumed")
        return entries | ({_ASSUMED_KEY: guesses} if guesses else {})

    def as_in(self, metadata: Mapping[str, str], found: Declaration) -> "ModelInput":
        """This input with what `read_declaration` has `found` in a file's metadata."""
        guesses = metadata.get(_ASSUMED_KEY, "").split(",")
        sources = {"scaling": "source", "channel_order": "order_source"}
        return self.declared(found, "metadata").model_copy(
            update={field: "assumed" for part, field in sources.items() if part in guesses}
        )

    def feed(self, faces: np.ndarray) -> np.ndarray:
        """uint8 RGB faces (N, height, height, 3) as the float32 array that the model takes."""
        margin = (self.height - self.width) // 2
        step = -1 if self.channel_order == "BGR" else 1
        images = faces[:, :, margin : margin + self.width, ::step].transpose(0, 3, 1, 2)
        images = images.astype(np.float32, order="C")
        if self.per_image:
            images -= images.mean((1, 2, 3), keepdims=True)
            images /= images.std((1, 2, 3), keepdims=True).clip(min=images[0].size ** -0.5)
        images -= np.array(self.mean, np.float32)[:, None, None]
        images /= np.array(self.std, np.float32)[:, None, None]
        return images if self.layout == "NCHW" else images.transpose(0, 2, 3, 1).copy()


def parse_declaration(text: str | None) -> Declaration:
    """What a user wrote, such as `imagenet`, `unit,bgr` or `mean=127.5 std=128 112x96`."""
    if text is None:
        return {}
    declaration: Declaration = {}
    try:
        for word in _WORD.findall(re.sub(r"\s*=\s*", "=", str(text).lower())) or [""]:
            for key, value in _parse_word(word).items():
                if declaration.setdefault(key, value) != value:
                    raise MSMLError(f"it gives the {key.replace('_', ' ')} twice.")
        if "scaling" in declaration and declaration.keys() & {"mean", "std"}:
            raise MSMLError("give either a named scaling or numbers.")
        return _checked(declaration)
    except MSMLError as error:
        raise MSMLError(f"The model input '{text}' is not understood: {error}") from None


def read_declaration(metadata: Mapping[str, str], declared: Declaration) -> Declaration:
    """What a file's metadata says. Entries that the user has `declared` may hold anything."""
    found: Declaration = {}
    try:
        for key, choices in _CHOICES.items():
            value = metadata.get(key, "").strip().upper()
            if value in choices:
                found[key] = value
            elif value and key not in declared:
                raise MSMLError(f"{key} is '{value:.40}', and not {' or '.join(choices)}.")
        numbers = {key: metadata.get(f"pixel_{key}") for key in ("mean", "std")}
        if set(numbers.values()) == {PER_IMAGE}:
            return found | {"scaling": PER_IMAGE}
        try:
            found |= _checked({key: _numbers(text) for key, text in numbers.items() if text})
        except MSMLError:
            if not declared.keys() & {"scaling", "mean"}:
                raise
    except MSMLError as error:
        raise MSMLError(
            f"its metadata does not describe an input: {error} Correct it, or use --model-input."
        ) from None
    return found


def overrule(stated: ModelInput, declaration: Declaration, file: object) -> ModelInput:
    """`stated` as the user declares it, with a warning where the file knows otherwise."""
    result = stated.declared(declaration)
    if stated.contradicts(result):
        logger.warning(
            f"{file} is fed '{result.pixels}' as declared, though the file itself indicates "
            f"'{stated.pixels}'."
        )
    return result


def _parse_word(word: str) -> Declaration:
    if word in SCALINGS:
        return {"scaling": word}
    for key, choices in _CHOICES.items():
        if word.upper() in choices:
            return {key: word.upper()}
    if word.startswith(("mean=", "std=")):
        key, _, numbers = word.partition("=")
        return {key: _numbers(numbers)}
    if size := re.fullmatch(r"([1-9]\d{1,3})[x×]([1-9]\d{1,3})", word):
        height, width = int(size[1]), int(size[2])
        if not width <= height <= LARGEST_SIDE:
            raise MSMLError(f"a size is HEIGHTxWIDTH, no wider than high, up to {LARGEST_SIDE}.")
        return {"height": height, "width": width}
    words = [*SCALINGS, "mean=M std=S", "rgb", "bgr", "nchw", "nhwc", "HEIGHTxWIDTH"]
    raise MSMLError(f"'{word}' is unknown. {choices_hint(word, words)}")


def _numbers(text: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, re.findall(r"[^\s,;()\[\]]+", text)))
    except ValueError:
        numbers = ()
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise MSMLError(f"'{text.strip():.60}' is not one number or three.")
    return (numbers * 3)[:3]


def _checked(declaration: Declaration) -> Declaration:
    if ("mean" in declaration) != ("std" in declaration):
        raise MSMLError("a mean and a std go together.")
    if min(declaration.get("std", [1])) < 1:
        raise MSMLError(
            f"the std {_listed(declaration['std'])} is below 1. The model gets (pixel − mean) / "
            "std on pixels of 0 to 255, so multiply numbers for pixels of 0 to 1 by 255."
        )
    return declaration


def _listed(numbers: tuple[float, ...]) -> str:
    shown = numbers[:1] if len(set(numbers)) == 1 else numbers
    return ",".join(f"{number + 0:.7g}" for number in shown)
