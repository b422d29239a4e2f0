"""Random ONNX networks in the shapes of well-known ones.

The weights are seeded. Each layer is scaled and shifted on sample images, as a folded BatchNorm would be, so that about
half of the ReLUs are active and the values neither vanish nor explode.
"""

from functools import partial

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

SAMPLES = 8
VGG_STAGES = (64, 2), (128, 2), (256, 3), (512, 3), (512, 3)  # channels, convolutions
MOBILENET_STAGES = (  # expansion, channels, blocks, stride
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def sample_images(side):
    """[sample, channel, row, column] in [0, 1]. Like photographs, they have detail at every scale."""
    random, images = np.random.default_rng(1), np.zeros((SAMPLES, 3, side, side))
    for block in (1, 4, 16, side):
        coarse = random.normal(size=(SAMPLES, 3, side // block, side // block))
        images += coarse.repeat(block, axis=2).repeat(block, axis=3)
    return np.clip(0.5 + 0.1 * images, 0, 1).astype(np.float32)


def model_of(nodes, inputs, output, constants):
    """`inputs` maps names to shapes, `output` is a name and a shape, and `constants` maps names to arrays."""

    def port(name, shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    ports = [port(name, shape) for name, shape in inputs.items()]
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "random", ports, [port(*output)], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


class CalibratedLayers:
    """A network under construction. Each method takes tensors' names, adds nodes, and returns its result's name."""

    def __init__(self, side):
        self.values = {"image": sample_images(side)}  # of each tensor, on the samples
        self._nodes, self._constants, self._random = [], {}, np.random.default_rng(0)

    def add(self, op, sources, constants=(), **attributes):
        name = f"t{len(self._nodes)}"
        named = {f"{name}_{number}": np.asarray(array, np.float32) for number, array in enumerate(constants)}
        node = helper.make_node(op, [*sources, *named], [name], **attributes)
        feeds = {source: self.values[source] for source in sources} | named
        alone = model_of([node], {key: array.shape for key, array in feeds.items()}, (name, None), {})
        (self.values[name],) = onnxruntime.InferenceSession(alone.SerializeToString()).run(None, feeds)
        self._nodes.append(node)
        self._constants |= named
        return name

    def _calibrated(self, op, source, weight_shape, channel_axis=0, **attributes):
        """A linear layer whose every channel has mean 0 on the samples, and whose variance is 1 on the whole."""
        weights = self._random.standard_normal(weight_shape, np.float32)
        name = self.add(op, [source], [weights, np.zeros(weight_shape[channel_axis])], **attributes)
        values = self.values[name]
        means = values.mean(axis=(0, *range(2, values.ndim)), keepdims=True)
        scale = 1 / (values - means).std()  # the samples are too few to give each unit of a dense layer its own
        self._constants |= {f"{name}_0": weights * scale, f"{name}_1": -means.ravel() * scale}
        self.values[name] = (values - means) * scale
        return name

    def channels(self, source):
        return self.values[source].shape[1]

    def conv(self, source, channels, kernel=3, stride=1, groups=1):
        shape = channels, self.channels(source) // groups, kernel, kernel
        return self._calibrated("Conv", source, shape, strides=[stride] * 2, pads=[kernel // 2] * 4, group=groups)

    def upsample(self, source, channels):
        shape = self.channels(source), channels, 2, 2
        return self._calibrated("ConvTranspose", source, shape, channel_axis=1, strides=[2, 2])

    def dense(self, source, units):
        if self.values[source].ndim > 2:
            source = self.add("Flatten", [source])
        return self._calibrated("Gemm", source, (units, self.channels(source)), transB=1)

    def relu(self, source):
        return self.add("Relu", [source])

    def relu6(self, source):
        return self.add("Clip", [source], [0, 6])

    def max_pool(self, source):
        return self.add("MaxPool", [source], kernel_shape=[2, 2], strides=[2, 2])

    def model(self, output):
        """The network for one image at a time."""
        image_shape, output_shape = ([1, *self.values[name].shape[1:]] for name in ("image", output))
        return model_of(self._nodes, {"image": image_shape}, (output, output_shape), self._constants)


def vgg16(layers, hidden, classes):
    x = "image"
    for channels, convolutions in VGG_STAGES:
        for _ in range(convolutions):
            x = layers.relu(layers.conv(x, channels))
        x = layers.max_pool(x)
    for _ in range(2):
        x = layers.relu(layers.dense(x, hidden))
    return layers.dense(x, classes)


def mobilenet_v2(layers):
    x = layers.relu6(layers.conv("image", 32, stride=2))
    for expansion, channels, blocks, first_stride in MOBILENET_STAGES:
        for block in range(blocks):
            wide = expansion * layers.channels(x)
            y = layers.relu6(layers.conv(x, wide, kernel=1)) if expansion > 1 else x
            y = layers.relu6(layers.conv(y, wide, stride=1 if block else first_stride, groups=wide))
            y = layers.conv(y, channels, kernel=1)
            x = layers.add("Add", [x, y]) if block else y
    x = layers.relu6(layers.conv(x, 1280, kernel=1))
    return layers.dense(layers.add("GlobalAveragePool", [x]), 1000)


def unet(layers):
    """Four levels, and two classes for each pixel."""

    def two_convolutions(x, channels):
        return layers.relu(layers.conv(layers.relu(layers.conv(x, channels)), channels))

    x, skips = "image", []
    for channels in (16, 32, 64):
        skips.append(two_convolutions(x, channels))
        x = layers.max_pool(skips[-1])
    x = two_convolutions(x, 128)
    for skip in reversed(skips):
        channels = layers.channels(skip)
        x = two_convolutions(layers.add("Concat", [skip, layers.upsample(x, channels)], axis=1), channels)
    return layers.conv(x, 2, kernel=1)


def resnet20(layers):
    x = layers.relu(layers.conv("image", 16))
    for channels in (16, 32, 64):
        for _ in range(3):
            stride = channels // layers.channels(x)
            y = layers.conv(layers.relu(layers.conv(x, channels, stride=stride)), channels)
            shortcut = x if stride == 1 else layers.conv(x, channels, kernel=1, stride=stride)
            x = layers.relu(layers.add("Add", [shortcut, y]))
    return layers.dense(layers.add("GlobalAveragePool", [x]), 100)


# The side of each one's image, and its layers. The smallest comes first.
NETWORKS = {
    "resnet-cifar100": (32, resnet20),
    "vgg16-cifar": (32, partial(vgg16, hidden=512, classes=10)),
    "unet": (128, unet),
    "mobilenet-v2": (224, mobilenet_v2),
    "vgg16": (224, partial(vgg16, hidden=4096, classes=1000)),
}


def random_network(name):
    """The model, and one of the images that it was calibrated on."""
    side, add_layers = NETWORKS[name]
    layers = CalibratedLayers(side)
    return layers.model(add_layers(layers)), layers.values["image"][:1]
