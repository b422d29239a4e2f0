"""ONNX models as graphs."""

from relucid.formats.onnx.importer import import_changed, import_model, read_onnx
from relucid.formats.onnx.pytorch import exported, is_module

__all__ = ["exported", "import_changed", "import_model", "is_module", "read_onnx"]
