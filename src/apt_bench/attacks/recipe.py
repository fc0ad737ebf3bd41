"""Recipes: a method and its keys, from TOML files, chains of them and `--param` overrides."""

import importlib
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from apt_bench.attacks.attack import Config
from apt_bench.attacks.chain import ChainConfig
from apt_bench.attacks.plugin import Plugin
from apt_bench.models.from_python import names_function
from apt_bench.runtime.errors import InputError, did_you_mean
from apt_bench.runtime.files import BUNDLED, slug
from apt_bench.runtime.records import explain

RECIPES = BUNDLED / "generate"
Link = str | Path | Callable[..., Any]
RecipeSource = Link | Sequence[Link]
"""A name, a TOML file, `file.py:function` or the function itself; several, as a list or with `+`, chain."""


@dataclass
class Stage:
    name: str
    keys: Collection[str]
    values: dict[str, object]
    build: Callable[[dict[str, object]], Config]


def load_recipe(source: RecipeSource, params: Mapping[str, object] | None = None) -> Config:
    """A file changes only the keys it names, starting from `extends`. Loads no network."""
    stages = read_stages(source)
    override(stages, params or {})
    recipes = {stage.name: _validated(stage, named=len(stages) > 1) for stage in stages}
    if len(stages) == 1:
        return recipes[stages[0].name]
    if len(recipes) < len(stages):
        raise InputError("A chain has each recipe once. To repeat one, extend it in a TOML file of your own.")
    for name, config in recipes.items():
        if config.kind != "edits":
            raise InputError(f"`{name}` edits no photo, so it cannot be part of a chain.")
    # The stages differentiate one copy of the classifier, so the most careful of them decides.
    precision = min((recipe.precision for recipe in recipes.values()), key=["fp32", "bf16", "auto"].index)
    return ChainConfig(method="chain", precision=precision, stages=recipes)


def recipe_name(source: RecipeSource) -> str:
    """What sets and tables call the recipe. It leaves out the user's folders."""
    return "+".join(map(_link_name, _links(source)))


def recipe_keys(source: RecipeSource) -> dict[str, Collection[str]]:
    """The keys of each stage, by the name that `STAGE.KEY` takes."""
    return {stage.name: stage.keys for stage in read_stages(source)}


def parse_params(params: Iterable[str]) -> dict[str, object]:
    """`KEY=VALUE` strings. Values stay text until the recipe's types convert them; `[a,b]` is a list."""
    parsed: dict[str, object] = {}
    for param in params:
        key, equals, value = (part.strip() for part in param.partition("="))
        if not equals:
            raise InputError(f"--param takes KEY=VALUE, such as steps=10, not {param!r}.")
        if key in parsed:
            raise InputError(f"--param {key} is given twice. Keep one.")
        is_list = value.startswith("[") and value.endswith("]")
        parsed[key] = [item.strip() for item in value[1:-1].split(",")] if is_list else value
    return parsed


def _links(source: RecipeSource) -> list[Link]:
    if isinstance(source, str):
        # A file's own name may hold a plus.
        whole = Path(source.rpartition(":")[0] if names_function(source) else source).expanduser().is_file()
        return [source] if whole else [link.strip() for link in source.split("+")]
    if isinstance(source, Sequence):
        return [link for item in source or [""] for link in _links(item)]
    return [source]


def _link_name(link: Link) -> str:
    if callable(link):
        return f"python:{slug(getattr(link, '__name__', type(link).__name__))}"
    return Path(link).name if names_function(str(link)) else slug(Path(link).stem.lower())


def read_stages(source: RecipeSource) -> list[Stage]:
    return [stage for link in _links(source) for stage in _read(link)]


def _read(link: Link) -> list[Stage]:
    name = _link_name(link)
    if callable(link) or names_function(str(link)):
        plugin = Plugin.load(link if callable(link) else str(link), name)
        return [Stage(name, plugin.keys, {}, plugin.config)]
    bundled = {path.stem: path for path in sorted(RECIPES.glob("*.toml"))}
    path = bundled.get(str(link).lower(), Path(link).expanduser())
    if path.suffix == ".py":
        raise InputError(f"Name the function that attacks, as in {link}:attack.")
    if not path.is_file():
        raise InputError(f"{str(link)!r} is not a file or a recipe. Recipes: {', '.join(bundled)}.")
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}.") from None
    if "method" in values and "extends" not in values and path in bundled.values():
        kind = _config_class(values["method"])
        return [Stage(name, kind.model_fields.keys() - {"method"}, values, kind.model_validate)]
    # An edited copy of a bundled file names its method, and extends nothing.
    method = None if "extends" in values else values.pop("method", "apt")
    # By method, the bundled recipe that sets all its keys.
    defaults = {tomllib.loads(file.read_text("utf-8")).get("method"): stem for stem, file in bundled.items()}
    defaults.pop(None, None)
    if method is not None and str(method) not in defaults:
        methods = ", ".join(map(str, defaults))
        raise InputError(f"{path} has the method {method!r}. The methods are {methods}.")
    base = str(values.pop("extends", defaults.get(method)))
    if not {link.strip() for link in base.split("+")} <= bundled.keys():
        raise InputError(f"{path} extends {base!r}. It can extend these, or a chain: {', '.join(bundled)}.")
    stages = read_stages(base)
    override(stages, values)
    if len(stages) == 1:
        stages[0].name = name
    return stages


def _config_class(method: str) -> type[Config]:
    words = method.split("-")
    module = importlib.import_module(f"apt_bench.attacks.{'_'.join(words)}")
    found: type[Config] = getattr(module, "".join(map(str.capitalize, words)) + "Config")
    return found


def override(stages: Sequence[Stage], params: Mapping[str, object]) -> None:
    """`STAGE.KEY` names its stage, and so does a TOML table. A bare key must belong to one stage alone."""
    for path, value in params.items():
        if isinstance(value, Mapping) and path in (stage.name for stage in stages):
            override(stages, {f"{path}.{key}": inner for key, inner in value.items()})
            continue
        name, _, key = path.rpartition(".")
        owners = [stage for stage in stages if key in stage.keys and name in ("", stage.name)]
        if not owners:
            dotted = name or len(stages) > 1
            known = sorted(f"{s.name}.{key}" if dotted else key for s in stages for key in s.keys)
            hint = did_you_mean(path, known) or f" Its keys are {', '.join(known)}."
            raise InputError(f"The recipe has no key {path!r}.{hint}")
        if len(owners) > 1 and key != "precision":
            options = " or ".join(f"{stage.name}.{key}" for stage in owners)
            raise InputError(f"Several recipes have the key {key!r}. Write {options}.")
        for stage in owners:
            stage.values[key] = str(value) if isinstance(value, Path) else value


def _validated(stage: Stage, named: bool) -> Config:
    try:
        return stage.build(stage.values)
    except ValidationError as error:
        which = f" {stage.name}" if named else ""
        raise InputError(f"The recipe{which} is not valid ({explain(error)}).") from None
