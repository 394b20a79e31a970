"""The `bnln` command."""

from typing import Annotated, Any

from typer import Exit, Option, Typer
from typer.core import TyperGroup

from agents.terminal import explained
from bnln.commands import bench, hosts, managing, models, serving, talking

# For hands that are used to Ollama.
_ALIASES = {"run": "chat", "ps": "status", "list": "models"}


class _Commands(TyperGroup):
    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        return super().get_command(ctx, _ALIASES.get(cmd_name, cmd_name))


app = Typer(
    cls=_Commands,
    help="Turn the computers that you own into one private LLM cluster.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich would double the time that --help takes
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (talking, serving, managing, models, hosts, bench):
    app.add_typer(group.app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version  # slow to import

        print("bnln", version("bnln"))
        raise Exit


@app.callback()
def options(
    _: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None: ...


def main() -> None:
    with explained():
        app()
