"""The `npuseal` command. Each subcommand's module is imported only when it is asked for."""

import importlib
import json
import keyword
import sys

import click

from npuseal import __version__
from npuseal.errors import FAILURES, to_npuseal_error, unknown
from npuseal.startup import configure_logging, tune_startup, unwind_when_ended
from npuseal.text import format_facts, printable

# By task, each subcommand and the module that holds a function of that name, with `_` after a keyword.
TASKS = {
    "Set up": {"init": "project", "doctor": "doctor", "tools": "tools"},
    "Take in a model": {"import": "models", "graphs": "project", "onnx": "onnx"},
    "Build for a board": {"build": "project", "targets": "project", "sdk": "sdk"},
    "Judge the result": {"trace": "trace", "profile": "analysis", "evaluate": "analysis"},
    "Run it": {"run": "run", "device": "device", "conan": "conan"},
    "Look inside": {"verify": "bundle", "diff": "diff", "nbg": "nbg", "policy": "policy"},
    "Sign a release": {"report": "report", **dict.fromkeys(("keygen", "trust", "approve", "revoke"), "trust")},
    "Put it into an image": dict.fromkeys(("publish", "audit", "rollback", "prune", "image"), "publish"),
}
COMMANDS = {name: module for commands in TASKS.values() for name, module in commands.items()}

VERBOSITY = "npuseal.verbosity"  # its key in click's `Context.meta`

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_facts(title: str, facts: dict[str, str]) -> None:
    click.echo(format_facts(title, facts))


def _add_verbosity(ctx: click.Context, _option: click.Parameter, count: int) -> None:
    """Each -v counts, before a command's name or after it."""
    ctx.meta[VERBOSITY] = ctx.meta.get(VERBOSITY, 0) + count
    configure_logging(ctx.meta[VERBOSITY])


VERBOSE = click.Option(
    ["-v", "--verbose"],
    count=True,
    expose_value=False,
    callback=_add_verbosity,
    help="Log each step to standard error; -vv adds command lines, and the graph after each pass.",
)


def _accept_verbose(command: click.Command) -> None:
    # `build` reads its own: click would also take the v out of an option for scons, such as -Cvendor.
    if VERBOSE not in command.params and command.name != "build":
        command.params.append(VERBOSE)
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            _accept_verbose(subcommand)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:  # noqa: ARG002
        return list(COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for task, names in TASKS.items():
            with formatter.section(task):
                width = formatter.width - 12
                formatter.write_dl([(f"{x:8}", self.get_command(ctx, x).get_short_help_str(width)) for x in names])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            ctx.fail(str(unknown("command", cmd_name, COMMANDS)))
        command: click.Command = getattr(
            importlib.import_module(f".{COMMANDS[cmd_name]}", __name__), cmd_name + "_" * keyword.iskeyword(cmd_name)
        )
        _accept_verbose(command)
        return command

    def invoke(self, ctx: click.Context) -> None:
        wants_json = "--json" in ctx.args
        try:
            super().invoke(ctx)
        except BrokenPipeError:
            raise
        except FAILURES as failure:
            error = to_npuseal_error(failure)
            if wants_json:
                print_json({"verdict": error.verdict, "message": error.message, "hint": error.hint})
            click.echo(printable(f"npuseal: {error.verdict}: {error}"), err=True)
            sys.exit(error.exit_status)


@click.group("npuseal", cls=Commands, params=[VERBOSE], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def commands() -> None:
    """Cross-compile, check and seal graphs for VeriSilicon NPUs.

    Exit status: 0 done, 1 refused by a check, 2 wrong usage or unreadable input, 3 blocked.
    """


def main() -> None:
    tune_startup()
    unwind_when_ended()
    commands(prog_name="npuseal")
