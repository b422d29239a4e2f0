"""A controller and its plant as a Python loop: safety over 20 steps, a picture, and a Lyapunov function."""

from pathlib import Path

import numpy as np

import relucid

policy = relucid.load_network(Path(__file__).with_name("pendulum.onnx"))


def step(state):
    """A twentieth of a second. It takes numbers as well as expressions."""
    angle, speed = state
    speed = speed + 0.05 * (9.81 * np.sin(angle) + policy(state)[0])
    return np.stack([angle + 0.05 * speed, speed])


states = [relucid.variables([0.1, -0.2], [0.3, 1.0], names=["angle", "speed"])]
for _ in range(20):
    states.append(step(states[-1]))
angles = np.stack(states)[:, 0]

safe = relucid.prove(abs(angles) <= 0.4)
print("The angle stays within 0.4:", safe.holds)

strict = relucid.prove(abs(angles) <= 0.32)
print("The angle stays within 0.32:", strict.holds, strict.witness.values)
relucid.plot_paths(
    states,
    out="pendulum.png",
    labels=["angle", "speed"],
    witness=strict.witness,
    safe=lambda angle, speed: abs(angle) <= 0.32,
    boxes=64,
)


def energy(state):
    """A quadratic Lyapunov function."""
    angle, speed = state
    return (3 * angle + 0.5 * speed) ** 2 + (0.8 * speed) ** 2


# The box holds every state whose energy is at most 0.5. Rounding rules out a decrease at the origin itself.
x = relucid.variables([-0.3, -0.9], [0.3, 0.9], names=["angle", "speed"])
stable = relucid.prove(energy(step(x)) <= 0.97 * energy(x), given=(energy(x) >= 0.001) & (energy(x) <= 0.5))
print("The energy falls by 3% a step:", stable.holds)

# A barrier function needs no such gap: a state whose energy is at most 0.5 stays so for ever.
kept = relucid.prove(energy(step(x)) - 0.5 <= 0, given=energy(x) - 0.5 <= 0)
print("No path leaves that set:", kept.holds)
