"""The `planet` engine (Ehlers 2017): SAT search over phases, with an LP as its theory. Sound and complete."""

from relucid.search.planet.solver import planet
from relucid.search.planet.theory import Parts

__all__ = ["Parts", "planet"]
