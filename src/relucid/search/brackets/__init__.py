"""Searches that close in on a number from both sides. Both ends are valid whenever they are stopped."""

from relucid.search.brackets.difference import LargestDifference, LargestDifferenceByProbes
from relucid.search.brackets.largest import LargestLead
from relucid.search.brackets.radius import SafeRadius

__all__ = ["LargestDifference", "LargestDifferenceByProbes", "LargestLead", "SafeRadius"]
