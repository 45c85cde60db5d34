"""The commands that find out why a config fails, or why it is slow."""

import typer

from convtune.cli import debug, profile, replay, shrink


def add_commands(app: typer.Typer) -> None:
    for command in replay.replay, shrink.shrink, debug.debug, profile.profile:
        app.command()(command)
