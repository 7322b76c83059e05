import copy
import json
import signal

import pytest
import torch
from helpers import NEXA, events, finish, log, nexa, printed, start, wait_until

from nexa_ds import AzureSky
from nexa_ds.config import load_config
from nexa_ds.optim.azure_sky import exploration
from nexa_ds.optim.schedule import learning_rate


def descend(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.full((2, 5), step / 10)).square().sum().backward()
        optimizer.step()
    return model.weight.detach().clone()


def test_at_temperature_0_it_is_adamw():
    model = torch.nn.Linear(5, 3)
    twin = copy.deepcopy(model)
    assert torch.equal(
        descend(model, AzureSky(model.parameters(), temperature=0), range(20)),
        descend(twin, torch.optim.AdamW(twin.parameters()), range(20)),
    )


def test_a_state_dict_resumes_exactly():
    model = torch.nn.Linear(5, 3)
    optimizer = AzureSky(model.parameters(), temperature=2, explore_steps=30, seed=4)
    descend(model, optimizer, range(5))
    twin = copy.deepcopy(model)
    resumed = AzureSky(twin.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert torch.equal(descend(model, optimizer, range(5, 12)), descend(twin, resumed, range(5, 12)))


def test_the_noise_is_measured_in_learning_rates_and_keyed():
    def kicks(seed):
        params = [torch.zeros(1_200_000, requires_grad=True) for _ in range(2)]
        for param in params:
            param.grad = torch.zeros_like(param)
        AzureSky(params, lr=0.01, temperature=3, seed=seed).step()
        return torch.stack(params).detach()

    noise = torch.cat([kicks(0), kicks(1)])
    assert noise.std(1).tolist() == pytest.approx([0.03] * 4, rel=0.01) and torch.equal(kicks(0), noise[:2])
    assert (noise.corrcoef() - torch.eye(4)).abs().max() < 0.01
    assert [exploration(step, 100) for step in (0, 50, 100, 101)] == pytest.approx([1, 0.5, 0, 0])
    with pytest.raises(ValueError, match="temperature"):
        AzureSky([torch.zeros(1)], temperature=-1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cosine", [0.1, 1, 0.55, 0.127, 0.1]),
        ("wsd", [0.1, 1, 1, 0.55, 0.1]),
        ("linear", [0.1, 1, 0.55, 0.2, 0.1]),
    ],
)
def test_schedules(name, expected):
    settings = load_config("tiny-v1", [f"nexa.schedule.name={name}", "nexa.steps=100", "nexa.optimizer.lr=1"]).nexa
    assert [learning_rate(settings, step) for step in (1, 10, 55, 90, 100)] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_a_study_survives_interruption_is_shared_and_writes_a_config(job, corpus, tmp_path):
    study = tmp_path / "study"
    command = ["tune", *job, study, "--trials", 5, "--steps", 40]
    first = start(*NEXA, *command)
    wait_until(lambda: log(study / "trial-0000/run") or first.poll() is not None)
    first.send_signal(signal.SIGKILL)
    assert finish([first])[0] == [-9], printed(first)
    statuses, outputs = finish([start(*NEXA, *command) for _ in range(2)])
    assert statuses == [0, 0] and all("trial " in output for output in outputs), outputs
    assert sorted(line[:7] for output in outputs for line in output.splitlines() if line.startswith("trial")) == [
        f"trial {n}" for n in range(5)
    ]
    finals = {trial: log(trial / "run", "evals")[-1] for trial in study.glob("trial-*/")}
    winner = min(
        (trial for trial in finals if finals[trial]["step"] == 40), key=lambda trial: finals[trial]["val_loss"]
    )
    rates = [
        json.loads(path.read_text())["nexa"]["optimizer"]["lr"]
        for path in (study / "best.json", winner / "config.json")
    ]
    assert rates[0] == rates[1] and "another --steps" in nexa(*command[:-1], 9, status=2).stderr
    nexa("pretrain", "--config", study / "best.json", "--data", corpus, "--out", tmp_path / "run")
    assert events(tmp_path / "run", "done")
