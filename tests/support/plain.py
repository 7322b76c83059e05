"""The independent reference: stock transformers and plain PyTorch, one chunk at a time."""

import torch
from torch.nn.functional import cross_entropy
from transformers import Qwen3MoeForCausalLM

from nexa_ds.model.build import InitialWeights, stock_config


def training_names(model, attribute="data"):
    """A stock model's weights or gradients, under the names that a checkpoint uses."""
    named = {}
    for name, param in model.named_parameters():
        value = getattr(param, attribute)
        if name.endswith("gate_up_proj"):
            named[name.replace("gate_up_proj", "w1")], named[name.replace("gate_up_proj", "w3")] = value.chunk(2, 1)
        else:
            named[name.replace("down_proj", "w2").replace("mlp.gate", "mlp.router.gate")] = value
    return named


def initial_model(nexa):
    model = Qwen3MoeForCausalLM(stock_config(nexa.model, 0))
    for name, value in training_names(model).items():
        flat = torch.empty(value.numel())
        InitialWeights.of(nexa).read_into(name, 0, flat)
        value.copy_(flat.view(value.shape))
    return model


def newton_schulz(matrices):
    """Muon's iteration, as what it does to each singular value."""
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True).clamp(min=1e-30)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values[..., None, :] @ right).float()


def backward(model, chunks, routing, load, own):
    """`own` lists each domain's experts. Returns the loss and the choices counted by layer and expert."""
    predicted = sum((chunk.labels >= 0).sum() for chunk in chunks)
    tokens, total, counts = sum(len(chunk.tokens) for chunk in chunks), 0.0, torch.zeros_like(load)
    for chunk in chunks:
        outputs = model(torch.tensor(chunk.tokens)[None].long(), output_router_logits=True)
        loss = cross_entropy(outputs.logits[0], torch.tensor(chunk.labels).long(), reduction="sum") / predicted
        total += loss.item()
        for layer, logits in enumerate(outputs.router_logits):
            shares = logits.softmax(-1)
            terms = (
                routing.balance_weight * load.shape[1] * shares @ load[layer]
                + routing.z_weight * logits.logsumexp(-1) ** 2
            )
            terms = (
                terms
                - routing.domain_weight * (shares[:, own[chunk.domain]].sum(-1) / shares[:, sum(own, [])].sum(-1)).log()
            )
            loss = loss + terms.sum() / tokens / len(load)
            counts[layer] += (
                logits.topk(model.config.num_experts_per_tok).indices.flatten().bincount(minlength=load.shape[1])
            )
        loss.backward()
    return total, counts
