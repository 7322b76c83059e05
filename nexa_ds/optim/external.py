"""Train with a PyTorch optimizer from outside Nexa, after testing that it learns the same on any layout."""

import json
from collections.abc import Callable
from typing import Any

import torch

from nexa_ds.errors import InputError

_ELEMENTS, _STEPS, _LR = 24, 12, 0.1


class ExternalOptimizer:
    """Wraps `build(param_groups, lr=...)`, such as an optimizer's class.

    ZeRO gives each rank flat slices of the parameters, and a checkpoint holds state by element. So the optimizer must
    treat each element alone, and keep only a `step` count and tensors that start at zero. `state_names` lists those.
    """

    def __init__(self, build: Callable[..., torch.optim.Optimizer]) -> None:
        if isinstance(build, torch.optim.Optimizer | str) or not callable(build):
            raise InputError(
                f"optimizer is a {type(build).__name__}. Pass a class, such as torch.optim.RMSprop, or a "
                "functools.partial of one. Nexa's own optimizers are chosen with nexa.optimizer.name."
            )
        if "lr" in getattr(build, "keywords", {}):
            raise InputError("The schedule sets an optimizer's lr. Leave it out, and set nexa.optimizer.lr.")
        self.build = build
        weights, *gradients = torch.randn(1 + _STEPS, _ELEMENTS, generator=torch.Generator().manual_seed(0))
        try:
            whole = self._after(weights, gradients, {})
            param = whole.param_groups[0]["params"][0]
            self.state_names = tuple(sorted(set(whole.state[param]) - {"step"}))
            fresh, used = _settings(self._after(weights, [], {})), _settings(whole)
            changed = [name for name in used if used[name] != fresh.get(name)]
            problem = f"it keeps {changed[0]!r} outside `state`, where no checkpoint holds it" if changed else ""
            problem = problem or self._problem(whole.state[param], weights, gradients, param.detach())
        except (TypeError, ValueError, RuntimeError, KeyError, AttributeError) as error:
            raise InputError(
                f"optimizer(param_groups, lr=...) failed on a flat parameter ({error!r}). It must give a "
                "torch.optim.Optimizer that takes 1-D tensors, and steps without a closure."
            ) from error
        if fresh.get("lr") != _LR:
            raise InputError("The schedule sets an optimizer's lr. Pass on the one given, and set nexa.optimizer.lr.")
        if problem:
            raise InputError(
                f"{type(whole).__name__} would not learn the same on other ranks or after a resume: {problem}. "
                "Use an optimizer that treats each element alone, with state that starts at zero."
            )
        self.weight_decay = whole.defaults.get("weight_decay", 0.0)
        plain = {name: value for name, value in sorted(whole.defaults.items()) if name != "lr" and value is not None}
        settings = (f"{name}={json.dumps(value, default=lambda _: '...')}" for name, value in plain.items())
        self.description = f"{type(whole).__name__}({', '.join(settings)})"

    def _problem(
        self, state: dict[str, Any], weights: torch.Tensor, gradients: list[torch.Tensor], expected: torch.Tensor
    ) -> str:
        """Repeat the trial as a run would: in two slices, with a new optimizer for each step."""
        for name in self.state_names:
            if name == "weight" or not name.isidentifier() or getattr(state[name], "shape", None) != weights.shape:
                return f"its state {name!r} is not a tensor with a value for each element"
        results = []
        for part in (slice(0, 7), slice(7, None)):
            own = weights[part]
            kept = {name: torch.zeros_like(own) for name in self.state_names}
            for step, gradient in enumerate(gradients):
                resumed = self._after(own, [gradient[part]], kept | {"step": torch.tensor(float(step))})
                param = resumed.param_groups[0]["params"][0]
                own, kept = param.detach(), {name: resumed.state[param][name] for name in self.state_names}
            results.append(own)
        agrees = torch.allclose(torch.cat(results) - weights, expected - weights, rtol=1e-3, atol=1e-6)
        return "" if agrees else "its update changes when a parameter is split, or its state is reloaded"

    def _after(self, weights: torch.Tensor, gradients: list[torch.Tensor], state: dict[str, Any]) -> Any:
        param = torch.nn.Parameter(weights.clone())
        optimizer = self.build([{"params": [param]}], lr=_LR)
        optimizer.state[param].update(state)
        for gradient in gradients:
            param.grad = gradient.clone()
            optimizer.step()
        return optimizer


def _settings(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Collect the numbers that an optimizer holds as attributes or in its parameter group."""
    held = vars(optimizer) | optimizer.param_groups[0]
    return {name: value for name, value in held.items() if isinstance(value, int | float)}
