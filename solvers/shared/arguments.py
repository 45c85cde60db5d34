"""A kernel's argument that only some of its launches have."""

from dataclasses import replace

from convtune.core.launches import Launch, Pointer


def with_optional(launch: Launch, workspace: Pointer, is_wanted: bool) -> Launch:
    """Gives the source's next run-time argument, which has the workspace's name: that, or None."""
    if is_wanted:
        return replace(launch, arguments={**launch.arguments, workspace.buffer: workspace})
    return replace(launch, constants={**launch.constants, workspace.buffer: None})
