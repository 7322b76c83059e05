"""Train with an optimizer of your own. Usage: own_optimizer.py DATA RUN [STOP_AFTER]"""

import sys

import torch

from nexa_ds import Trainer


class SoftSign(torch.optim.Optimizer):
    """Steps by momentum over its own size, like a smoothed Signum. Each element needs only its own state."""

    def __init__(self, params, lr, beta=0.9, eps=1e-4, weight_decay=0.1):
        super().__init__(params, {"lr": lr, "beta": beta, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                state = self.state[param]
                if "momentum" not in state:
                    state["momentum"] = torch.zeros_like(param)
                momentum = state["momentum"].lerp_(param.grad, 1 - group["beta"])
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.addcdiv_(momentum, momentum.abs() + group["eps"], value=-group["lr"])


if __name__ == "__main__":
    data, run, *pause = sys.argv[1:]
    overrides = {"nexa.optimizer.lr": 1e-3, "nexa.batch.tokens": 1024, "bf16.enabled": False}
    stop_after = int(pause[0]) if pause else None
    Trainer("tiny", data, run, steps=12, overrides=overrides, stop_after=stop_after, optimizer=SoftSign).train()
