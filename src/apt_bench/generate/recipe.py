"""Recipes: APT's settings, from a TOML file and `--param` overrides."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, ValidationError

from apt_bench.benchmark.errors import InputError
from apt_bench.benchmark.files import BUNDLED
from apt_bench.benchmark.records import Record, explain

RECIPES = BUNDLED / "generate"
Beta = Annotated[float, Field(ge=0, lt=1)]


class Recipe(Record):
    """docs/recipes.md explains every key."""

    family: Literal["vae", "stylegan-xl", "diffusion"]
    generator: str
    discriminator: str
    precision: Literal["auto", "fp32", "bf16"]
    inversion_steps: NonNegativeInt
    denoising_steps: int = Field(ge=1, le=50)
    detail: float = Field(ge=0, le=1)

    distance: PositiveFloat
    local_distance: NonNegativeFloat
    stop_at_distance: bool
    steps: NonNegativeInt
    stop_margin: NonNegativeFloat
    rate: PositiveFloat
    rate_decay: float = Field(gt=0, le=1)
    betas: tuple[Beta, Beta]

    fooling: NonNegativeFloat
    fooling_loss: Literal["rivals", "random-class"]
    fool_first: bool
    views: int = Field(ge=1, le=256)
    lpips: NonNegativeFloat
    mse: NonNegativeFloat
    wall: NonNegativeFloat
    colour: NonNegativeFloat
    local_wall: NonNegativeFloat
    locality: NonNegativeFloat
    locality_mse: NonNegativeFloat
    locality_radius: NonNegativeFloat
    realism: NonNegativeFloat


def load_recipe(source: str | Path, params: Mapping[str, object] | None = None) -> Recipe:
    """A bundled recipe by name, or a file. A file changes only the keys it names, starting from `extends`."""
    overrides = {
        key: str(value) if isinstance(value, Path) else value for key, value in (params or {}).items()
    }
    values = _read(source) | overrides
    for key in sorted(values.keys() - Recipe.model_fields.keys()):
        near = difflib.get_close_matches(key.lower(), Recipe.model_fields) or Recipe.model_fields
        raise InputError(f"Recipes have no key {key!r}. Did you mean one of: {', '.join(near)}?")
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        raise InputError(f"The recipe is not valid ({explain(error)}).") from None


def parse_params(params: Iterable[str]) -> dict[str, object]:
    """`KEY=VALUE` strings. Values stay text until the recipe's types convert them; `[a,b]` is a list."""
    parsed: dict[str, object] = {}
    for param in params:
        key, equals, value = (part.strip() for part in param.partition("="))
        if not equals:
            raise InputError(f"--param takes KEY=VALUE, such as steps=10, not {param!r}.")
        is_list = value.startswith("[") and value.endswith("]")
        parsed[key] = [item.strip() for item in value[1:-1].split(",")] if is_list else value
    return parsed


def _read(source: str | Path) -> dict[str, object]:
    bundled = {path.stem: path for path in sorted(RECIPES.glob("*.toml"))}
    path = bundled.get(str(source).lower(), Path(source))
    if not path.is_file():
        raise InputError(f"{str(source)!r} is not a file or a recipe. Recipes: {', '.join(bundled)}.")
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}.") from None
    if path == bundled["apt"]:
        return values
    base = str(values.pop("extends", "apt"))
    if base not in bundled:
        raise InputError(f"{path} extends {base!r}. It can extend: {', '.join(bundled)}.")
    return _read(base) | values
