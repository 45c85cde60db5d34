"""`convtune report` and `db`."""

import typer


def add_commands(app: typer.Typer) -> None:
    pass
