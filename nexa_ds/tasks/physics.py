"""Continue a trajectory of a damped oscillator, a pendulum or a Kepler orbit."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from random import Random

import numpy as np

from nexa_ds.tasks.base import Example, Score, Task

GIVEN, ROLLOUT = 6, 6
_INTERVAL, _SUBSTEPS = 0.5, 8
_SPAN = 2.0  # each coordinate from -2 to 2 is written as 00 to 99
Field = Callable[[np.ndarray], np.ndarray]


def integrate(slope: Field, state: np.ndarray, samples: int) -> np.ndarray:
    """Integrate by fourth-order Runge-Kutta. Returns the state at each sample, including the first."""
    states, h = [state], _INTERVAL / _SUBSTEPS
    for _ in range(samples - 1):
        for _ in range(_SUBSTEPS):
            k1 = slope(state)
            k2 = slope(state + h / 2 * k1)
            k3 = slope(state + h / 2 * k2)
            state = state + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(state + h * k3))
        states.append(state)
    return np.array(states)


def oscillator(random: Random) -> tuple[Field, np.ndarray]:
    """Draw a damped oscillator: its vector field and initial state."""
    stiffness, damping = random.uniform(0.6, 1.5), random.uniform(0.05, 0.3)
    return lambda s: np.array([s[1], -stiffness * s[0] - damping * s[1]]), _on_a_ring(random)


def pendulum(random: Random) -> tuple[Field, np.ndarray]:
    """Draw a pendulum: its vector field and initial state."""
    gravity = random.uniform(0.9, 1.5)
    return lambda s: np.array([s[1], -gravity * math.sin(s[0])]), _on_a_ring(random)


def kepler(random: Random) -> tuple[Field, np.ndarray]:
    """Draw a Kepler orbit: its vector field and initial state."""
    radius, angle, pace = random.uniform(0.9, 1.3), random.uniform(0, 2 * math.pi), random.uniform(0.85, 1.08)
    x, y, speed = math.cos(angle), math.sin(angle), pace / math.sqrt(radius)
    start = np.array([radius * x, radius * y, -speed * y, speed * x])
    return lambda s: np.array([s[2], s[3], *(-s[:2] / math.hypot(s[0], s[1]) ** 3)]), start


def _on_a_ring(random: Random) -> np.ndarray:
    radius, angle = random.uniform(0.6, 1.5), random.uniform(0, 2 * math.pi)
    return radius * np.array([math.cos(angle), math.sin(angle)])


SYSTEMS = {"oscillator": oscillator, "pendulum": pendulum, "kepler": kepler}


def write_states(states: np.ndarray) -> str:
    """Format states [samples, 2] as words of four digits, two per coordinate."""
    levels = np.clip(np.floor((states / _SPAN + 1) * 50), 0, 99).astype(int)
    return " ".join(f"{a:02d}{b:02d}" for a, b in levels)


def read_states(text: str) -> np.ndarray:
    """Parse ROLLOUT states. A missing or malformed one is NaN, which is scored as the largest possible error."""
    words = (text.split() + [""] * ROLLOUT)[:ROLLOUT]
    levels = [
        divmod(int(word), 100) if len(word) == 4 and word.isascii() and word.isdigit() else (math.nan,) * 2
        for word in words
    ]
    return ((np.array(levels) + 0.5) / 50 - 1) * _SPAN


class Physics(Task):
    """Trajectory prediction with hidden parameters. A state is position and velocity, or for an orbit x and y."""

    max_new_tokens = 5 * ROLLOUT

    def examples(self, random: Random, source: Path | None) -> Iterator[Example]:
        while True:
            for name, system in SYSTEMS.items():
                states = integrate(*system(random), GIVEN + ROLLOUT)[:, :2]
                facts = {"system": name, "states": states.round(5).tolist()}
                yield Example(f"{name} {write_states(states[:GIVEN])}", write_states(states[GIVEN:]), facts=facts)

    def score(self, test: Sequence[Example], answers: Sequence[str], train: Sequence[Example]) -> Score:
        states = np.array([example.facts["states"] for example in test])
        systems, truth = np.array([example.facts["system"] for example in test]), states[:, GIVEN:]
        model = np.array([read_states(answer) for answer in answers]) - truth
        squares = {
            "model": np.where(np.isnan(model), _SPAN + abs(truth), model) ** 2,
            "baseline": (states[:, GIVEN - 1 : GIVEN] - truth) ** 2,
        }
        metrics = [
            {"rollout_rmse": float(own.mean() ** 0.5)}
            | {f"{name}_rmse": float(own[systems == name].mean() ** 0.5) for name in SYSTEMS if name in systems}
            for own in squares.values()
        ]
        curves = {
            "Error by step of the rollout": {name: (own.mean((0, 2)) ** 0.5).tolist() for name, own in squares.items()},
            f"One {systems[0]}, first coordinate": {
                "integrator": states[0, :, 0].tolist(),
                "continued": [*states[0, :GIVEN, 0], *read_states(answers[0])[:, 0]],
            },
        }
        return Score(metrics[0], metrics[1], "repeating the last state", curves)
