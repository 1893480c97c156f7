"""Gives a PyTorch model sparse attention, by catching its calls of `scaled_dot_product_attention`."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from sparsereel.errors import InputError
from sparsereel.geometry.token_order import Grid
from sparsereel.sparsity import LayerPattern, calibration
from sparsereel.sparsity.drop_in_arguments import check_settings
from sparsereel.sparsity.layer_pattern import load_patterns, save_patterns
from sparsereel.sparsity.predictor_file import PredictorFile
from sparsereel.torch import bridge, layout
from sparsereel.torch.operator import attend, run_trials


def sparsify(
    model: nn.Module,
    *,
    density: float | None = None,
    pattern: str | Path | Mapping[str, LayerPattern] | None = None,
    grid: Grid | None = None,
    text: str | None = None,
) -> "Handle":
    """Makes a video transformer's self-attention sparse, until `remove` is called on the result. No weight changes.

    Args:
      model: A diffusers or transformers model, or any whose modules named like `Attention` call PyTorch's
        `scaled_dot_product_attention` on the video's tokens in raster order.
      density: The share of the video's keys that each query reads.
      pattern: In its place, what an earlier handle calibrated: its `patterns`, or the file that it saved. It may
        also be the predictor file of one of our runs, and the model then attends as that run did.
      grid: The frames, rows and columns of tokens, if the model's config and input do not tell them.
      text: Whether other tokens in the same attention come "before" or "after" the video, if the model is not known.
    """
    if (density is None) == (pattern is None):
        raise InputError("give either a density or a pattern")
    if density is not None:
        check_settings(density)
    if text not in (None, "before", "after"):
        raise InputError(f'text must be "before" or "after", not {text!r}')
    if not isinstance(model, nn.Module):
        raise InputError(f"sparsify takes a torch module, such as pipeline.transformer, not a {type(model).__name__}")
    text = text or layout.text_side(model)
    if isinstance(pattern, str | Path) and Path(pattern).suffix == ".safetensors":
        return Handle(model, None, {}, grid, text, PredictorFile.read(pattern, "pattern"))
    patterns = load_patterns(pattern) if isinstance(pattern, str | Path) else dict(pattern or {})
    return Handle(model, density, patterns, grid, text)


class Handle:
    """Holds a model's sparse attention. `patterns` has each calibrated layer's, by the name of its module."""

    def __init__(
        self,
        model: nn.Module,
        density: float | None,
        patterns: dict[str, LayerPattern],
        grid: Grid | None,
        text: str | None,
        run: PredictorFile | None = None,
    ) -> None:
        self.patterns, self._density, self._given_grid, self._text = patterns, density, grid, text
        self._grid, self._was_used = grid, False
        self._trials: dict[str, calibration.Trials] | None = None
        layers = {name: module for name, module in model.named_modules() if _may_attend(module)}
        if not layers:
            raise InputError(f"{type(model).__name__} has no self-attention to replace: no module is named Attention")
        if unknown := patterns.keys() - layers.keys():
            raise InputError(f"the pattern is for another model: this one has no attention named {min(unknown)!r}")
        if any("_sparsereel" in vars(module) for module in model.modules()):
            raise InputError("this model is sparse already: call remove() on its handle first")
        self._run, self._names = run, list(layers)
        self._predictors: dict[tuple[str, torch.device], Tensor] = {}
        if run is not None:
            run.check_for_drop_in(len(layers))
        self._undo = contextlib.ExitStack()
        for name, module in layers.items():
            self._wrap(module, functools.partial(_run_layer, _Opaque(self._attend, name)))
        self._wrap(model, functools.partial(self._run_model, model))

    def remove(self) -> None:
        """Gives the model its own attention back."""
        self._undo.close()

    @contextlib.contextmanager
    def calibrating(self, *, tolerance: float | None = None) -> Iterator[None]:
        """Runs the model densely inside the block, and then gives each head the pattern that best fits those calls.

        Each layer keeps the handle's mean density, or else takes the least whose error is within `tolerance`.
        """
        density = self._density if tolerance is None else None
        calibration.check_limit(density, tolerance)
        self._trials = trials = dict[str, calibration.Trials]()
        try:
            yield
        finally:
            self._trials = None
        if not trials:
            raise InputError("nothing was calibrated: run the model inside the `with` block")
        self.patterns = {name: calibration.best_pattern(own, density, tolerance) for name, own in trials.items()}

    def save(self, path: str | Path) -> None:
        """Writes the calibrated patterns, for `sparsify(model, pattern=path)`."""
        if not self.patterns:
            raise InputError("there is no pattern to save: run the model under `with handle.calibrating():` first")
        save_patterns(path, self.patterns)

    def _wrap(self, module: nn.Module, wrapper: Callable[..., Any]) -> None:
        """Routes the module's `forward` through `wrapper`. Checkpointing calls it again, so recomputation agrees."""
        # A copy of the model would share a closure, and so run the original's weights.
        forward = functools.update_wrapper(functools.partial(wrapper, module.forward), module.forward)
        for name, value in ("forward", forward), ("_sparsereel", True):
            if name in vars(module):
                self._undo.callback(setattr, module, name, vars(module)[name])
            else:
                self._undo.callback(delattr, module, name)
            setattr(module, name, value)

    def _run_model(self, model: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        self._grid = self._given_grid or layout.grid_of(model, (*arguments, *options.values()))
        self._was_used = False
        result = forward(*arguments, **options)
        self._check_was_used()
        return result

    @torch.compiler.disable
    def _check_was_used(self) -> None:
        if not self._was_used:
            raise InputError(
                f"nothing was made sparse: the model made no call of PyTorch's scaled_dot_product_attention that "
                f"covers the grid {self._grid}. Choose its `native` or `sdpa` attention, and check the grid"
            )

    def _attend(
        self,
        name: str,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        """Takes the arguments of `scaled_dot_product_attention`, in which the heads come before the tokens."""
        dense = functools.partial(scaled_dot_product_attention, query, key, value, attn_mask, dropout_p, is_causal)
        if self._grid is None:
            raise InputError(f"{name} ran outside the model that sparsify was given, so its grid is not known")
        others = query.shape[-2] - math.prod(self._grid)
        if others < 0 or key.shape[-2] != query.shape[-2]:  # It attends to the text, or within it.
            return dense(**options)
        if is_causal or dropout_p:
            raise InputError(f"{name} has a causal mask or dropout, which sparse attention does not take")
        if others and not self._text:
            raise InputError(
                f"{name} attends over {query.shape[-2]} tokens, and the grid {self._grid} has {others} fewer. If those "
                'are text, give sparsify text="before" or "after". Otherwise give it the grid, or a part of the model'
            )
        ends = (others, 0) if self._text == "before" else (0, others)
        mask, queries, video = None, None, slice(ends[0], query.shape[-2] - ends[1])
        if attn_mask is not None:
            mask, queries = layout.padding_of(attn_mask, len(query), video)
        if torch.is_autocast_enabled(device := query.device.type):
            query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in (query, key, value))
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        self._was_used, mask = True, mask if others else None
        where: dict[str, Any] = {"grid": self._grid, "global_tokens": ends, "scale": options.get("scale")}
        if self._trials is not None:
            trials = run_trials(q, k, v, mask, **where)
            self._trials[name] = self._trials[name].plus(trials) if name in self._trials else trials
            return dense(**options)
        if (reads := self._reads(name, q[:, video])) is None:
            return dense(**options)
        out = attend(q, k, v, mask, **where, **reads)
        return (out if queries is None else out * queries[..., None, None]).transpose(1, 2)

    def _reads(self, name: str, q: Tensor) -> dict[str, Any] | None:
        """Returns the arguments that say what a layer reads for the video's queries, or None if a run left it dense."""
        if self.patterns and name not in self.patterns:
            raise InputError(f"the pattern is for another model: it has no layer named {name!r}")
        if self.patterns or self._run is None:
            return {
                "predictor": None,
                "pattern": self.patterns.get(name),
                "density": None if self.patterns else self._density,
            }
        bridge.require_backend(q.device)
        if (learned := self._run.layers_for(bridge.abstract(q)).get(self._names.index(name))) is None:
            return None
        if (key := (name, q.device)) not in self._predictors:
            with torch.inference_mode(False):  # A later call may have to save it for its backward pass.
                weights = np.stack([learned.weights["query"], learned.weights["key"]])
                self._predictors[key] = torch.tensor(weights, device=q.device)
        return {"predictor": self._predictors[key], "pattern": learned.pattern, "dropped_keys": learned.dropped_keys}


class Catching(torch.overrides.TorchFunctionMode):
    """Hands calls of `scaled_dot_product_attention` to `attend`, while one module runs, and on its thread alone."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attend = attend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.attend if func is scaled_dot_product_attention else func)(*args, **(kwargs or {}))


class _Opaque:
    """Calls a function with a layer's name, which `torch.compile` does not see. It would compile each layer anew."""

    def __init__(self, function: Callable[..., Tensor], name: str) -> None:
        self._function, self._name = function, name

    @torch.compiler.disable
    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        return self._function(self._name, *arguments, **options)


def _run_layer(attend: Callable[..., Tensor], forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    with Catching(attend):
        return forward(*arguments, **options)


def _may_attend(module: nn.Module) -> bool:
    """Returns whether this is an innermost module of attention, and not known to be cross-attention."""
    _, *inside = named = [type(own).__name__.endswith("Attention") for own in module.modules()]
    return named[0] and not any(inside) and not getattr(module, "is_cross_attention", False)
