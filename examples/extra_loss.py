"""Add a loss term that makes the router more decisive. Usage: extra_loss.py DATA RUN"""

import sys

from nexa_ds import Trainer


def router_entropy(outputs):
    """Return one value for each token: the entropy of its choice of experts, averaged over layers, and weighted."""
    log_probabilities = outputs.router_logits.float().log_softmax(-1)  # [layers, tokens, experts]
    return -0.5 * (log_probabilities.exp() * log_probabilities).sum(-1).mean(0)


if __name__ == "__main__":
    losses = {"entropy_loss": router_entropy}
    short = {"nexa.batch.tokens": 1024, "nexa.schedule.warmup_steps": 1}
    with Trainer("tiny", sys.argv[1], sys.argv[2], 12, short, extra_losses=losses) as trainer:
        while not trainer.done:
            metrics = trainer.train_step()
            print(metrics["step"], metrics["entropy_loss"])
