"""Azure Sky and Adam on 20-dimensional test functions, at equal gradient evaluations and equal tuning."""

import math
from collections.abc import Callable

import optuna
import torch
from torch import Tensor

from nexa_ds import AzureSky

DIMENSIONS, STEPS, TRIALS, STARTS = 20, 1000, 30, 32
Function = Callable[[Tensor], Tensor]


def rastrigin(x: Tensor) -> Tensor:
    return (x**2 + 10 * (1 - torch.cos(2 * math.pi * x))).sum(-1)


def ackley(x: Tensor) -> Tensor:
    radius = ((x**2).mean(-1) + 1e-12).sqrt()
    return 20 + math.e - 20 * torch.exp(-0.2 * radius) - torch.cos(2 * math.pi * x).mean(-1).exp()


def griewank(x: Tensor) -> Tensor:
    return 1 + (x**2).sum(-1) / 4000 - torch.cos(x / torch.arange(1, DIMENSIONS + 1).sqrt()).prod(-1)


def rosenbrock(x: Tensor) -> Tensor:
    return (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(-1)


def final_values(function: Function, bound: float, settings: dict[str, float], seed: int) -> Tensor:
    """Many starts at once. Neither optimizer has weight decay, which would point at the optimum."""
    x = (
        (torch.rand(STARTS, DIMENSIONS, generator=torch.Generator().manual_seed(seed)) * 2 - 1) * bound
    ).requires_grad_()
    optimizer: torch.optim.Optimizer = torch.optim.Adam([x])
    if "temperature" in settings:
        optimizer = AzureSky(
            [x],
            weight_decay=0,
            temperature=settings["temperature"],
            explore_steps=round(settings["explore"] * STEPS),
            seed=seed,
        )
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = settings["lr"] * (1 + math.cos(math.pi * step / STEPS)) / 2
        optimizer.zero_grad()
        function(x).sum().backward()
        optimizer.step()
    return function(x.detach())


def tuned(function: Function, bound: float, explores: bool) -> dict[str, float]:
    def objective(trial: optuna.Trial) -> float:
        trial.suggest_float("lr", 1e-4 * bound, bound, log=True)
        if explores:
            trial.suggest_float("temperature", 0.03, 10, log=True)
            trial.suggest_float("explore", 0.1, 1)
        return float(final_values(function, bound, trial.params, seed=0).median())

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=TRIALS)
    return study.best_params


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    torch.set_num_threads(1)
    for problem, limit in ((rastrigin, 5.12), (ackley, 32.768), (griewank, 600.0), (rosenbrock, 2.048)):
        for name in ("Adam", "Azure Sky"):
            best = tuned(problem, limit, explores=name != "Adam")
            values = torch.cat([final_values(problem, limit, best, seed) for seed in (1, 2, 3)])  # fresh starts
            low, middle, high = values.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist()
            print(
                f"{problem.__name__:<11}{name:<10} median {middle:.3g} (quartiles {low:.3g} to {high:.3g}) "
                f"with { {k: round(v, 3) for k, v in best.items()} }"
            )
