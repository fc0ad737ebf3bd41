"""Options that several commands share, and the way a command takes a whole group of them."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup, TyperOption

from apt_bench.runtime.errors import InputError

WorkspaceOption = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="Holds sets and results. Default: $APT_BENCH_WORKSPACE, else ./apt-runs."
    ),
]


class Commands(TyperGroup):
    """Refuses an option that takes one value and is given twice, of which typer would keep only the last."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        resolved = _, command, rest = super().resolve_command(ctx, args)
        while isinstance(command, TyperGroup) and rest:
            command, rest = command.commands.get(rest[0]), rest[1:]
        if command:
            # Other faults are left to the real parse, which reports them with the right usage line.
            lenient = command.context_class(command, parent=ctx, resilient_parsing=True)
            given = command.make_parser(lenient).parse_args(list(rest))[2]
            for option, count in Counter(given).items():
                if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                    raise InputError(
                        f"{option.opts[0]} takes one value, but is given {count} times. Keep one."
                    )
        return resolved


class OptionGroup:
    """The base of a dataclass whose fields are typer options."""


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each `OptionGroup` parameter in its place, and passes on the group."""
    groups: dict[str, type] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, OptionGroup):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)
    own = inspect.signature(command).parameters.keys() - groups.keys()

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, value in values.items():
            # An unset variable in a script would otherwise drop a baseline or a checkpoint in silence.
            given = value if isinstance(value, list | tuple) else [value]
            if name not in own and any(isinstance(one, str) and not one.strip() for one in given):
                raise InputError(f"--{name.replace('_', '-')} is empty. Give it a value, or leave it out.")
        built = {
            name: group(**{field: values.pop(field) for field in inspect.signature(group).parameters})
            for name, group in groups.items()
        }
        command(**values, **built)

    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run
