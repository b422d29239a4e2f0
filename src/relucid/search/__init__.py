"""The attack, the complete engines, and the choice among them."""
