"""Models as PyTorch, scikit-learn and Keras write them, and float types other than float32."""

from functools import cache

import numpy as np
import onnx
import pytest
from models import RELU, assert_encloses_onnxruntime, chain, dense, node, run
from onnx import TensorProto

import relucid
from relucid import InputError, Y, box

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")
IMAGE = (1, 2, 6, 6)


def assert_verifies(source, original, **options):
    """It computes what the function `original` does, and a level just either side of a value gets its verdict."""
    network = relucid.load_network(source, **options)
    x = np.random.default_rng(0).random(network.input_shape).astype(np.float16).astype(float)
    expected = np.ravel(original(x))
    ours = network.variables["Y"].read(network.graph.evaluate(x.reshape(-1, 1)))[:, 0]
    np.testing.assert_allclose(ours, expected, atol=5e-3 if network.precision == "float16" else 1e-5)
    region = box(x.ravel() - 1e-4, x.ravel() + 1e-4)
    for shift, verdict in ((-0.02, "sat"), (0.02, "unsat")):
        formula = region & (Y[0] >= float(expected[0]) + shift)
        arithmetic = "real" if network.precision == "float16" else None  # whose rounding is beyond this shift
        assert relucid.verify(network, formula, attack=False, timeout=60, arithmetic=arithmetic).verdict == verdict
    return network


@pytest.fixture(scope="module")
def one_table_of_operators():
    """PyTorch's exporter would build the same table for each export, which takes longer than the export."""
    pytest.importorskip("onnxscript")
    registry = pytest.importorskip("torch.onnx._internal.exporter._registration").ONNXRegistry
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "from_torchlib", staticmethod(cache(registry.from_torchlib)))
        yield


@pytest.fixture
def torch(one_table_of_operators):
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


def torch_model(torch, name):
    nn = torch.nn

    class Normalise(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.tensor([0.4, 0.5]).view(2, 1, 1))

        def forward(self, x):
            return (x - self.mean) / 0.3

    class Residual(nn.Sequential):
        def forward(self, x):
            return torch.relu(x + super().forward(x)).mean((2, 3)).view(x.size(0), -1)

    block = Residual(nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 3, 1))
    layers = {
        "mlp": [nn.Flatten(), nn.Linear(72, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Dropout(), nn.Linear(5, 3)],
        "cnn": [nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 3), nn.LogSoftmax(1)],
        "resnet": [nn.Conv2d(2, 3, 3), block, nn.Linear(3, 3)],
        "curves": [nn.SiLU(), nn.Upsample(size=4, mode="bilinear"), nn.Softplus(2), nn.LayerNorm(4), nn.Softplus()],
    }[name]
    model = nn.Sequential(Normalise(), *layers)
    model(torch.rand(8, *IMAGE[1:]))  # so that the running statistics are not the initial ones
    return model.eval()


def calling(torch, model, dtype=None):
    return lambda x: model(torch.tensor(x, dtype=dtype or torch.float32)).detach().numpy()


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet", "curves"])
def test_both_of_pytorchs_exporters(torch, tmp_path, name, dynamo):
    model = torch_model(torch, name)
    torch.onnx.export(model, (torch.zeros(IMAGE),), tmp_path / "net.onnx", dynamo=dynamo, verbose=False)
    assert_verifies(tmp_path / "net.onnx", calling(torch, model))


@pytest.mark.parametrize("kind", ["float16", "float64"])
def test_a_pytorch_cnn_in_another_float_type(torch, tmp_path, kind):
    dtype = getattr(torch, kind)
    model = torch_model(torch, "cnn").to(dtype)
    torch.onnx.export(model, (torch.zeros(IMAGE, dtype=dtype),), tmp_path / "net.onnx", dynamo=False)
    assert_verifies(tmp_path / "net.onnx", calling(torch, model, dtype))


def test_a_module_is_taken_in_inference_mode_and_left_as_it_was(torch):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Dropout(), torch.nn.ReLU(), torch.nn.Linear(3, 1))
    top = float(calling(torch, model.eval())(np.zeros(2))[0])
    model.train()[0].eval()
    assert relucid.verify(model, box([0, 0], 1e-3) & (Y[0] >= top + 0.01)).verdict == "unsat"
    assert [layer.training for layer in model] == [False, True, True, True]


def test_a_module_needs_a_shape_or_an_example_unless_it_starts_with_linear(torch):
    model = torch.nn.Conv2d(2, 1, 3)
    with pytest.raises(InputError, match="input_shape"):
        relucid.load_network(model)
    with pytest.raises(InputError, match=r"cannot export the module on an input of shape \[1, 5, 6, 6\]"):
        relucid.load_network(model, input_shape=(1, 5, 6, 6))
    assert_verifies(model, calling(torch, model), input_shape=IMAGE)
    assert_verifies(model, calling(torch, model), example=np.zeros(IMAGE))


def test_an_example_of_token_numbers_stays_whole(torch):
    model = torch.nn.Embedding(4, 2)
    network = relucid.load_network(model, example=torch.tensor([[0, 1]]))
    assert network([3, 2]).tolist() == model.weight[[3, 2]].ravel().tolist()


def test_tensors_serve_as_inputs_and_as_numbers(torch):
    network = relucid.load_network(chain([1, 2], node("Relu")))
    point, label = torch.tensor([0.2, 0.6], requires_grad=True), torch.tensor(1)
    results = [relucid.robust(network, point, torch.tensor(each), label=label, threads=1) for each in (0.1, 0.3)]
    assert [each.holds for each in results] == [True, False]
    with pytest.raises(InputError, match="NumPy array"):
        relucid.robust(network, point.bfloat16(), 0.1)


def test_a_branch_on_the_input_is_not_traced_away(torch):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x + 100 if x.sum() > 0.5 else x + 1

    with pytest.raises(InputError, match="cannot export"):
        relucid.load_network(Branching(), input_shape=(1, 1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("task", ["binary", "named classes", "several labels", "regression"])
def test_scikit_learns_perceptrons(task, dtype):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.neural_network import MLPClassifier, MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x, y = np.random.default_rng(0).normal(2, 3, (30, 3)).astype(dtype), np.arange(30) % 3
    targets = {
        "binary": y % 2,
        "named classes": np.array(["c", "a", "b"])[y],
        "several labels": np.eye(3, dtype=int)[y],
    }
    kind = MLPClassifier if task in targets else MLPRegressor
    pipeline = make_pipeline(StandardScaler(), kind(hidden_layer_sizes=[4], max_iter=5, random_state=0))
    model = skl2onnx.to_onnx(pipeline.fit(x, targets.get(task, y)), x[:1])
    network = assert_verifies(model, pipeline.predict_proba if task in targets else pipeline.predict)
    if task in targets:
        position = int(pipeline.predict_proba(x[:1]).argmax())
        label = "abc"[position] if task == "named classes" else position
        assert relucid.robust(network, x[0], 1e-4, label=label, value_range=(-99, 99)).verdict == "unsat"


def test_a_channels_last_graph_as_tf2onnx_writes_it():
    w = np.random.default_rng(0).normal
    model = chain(
        ["unk__6", 6, 6, 2],
        node("Mul", 1 / 255),
        node("Sub", w(size=2)),
        node("Transpose", perm=[0, 3, 1, 2]),
        node("Conv", w(size=(3, 2, 3, 3)), w(size=3), auto_pad="SAME_UPPER"),
        RELU,
        node("MaxPool", kernel_shape=[2, 2], strides=[2, 2]),
        node("Transpose", perm=[0, 2, 3, 1]),
        node("Reshape", np.array([-1, 27])),
        node("MatMul", w(size=(27, 4)) / 9),
        node("Add", w(size=4)),
        node("Softmax"),
        opset=13,
    )
    assert assert_verifies(model, lambda x: run(model, [x])).input_shape == (1, 6, 6, 2)


HALF, SINGLE, DOUBLE = (node("Cast", to=kind) for kind in (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE))


@pytest.mark.parametrize(
    ("dtype", "steps", "precision"),
    [
        (np.float16, [node("Add", 4096.0), RELU, node("Sub", 4096.0)], "float16"),
        (np.float32, [HALF, RELU, SINGLE], "float16"),
        (np.float64, [SINGLE, RELU, DOUBLE], "float32"),
    ],
)
def test_a_proof_names_the_coarsest_type_and_covers_it(dtype, steps, precision):
    model = chain([1, 1], *steps, dtype=dtype)
    formula = box(0.5, 0.7501) & (Y[0] > 0.7501 + 1e-12)
    assert relucid.verify(model, formula, arithmetic="real").reason.endswith("over the real numbers.")
    assert relucid.verify(model, formula, arithmetic=precision).verdict != "unsat"
    result = relucid.verify(model, box(0.5, 0.75) & (Y[0] > 200), arithmetic=precision)
    assert (result.verdict, result.arithmetic) == ("unsat", precision) and f"in {precision}" in result.reason
    other = next(each for each in ("float16", "float32", "float64") if each not in (precision, dtype.__name__))
    with pytest.raises(InputError, match=f"needs a {other} model, and this one is {precision}"):
        relucid.verify(model, formula, arithmetic=other)


@pytest.mark.parametrize("last", ["Relu", "Sigmoid", "Softmax", "HardSwish"])
def test_the_float16_error_terms_cover_onnxruntime(last):
    random = np.random.default_rng(0)
    model = chain([1, 4], dense(random.normal(size=(3, 4))), node("LeakyRelu"), node(last), dtype=np.float16)
    points = random.normal(size=(40, 4)) * 10.0 ** random.integers(-7, 3, (40, 1))
    assert_encloses_onnxruntime(model, points.astype(np.float16))


def test_float16_probabilities_tie_sooner():
    model = chain([1, 1], dense([[2**-12], [0]]), node("Softmax"), dtype=np.float16)
    results = [relucid.robust(model, [0.5], 0.1, label=0, arithmetic=each) for each in ("real", None)]
    assert [(each.verdict, each.arithmetic) for each in results] == [("unsat", "real"), ("sat", "float16")]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_reduced_copy_keeps_a_final_log_softmax(tmp_path, dtype):
    w = np.random.default_rng(0).normal
    steps = node("Conv", w(size=(2, 1, 2, 2))), RELU, node("Flatten"), dense(w(size=(3, 8))), node("LogSoftmax")
    model, x = chain([1, 1, 3, 3], *steps, dtype=dtype), w(size=9)
    onnx.save(model, tmp_path / "net.onnx")
    relucid.reduce(tmp_path / "net.onnx", "prune-weights", amount=0.1, out=tmp_path / "small.onnx")
    np.testing.assert_allclose(np.exp(relucid.load_network(tmp_path / "small.onnx").run(x)).sum(), 1, atol=1e-2)


def test_a_reduced_copy_keeps_elu_and_gelu(tmp_path):
    w = np.random.default_rng(0).normal
    model = chain([1, 2], dense(w(size=(3, 2))), node("Elu"), dense(w(size=(3, 3))), node("Gelu"), opset=20)
    relucid.reduce(model, "exact", query=box([-2, -2], 2), out=tmp_path / "copy.onnx")
    points = np.clip(w(size=(9, 2)), -2, 2)
    np.testing.assert_allclose(run(onnx.load(tmp_path / "copy.onnx"), points), run(model, points), atol=1e-4)
