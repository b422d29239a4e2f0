"""ONNX models as graphs."""

from relucid.formats.onnx.importer import import_model, read_onnx

__all__ = ["import_model", "read_onnx"]
