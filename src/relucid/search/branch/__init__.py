"""The `branch` engine, which splits the phases of activations and pools."""
