"""A convolution and its transpose by PyTorch's own kernels.

Images are [batch, channel, *image], and filters [output channel, input channel of the group, *kernel].
"""

from __future__ import annotations

from typing import Any

from torch.nn import functional

from relucid.ops.windows import Windows


def correlate(images: Any, filters: Any, windows: Windows, groups: int) -> Any:
    """From images of the shape `windows.image` to those of the shape `windows.positions`."""
    padding = windows.leading_pads
    if not _has_even_padding(windows):
        images, padding = functional.pad(images, _pads(windows)), (0,) * len(padding)
    kernel = getattr(functional, f"conv{len(windows.image)}d")
    return kernel(images, filters, None, windows.strides, padding, windows.dilations, groups)


def spread(images: Any, filters: Any, windows: Windows, groups: int) -> Any:
    """The transpose of `correlate`."""
    kernel = getattr(functional, f"conv_transpose{len(windows.image)}d")
    padded = kernel(images, filters, stride=windows.strides, dilation=windows.dilations, groups=groups)
    return functional.pad(padded, [-pad for pad in _pads(windows)])


def _has_even_padding(windows: Windows) -> bool:
    """Whether the leading pads, put on both sides, give just these windows. That spares a copy of the images."""
    axes = zip(windows.leading_pads, windows.overhang, windows.strides, strict=True)
    return all(0 <= pad - overhang < stride for pad, overhang, stride in axes)


def _pads(windows: Windows) -> list[int]:
    """In PyTorch's order: before and after the last axis, then the one before it. A negative pad crops."""
    return [pad for pair in zip(windows.leading_pads[::-1], windows.overhang[::-1], strict=True) for pad in pair]
