"""The `vlnse` command. Its modules import the library only when they run, so that help is instant."""

import importlib
import pkgutil

import typer

from vlnse.base.terminal import Version, new_app, run
from vlnse.cli import commands


def _options(version: Version = False) -> None:
    pass


def main() -> None:
    app = new_app("Train, search and evaluate snapshot ensembles for vision-and-language navigation.")
    app.callback()(_options)
    for module in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{module.name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=module.name)
        else:
            app.command(module.name)(command)
    run(app)
