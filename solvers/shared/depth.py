"""Video networks factor their filters, and such a layer is one of two dimensions."""

from dataclasses import replace

from convtune.core.problem import Axis, Problem


def without_depth(problem: Problem) -> Problem:
    """The same sums over the same memory, with two axes walked as one. Otherwise `problem`."""
    if len(problem.axes) < 3:
        return problem
    depth, height, width = problem.axes
    layouts = {name: getattr(problem, name) for name in ("x_layout", "w_layout", "y_layout")}

    def are_neighbours(letters: str) -> bool:
        return letters in problem.x_layout and letters in problem.y_layout

    if depth.is_pointwise and are_neighbours("ND"):
        merged = {name: layout.replace("D", "") for name, layout in layouts.items()}
        return replace(problem, batch=problem.batch * depth.size, axes=(height, width), **merged)
    if height.is_pointwise and width.is_pointwise and are_neighbours("HW"):
        merged = {name: each.replace("H", "").replace("D", "H") for name, each in layouts.items()}
        return replace(problem, axes=(depth, Axis(height.size * width.size, 1)), **merged)
    return problem
