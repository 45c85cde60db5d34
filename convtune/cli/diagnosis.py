"""`convtune replay`, `shrink`, `debug` and `profile`."""

import typer


def add_commands(app: typer.Typer) -> None:
    pass
