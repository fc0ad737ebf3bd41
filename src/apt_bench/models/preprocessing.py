"""Preprocessing as users and models declare it, which may be in part."""

import math
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from apt_bench.models.identity import Interpolation, Preprocessing, Side
from apt_bench.runtime.console import note
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.records import Record, explain

PreprocessSpec = str | Mapping[str, Any] | Preprocessing
EXAMPLE = "size=224,crop=0.875,mean=0.485,0.456,0.406,std=0.229,0.224,0.225"


def _quotient(numerator: str, denominator: str = "1") -> float:
    return float(Fraction(numerator) / Fraction(denominator))


def _per_channel(value: Any) -> Any:
    if isinstance(value, str):
        try:
            value = [_quotient(*number.split("/", 1)) for number in re.split(r"[,\s]+", value.strip("()[] "))]
        except ValueError, ArithmeticError:
            raise ValueError("expected one number or three") from None
    if isinstance(value, int | float):
        value = [value]
    return tuple(value) * 3 if len(value) == 1 else value


Mean = Annotated[float, Field(ge=0, le=1)]
Deviation = Annotated[float, Field(gt=0, le=2)]


class Steps(Record):
    """`mean` and `std` apply to pixels in [0, 1]. `crop` is `size` as a fraction of `resize`.

    With `channels=bgr` they are in that order too, as such a model's own documentation lists them.
    """

    size: Side | None = None
    crop: Annotated[float, Field(ge=0.25, le=2)] | None = None
    resize: Side | None = None
    interpolation: Interpolation | None = None
    mean: Annotated[tuple[Mean, Mean, Mean], BeforeValidator(_per_channel)] | None = None
    std: Annotated[tuple[Deviation, Deviation, Deviation], BeforeValidator(_per_channel)] | None = None
    channels: Annotated[Literal["rgb", "bgr"], BeforeValidator(lambda text: str(text).lower())] | None = None

    @model_validator(mode="after")
    def _one_scale(self) -> Self:
        if self.crop and self.resize:
            raise ValueError("give crop or resize, not both")
        return self

    @classmethod
    def checked(cls, source: str, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise InputError(
                f"The preprocessing of {source} is not valid ({explain(error)}). "
                f"The form is {EXAMPLE}, with mean and std for pixels in [0, 1]."
            ) from None

    def over(self, base: Steps) -> Steps:
        """These steps, and `base` where they are silent. A new size keeps the crop fraction."""
        values = base.model_dump(exclude_none=True)
        if self.crop or self.resize:
            values |= {"crop": None, "resize": None}
        elif self.size and base.size and base.resize:
            values["resize"] = self.size * base.resize // base.size
        if self.channels and self.channels != (base.channels or "rgb"):  # each colour keeps its statistics
            values |= {key: values[key][::-1] for key in ("mean", "std") if key in values}
        return Steps.checked("--preprocess", values | self.model_dump(exclude_none=True))

    def completed(self, name: str) -> Preprocessing:
        if not (self.size and self.mean and self.std):
            missing = [key for key in ("size", "mean", "std") if not getattr(self, key)]
            raise InputError(
                f"{name} does not declare its preprocessing ({', '.join(missing)}). Pass --preprocess "
                f"{EXAMPLE}, or the name of a model to copy it from, such as --preprocess resnet50. "
                "Use mean=0,std=1 if the model takes pixels in [0, 1] and normalises them itself."
            )
        if not (self.crop or self.resize):
            note(f"{name} declares no crop, so it sees the whole image (crop=1).")
        if not self.interpolation:
            note(f"{name} declares no interpolation, so images are resized with interpolation=bilinear.")
        resize = self.resize or math.floor(self.size / (self.crop or 1))
        Steps.checked(name, {"resize": resize})
        return Preprocessing(
            resize=resize,
            size=self.size,
            interpolation=self.interpolation or "bilinear",
            mean=self.mean[::-1] if self.channels == "bgr" else self.mean,
            std=self.std[::-1] if self.channels == "bgr" else self.std,
        )

    def __str__(self) -> str:
        """In the form that `--preprocess` takes."""
        values = self.model_dump(exclude_none=True)
        return ",".join(
            f"{key}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
            for key, value in values.items()
        )


def parse_steps(spec: PreprocessSpec, source: str, copy_from: Callable[[str], Steps]) -> Steps:
    """Text is `[MODEL,]KEY=VALUE,...`, where the keys override the preprocessing of MODEL."""
    if isinstance(spec, Preprocessing):
        spec = spec.model_dump()
    if not isinstance(spec, str):
        return Steps.checked(source, spec)
    items = re.split(r",(?=\s*\w+\s*=)", spec.strip().rstrip(","))
    base = Steps() if "=" in items[0] else copy_from(items.pop(0))
    values = {key.strip(): value.strip() for key, _, value in (item.partition("=") for item in items)}
    if len(values) < len(items):
        raise InputError(f"The preprocessing of {source} gives a key twice: {spec}")
    return Steps.checked(source, values).over(base)


def square_side(name: str, height: int, width: int) -> int:
    if height != width:
        raise InputError(
            f"{name} takes {height} x {width} inputs, and stored images are square. "
            "Wrap it in a file.py:factory that resizes a square input."
        )
    return height


def note_assumed(steps: Steps, declared: Steps, weights: str, model: str) -> None:
    """Fine-tuned weights seldom record their preprocessing, so the user hears which one they get."""
    if not (declared.size and declared.mean and declared.std):
        note(
            f"{weights} gets the preprocessing of {model}: {declared.over(steps)}. "
            "Pass --preprocess if it was trained with another."
        )
