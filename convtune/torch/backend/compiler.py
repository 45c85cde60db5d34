"""Runs Inductor, and puts our kernels into each graph that AOTAutograd hands it.

Inductor's cache is keyed on the graph with our kernels in it, so it is never stale. That of
AOTAutograd would skip our choice, so it is switched off.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._functorch import config as aot_config
from torch._inductor import compile_fx, list_mode_options
from torch._inductor import config as inductor_config
from torch._inductor.graph import GraphLowering
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from convtune.config.messages import Notes
from convtune.core.errors import InputError, suggestion
from convtune.torch import modes, operators
from convtune.torch.backend import lowering
from convtune.torch.backend.choosing import choose
from convtune.torch.backend.rewriting import rewrite
from convtune.torch.backend.sites import convolutions, find_sites, has_dynamic_sizes
from convtune.torch.backend.watching import watched
from convtune.torch.decisions import decider
from convtune.torch.tuning import Tuner


class Backend:
    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        # torch.compile takes `mode` or `options`, but not both.
        options = {"mode": mode, **(options or {})}
        try:
            patches = _inductor_options(options.pop("mode") or "default")
            tuner = Tuner.of(options, "torch.compile's back end")
        except InputError as error:
            return functools.partial(_raise, error)  # Dynamo would wrap it, or suppress it.
        _undo_optimize(module)
        with aot_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
            inner = functools.partial(_compile_graph, tuner, Notes(tuner.settings))
            compiled = compile_fx.compile_fx(module, inputs, inner, config_patches=patches)
        if not patches.get("triton.cudagraphs", inductor_config.triton.cudagraphs):
            return compiled  # type: ignore[no-any-return]
        # A CUDA graph would replay our kernels inside `disabled()`, or record torch's for good.
        return lambda *arguments: (module if modes.switched_off else compiled)(*arguments)

    def reset(self) -> None:
        """`torch.compiler.reset` calls it."""
        decider.compiled.clear()
        if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
            trees.reset_cudagraph_trees()


backend = Backend()
lowering.register()


def _inductor_options(mode: str) -> dict[str, Any]:
    known = list_mode_options()
    if not isinstance(mode, str) or mode not in known:
        raise InputError(f"unknown mode {mode!r}; {suggestion(str(mode), known)}")
    return {**known[mode], **lowering.NEEDED_OPTIONS}


def _raise(error: InputError, *arguments: Any) -> None:
    raise error


def _undo_optimize(module: GraphModule) -> None:
    """The operators of a model that has been through `optimize` take no epilogue."""
    for node in module.graph.find_nodes(op="call_function", target=operators.convolution):
        node.target = operators.torchs_convolution
    module.recompile()


def _compile_graph(
    tuner: Tuner, notes: Notes, module: GraphModule, inputs: Sequence[Any], **options: Any
) -> Any:
    if not convolutions(module.graph):
        return compile_fx.compile_fx_inner(module, inputs, **options)
    with _disable_current_modes(), torch.no_grad():
        # As Inductor will. Only now does a backward graph get the strides of the saved tensors.
        compile_fx.view_to_reshape(module)
        compile_fx.fake_tensor_prop(module, inputs)
        is_inference, channels_last = options.get("is_inference", False), options.get("layout_opt")
        if channels_last is None:
            channels_last = GraphLowering.decide_layout_opt(module, is_inference=is_inference)
        found, directions = find_sites(module.graph, channels_last, is_inference), tuner.directions
        sites = [site for site in found if site.problem.direction in directions]
        decisions, undecided = choose(sites, tuner)
        unasked = (site.problem for site in found if site.problem.direction not in directions)
        undecided += [(problem, "`direction` leaves it out") for problem in unasked]
        if dynamic := next(filter(has_dynamic_sizes, convolutions(module.graph)), None):
            reason = "its sizes are dynamic; with dynamic=False each shape is tuned"
            notes.warn(f"torch.compile leaves a convolution to torch, since {reason}")
            undecided.append((dynamic.name, reason))
        if ours := [pair for pair in zip(sites, decisions, strict=True) if pair[1].convolution]:
            saves_tensors = not (is_inference or options.get("is_backward"))
            rewrite(module, ours, saves_channels_last=channels_last and saves_tensors)
            options["layout_opt"] = channels_last
    compiled = compile_fx.compile_fx_inner(module, inputs, **options)
    theirs = [each.counter for each in decisions if not each.convolution]
    return watched(compiled, [] if options.get("cudagraphs") else theirs, undecided)
