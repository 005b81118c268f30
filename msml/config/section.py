"""The base of every config section, and its errors in the user's terms."""

from typing import Any, ClassVar, TypeVar, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from msml.errors import MSMLError, choices_hint

S = TypeVar("S", bound="Section")


class Section(BaseModel):
    """A group of checked settings. The docstring under each is its entry in docs/config.md."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        defer_build=True,
        protected_namespaces=(),  # Pydantic 2.9 warns of a field called `model_input`.
    )

    retired: ClassVar[tuple[str, ...]] = ()
    """Keys that stored files may still hold, and that are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _without_retired(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if key not in cls.retired}

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("should not be yes, no, true or false (put text in quotes)")
        if isinstance(value, str) and value.lower() in get_args(annotation):
            return value.lower()
        return value


def parse_section(section: type[S], values: Any, source: str) -> S:
    """Check `values` against `section`. Errors name `source`, the key and the value."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(section, detail) for detail in error.errors()[:5])
        raise MSMLError(f"{source}: " + "\n  ".join(problems)) from None


def _explain(section: type[Section], detail: Any) -> str:
    path = [str(part) for part in detail["loc"]]
    key = ".".join(path)
    if detail["type"] == "extra_forbidden":
        owner: Any = section
        for part in path[:-1]:
            annotation = owner.model_fields[part].annotation
            owner = next(iter(get_args(annotation)), annotation)
        return f"there is no setting '{key}'. {choices_hint(path[-1], owner.model_fields)}"
    message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if detail["type"] == "model_type":
        message = "should be a section of `key: value` lines"
    if detail["type"] == "value_error" and isinstance(detail["input"], dict):
        return f"{key}: {message}." if key else f"{message}."
    return f"{key or 'the file'} is {detail['input']!r:.80}, but {message}."
