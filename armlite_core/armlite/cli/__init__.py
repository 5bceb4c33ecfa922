"""The `armlite` command. Each subcommand is the `command` of a module here, which is imported only when it is used."""

from __future__ import annotations

import errno
import importlib
import warnings
from typing import Any

import click

import armlite
from armlite.errors import ArmliteError, ArmliteWarning, did_you_mean, printable

COMMANDS = (
    "run",
    "generate",
    "compile",
    "inspect",
    "explain",
    "profile",
    "bench",
    "compare",
    "quantize",
    "export",
    "backends",
    "check-backend",
)


class _UsageError(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"there is no command {cmd_name!r}{did_you_mean(cmd_name, COMMANDS)}")
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        """Every error and warning comes out as one line on standard error."""
        with warnings.catch_warnings():
            warnings.simplefilter("default", ArmliteWarning)
            warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {_one_line(message)}", err=True)
            try:
                return super().invoke(ctx)
            except click.UsageError as error:
                hint = f"see {(error.ctx or ctx).command_path} --help"
                raise _UsageError(f"{_one_line(error.format_message()).rstrip('.')}; {hint}") from None
            except ArmliteError as error:
                raise click.ClickException(_one_line(error)) from None
            except MemoryError:
                raise click.ClickException("out of memory; free some, or use smaller inputs") from None
            except OSError as error:
                if error.errno == errno.EPIPE:
                    raise  # click ends quietly when the reader has gone
                where = f"{error.filename}: " if error.filename else ""
                raise click.ClickException(_one_line(f"{where}{error.strerror or error}")) from None


def _one_line(message: object) -> str:
    return printable(" ".join(str(message).splitlines()))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(armlite.__version__, prog_name="armlite")
def main() -> None:
    """Run, examine and time TFLite, Circle and ONNX models.

    MODEL is a file, or hf://OWNER/REPOSITORY/FILE. Start with: armlite run MODEL [PICTURE]
    """
