"""A model on its way through a reduction: the user's own ONNX nodes, and the graph that they compute.

Methods choose new weights on the graph, where every operator can be evaluated and differentiated, and `with_weights`
writes those back to the nodes that they came from. Other changes are made to the nodes, through an `editor`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import onnx

from relucid.bounding.relevance import elements_read
from relucid.core.arrays import Array, Shape
from relucid.core.budget import Budget
from relucid.core.errors import InputError
from relucid.formats.onnx.ports import input_ports, shape_of, with_shapes
from relucid.formats.onnx.preparation import as_read, without_labels
from relucid.formats.onnx.runtime import Session
from relucid.formats.onnx.tidying import tidied, without_unused
from relucid.formats.onnx.translation import Translation, translate
from relucid.formats.onnx.values import Constant, Tensor, Value
from relucid.formats.onnx.weights import parse_model
from relucid.formats.writers.editing import ModelEditor
from relucid.formats.writers.layout import laid_out, listed
from relucid.formats.writers.onnx_model import as_onnx
from relucid.graph.graph import Graph
from relucid.graph.network import Network
from relucid.ops.affine import Term
from relucid.reduction.layers import Place, affine_operators, learnt_terms, with_matrices, with_operators
from relucid.reduction.map_rules import rules_of
from relucid.reduction.model_layers import ModelLayer, find_layers
from relucid.reduction.repeated import as_convolution, is_repeated
from relucid.reduction.scattered import ScatteredLayers

_TOLERANCE = {"float16": 3e-2}  # of the largest output, by the model's type
_USUAL_TOLERANCE = 1e-3


def scores_graph(network: Network) -> Graph:
    """A network's graph, ending in an affine node that holds the outputs or the scores before a final Softmax."""
    outputs = network.variables.get("scores", network.variables["Y"])
    count = len(outputs)
    graph = network.measuring(outputs, np.arange(count), np.ones(count))
    *others, copy = graph.nodes
    op = copy.op.as_affine
    assert op is not None
    copies_last_layer = others and others[-1].op.as_affine and copy.sources == (others[-1].id,)
    if copies_last_layer and op.terms[0].map.is_diagonal:
        return graph.with_nodes(others)
    return with_operators(graph, {copy.id: replace(op, only_moves=True)})


def graph_to_write(network: Network) -> Graph:
    """The graph of a network from a text file, with the weights that the file lists one by one as matrices."""
    return with_matrices(laid_out(scores_graph(network)))


@dataclass(frozen=True, eq=False)
class Draft:
    model: onnx.ModelProto  # its nodes are sorted, and all are needed
    input_shapes: Mapping[str, Shape]  # for one sample

    @staticmethod
    def of(network: Network) -> Draft:
        """A network that no ONNX model stands behind is written as one first."""
        if network.source is None:
            model = as_onnx(graph_to_write(network), np.float32)
        else:
            model = without_unused(tidied(parse_model(network.source)))
        shapes = getattr(network.replay, "input_shapes", None)
        return Draft(model, shapes or {port.name: shape_of(port) for port in input_ports(model)})

    def editor(self) -> ModelEditor:
        return ModelEditor(self.model, self.network.element_type)

    def edited(self, editor: ModelEditor, expected: Graph | None = None) -> Draft:
        """The draft that an editor has made.

        It is refused unless it computes the same as `expected`, if that is given.
        """
        draft = Draft(editor.model(), self.input_shapes)
        if expected is not None:
            draft.check(expected, np.random.default_rng(0).random((expected.input_size, 2), np.float32))
        return draft

    def check(self, expected: Graph, points: Array) -> None:
        """Refuse to go on unless the two agree on these points, which are [input, point]."""
        ours, theirs = (graph.evaluate(points)[graph.last] for graph in (self.graph, expected))
        is_finite = np.isfinite(theirs)
        tolerance = _TOLERANCE.get(self.network.precision, _USUAL_TOLERANCE) * np.abs(theirs[is_finite]).max(initial=1)
        if ours.shape != theirs.shape or not np.allclose(ours[is_finite], theirs[is_finite], rtol=0, atol=tolerance):
            raise InputError("the edited model does not compute what the reduction meant, so it is not written")

    def _translated(self, model: onnx.ModelProto) -> Translation:
        plain = as_read(without_labels(model))
        if any(dimension.dim_value <= 0 for port in input_ports(plain) for dimension in _dimensions(port)):
            plain = with_shapes(plain, list(self.input_shapes.values()))
        return translate(plain, Budget())

    @cached_property
    def _reading(self) -> tuple[Translation, list[ModelLayer]]:
        translation = self._translated(self.model)
        layers = find_layers(self.model, translation.values)
        if repeated := [layer for layer in layers if is_repeated(layer, translation.values)]:
            editor = ModelEditor(self.model, np.promote_types(translation.network.element_type, np.float32))
            for layer in repeated:
                editor.replace_output(layer.index, partial(as_convolution, editor, layer, translation.values))
            own, translation = translation.values, self._translated(editor.model())
            constants = {name: value for name, value in own.items() if isinstance(value, Constant)}
            translation = translation._replace(values=translation.values | constants)
        return translation, layers

    @property
    def network(self) -> Network:
        return self._reading[0].network

    @property
    def values(self) -> Mapping[str, Value]:
        """What each name stands for, on one sample. Those that only lead to a classifier's label are missing."""
        return self._reading[0].values

    @property
    def outputs(self) -> list[str]:
        """The names of the tensors that make up the network's outputs."""
        return self._reading[0].outputs

    @property
    def layers(self) -> list[ModelLayer]:
        return self._reading[1]

    @property
    def graph(self) -> Graph:
        """As `scores_graph`. Its `learnt_terms` are the layers, and layers that share weights share one array."""
        return self._bound[0]

    def places(self, graph: Graph) -> dict[Place, ModelLayer]:
        """Where the layers are, in a graph that has the learnt terms of `graph` in their order."""
        places = [(node.id, number) for node, number, _ in learnt_terms(graph)]
        return dict(zip(places, self._bound[1], strict=True))

    @cached_property
    def _bound(self) -> tuple[Graph, list[ModelLayer]]:
        """The graph, and the layer of each learnt term in it."""
        owners = {term: layer for layer in self.layers if (term := self._term_of(layer))}
        graph, layers, shared = scores_graph(self.network), [], dict[tuple[str, int, Shape], Term]()

        def bound(term: Term) -> Term:
            if (layer := owners.get(term)) is None:
                return listed(term) if rules_of(term.map).is_learnt else term
            layers.append(layer)
            first = shared.setdefault((layer.weights_name, layer.stored_axis, term.map.weights.shape), term)
            return term.with_weights(first.weights)

        operators = {node.id: replace(op, terms=tuple(map(bound, op.terms))) for node, op in graph.affine()}
        return with_operators(graph, operators), layers

    def _term_of(self, layer: ModelLayer) -> Term | None:
        """The term that the importer made of a layer's weights, if it holds each of them once."""
        operand, result = self.values[layer.node.input[layer.operand]], self.values.get(layer.result)
        if layer.axes is None or not isinstance(operand, Tensor) or not isinstance(result, Tensor):
            return None
        node = result.node
        while node > operand.node:
            own = self.network.graph.nodes[node - 1]
            if (op := own.op.as_affine) and rules_of(op.terms[0].map).is_learnt:
                return op.terms[0] if op.terms[0].map.weights.size == layer.weights.size else None
            node = max(own.sources)
        return None

    @cached_property
    def _scattered_layers(self) -> list[ModelLayer]:
        """The layers that are no learnt term of `graph`, such as recurrent ones."""
        bound = set(self._bound[1])
        return [layer for layer in self.layers if layer not in bound and layer.position is not None]

    @cached_property
    def trainable(self) -> Graph:
        """`graph`, in which the layers that are no learnt terms have `Scattered` maps."""
        if not self._scattered_layers:
            return self.graph
        editor, scattered = self.editor(), ScatteredLayers(self._scattered_layers)
        scattered.write_numbers(editor)
        return scattered.traced(self.graph, self.edited(editor).graph)

    def with_weights(self, graph: Graph) -> Draft:
        """The model with the layers of a graph that is `graph` or `trainable` with other weights and biases."""
        editor, old, new = self.editor(), affine_operators(self.graph), affine_operators(graph)
        for layer, (node, number) in {layer: place for place, layer in self.places(self.graph).items()}.items():
            linear = new[node].terms[number].map
            layer.set_weights(editor, linear.weights.reshape(layer.weights.shape))
            shifts = (new[node].bias.value - old[node].bias.value).reshape(rules_of(linear).output_channels, -1)
            layer.shift(editor, shifts.mean(axis=1), len(self.values[layer.result].shape))
        ScatteredLayers(self._scattered_layers).write_weights(editor, graph)
        return self.edited(editor, graph)

    @cached_property
    def units(self) -> int:
        """The elements of activations and the windows of pools on which some output depends."""
        read = elements_read(self.graph)
        return sum(int(read[node.id].sum()) if node.id in read else node.size for node, _ in self.graph.nonlinear())

    def open_axes(self, name: str) -> list[int] | None:
        """The axes of a tensor whose lengths follow the input's open dimensions, or None if that cannot be told."""
        if self.wider_shapes is None or len(self.wider_shapes[name]) != len(self.values[name].shape):
            return None
        return np.flatnonzero(np.not_equal(self.wider_shapes[name], self.values[name].shape)).tolist()

    @cached_property
    def wider_shapes(self) -> dict[str, Shape] | None:
        """The shapes of the tensors that vary, when each open dimension is twice as long. None if that does not run."""
        shapes = {}
        for port in input_ports(self.model):
            declared = [dimension.dim_value for dimension in _dimensions(port)]
            own = zip(self.input_shapes[port.name], declared, strict=False)
            shapes[port.name] = tuple(fixed if fixed > 0 else 2 * length for length, fixed in own)
        if shapes == dict(self.input_shapes):
            return {name: value.shape for name, value in self.values.items()}
        model, values = onnx.ModelProto(), self.values
        model.CopyFrom(self.model)
        names = [name for node in model.graph.node for name in node.output if isinstance(values.get(name), Tensor)]
        del model.graph.output[:]
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
        try:
            results = Session(model.SerializeToString(), shapes, names, as_written=True).sample()[1]
        except InputError:
            return None
        return shapes | {name: result.shape for name, result in zip(names, results, strict=True)}


def _dimensions(port: onnx.ValueInfoProto) -> list[onnx.TensorShapeProto.Dimension]:
    return list(port.type.tensor_type.shape.dim)
