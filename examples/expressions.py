"""Questions about the braking controller, in its own terms."""

from pathlib import Path

import relucid

controller = relucid.load_network(Path(__file__).with_name("braking.onnx"))
gap, speed = relucid.variables([0, 5], [100, 30], names=["gap", "speed"], integer=["speed"])


def urge(gap, speed):
    """Above 0, the car brakes."""
    coast, brake = controller(gap, speed)
    return brake - coast


# A claim is the wanted behaviour.
in_time = relucid.prove(urge(gap, speed) > 0, given=gap <= speed**2 / 12)
print("It brakes whenever the gap is within the braking distance:", in_time.holds)

# The latest that it can still be coasting, in seconds before it would hit the obstacle.
latest = relucid.minimize(gap / speed, given=urge(gap, speed) <= 0, tolerance=0.01)
print(f"It always brakes {latest.lower:.2f} s ahead; the worst case is {latest.witness.values}")

# Two calls of one network: how much can a sensor's error of 10 cm move the scores?
error = relucid.variables(-0.1, 0.1, names="error")[0]
shift = relucid.maximize(abs(urge(gap + error, speed) - urge(gap, speed)), tolerance=0.01)
print(f"An error of 10 cm moves the urge to brake by at most {shift.upper:.3f}")
