"""The rest of PyTorch keeps working under tenon.torch.enable(): autograd, transforms, compilers and training."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tenon
from torch_support import assert_like_stock, assert_same, enabled, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
FORWARD = ["conv", "conv_transpose", "max_pool", "max_unpool"]
BACKWARD = [f"{name}_backward" for name in FORWARD]


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(3, 16, 4, 2, 1), nn.ConvTranspose2d(16, 3, 4, 2, 1)
        self.middle = nn.ConvTranspose2d(16, 16, 3, 1, 1)
        self.pool, self.unpool = nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2)

    def forward(self, x):
        x, indices = self.pool(self.down(x).tanh())
        return self.up(self.unpool(self.middle(x).tanh(), indices))


class Recurrent(nn.Module):
    def __init__(self, projection):
        super().__init__()
        self.lstm, self.cell = nn.LSTM(4, 6, proj_size=projection), nn.LSTMCell(projection or 6, 5)

    def forward(self, x):
        return self.cell(self.lstm(x)[0][-1])


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Autoencoder()


@pytest.fixture
def x():
    return torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(1), requires_grad=True)


def test_double_backward(model, x):
    def run():
        (dx,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), list(model.parameters()))

    assert_like_stock(run, ran=FORWARD + BACKWARD)


def test_modes(model, x):
    assert_like_stock(torch.inference_mode()(lambda: model(x)), ran=FORWARD)
    assert_like_stock(lambda: with_gradients(checkpoint(model, x, use_reentrant=False), [x]), ran=BACKWARD)
    cast = torch.autocast("cpu", torch.bfloat16)(model)
    assert_like_stock(lambda: with_gradients(cast(x), model.parameters()), ran=FORWARD + BACKWARD, tolerance=0.05)


def test_transforms(model, x):
    xs = torch.stack([x, -x]).detach()
    assert_like_stock(lambda: torch.vmap(model)(xs), ran=["conv_transpose", "max_pool"])
    assert_like_stock(lambda: torch.vmap(torch.func.grad(lambda x: model(x).square().sum()))(xs), ran=BACKWARD[:2])
    assert_like_stock(lambda: torch.func.jvp(model, (xs[0],), (xs[1],)), ran=FORWARD)


def test_dispatch_modes_see_the_same_operators(model, x):
    recurrent = Recurrent(3)

    def count():
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
            recurrent(torch.ones(3, 2, 4))
        return counter.get_total_flops()

    assert assert_like_stock(count) > 0


def test_inductor_trains(model, x):
    """Inductor asserts the strides that it expects of each convolution."""
    expected = with_gradients(model(x), model.parameters())
    with enabled():
        actual = with_gradients(torch.compile(model, fullgraph=True)(x), model.parameters())
    assert_same(actual, expected, strides=False)
    assert {*FORWARD[:2], *BACKWARD[:2]} <= set(tenon.stats())


@pytest.mark.filterwarnings("error:Dynamo does not know")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("whole", [False, True])
def test_compiled_lstm_is_traced_as_on_stock(mode, whole):
    from torch._dynamo.backends.common import aot_autograd

    recurrent, x = Recurrent(3 if mode is torch.enable_grad else 0), torch.randn(2, 2, 4)

    def run():
        graphs = []
        backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or graph)
        torch.compiler.reset()
        with mode(), torch._dynamo.config.patch(allow_rnn=whole):
            return torch.compile(recurrent, backend=backend)(x), graphs

    assert_like_stock(run, ran=[] if whole else ["lstm"])


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize("projection", [None, 0, 3])
def test_export_gives_the_same_graphs(model, x, projection):
    model, x = (model, x.detach()) if projection is None else (Recurrent(projection), torch.randn(2, 2, 4))

    def run():
        program = torch.export.export(model, (x,))
        graphs = [program, program.run_decompositions({}), program.run_decompositions()]
        return [each.graph_module.code for each in graphs], program.module()(x)

    assert_like_stock(run, ran=FORWARD if projection is None else ["lstm"])


def train(model, batches):
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3, fused=True), []
    for x in batches:
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), x)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_training_follows_stock(model):
    batches = [F.interpolate(torch.randn(8, 3, 4, 4), size=16, mode="bilinear") for _ in range(200)]
    expected = train(copy.deepcopy(model), batches)
    with enabled():
        losses = train(model, batches)
    assert tenon.stats() == {name: 400 if "transpose" in name else 200 for name in FORWARD + BACKWARD}
    assert losses[-10:].mean() < 0.25 * losses[0]
    torch.testing.assert_close(losses[:10], expected[:10], rtol=1e-4, atol=0)
    # Once rounding picks another maximum in some window, the two runs drift a little.
    torch.testing.assert_close(losses.view(-1, 10).mean(1), expected.view(-1, 10).mean(1), rtol=0.03, atol=0)


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.images, self.sequences = Autoencoder(), Recurrent(3)

    def forward(self, seed):
        generator = torch.Generator().manual_seed(seed)
        images, sequences = (torch.randn(shape, generator=generator) for shape in [(2, 3, 8, 8), (3, 2, 4)])
        return self.images(images).square().mean() + self.sequences(sequences)[0].square().mean()


def distributed_worker(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = Both()
    expected = torch.autograd.grad((model(0) + model(1)) / 2, list(model.parameters()))
    with enabled():
        parallel = nn.parallel.DistributedDataParallel(model)
        parallel(rank).backward()
    assert_same([param.grad for param in model.parameters()], expected)
    assert {*BACKWARD, "lstm_backward"} <= set(tenon.stats())
    torch.distributed.destroy_process_group()


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(distributed_worker, (tmp_path / "store",), nprocs=2)


@pytest.mark.parametrize(
    ("function", "taken"),
    [
        (F.elu, True),
        (lambda x: F.elu(x[..., 2:-1], 0.5), True),
        (lambda x: F.pad(x, (3, 0), "reflect"), True),
        (lambda x: F.pad(x.mT.contiguous().mT, (0, 4999), "reflect"), True),
        (lambda x: F.pad(x.flatten(0, 1), (5, 6), "replicate"), True),
        (lambda x: F.elu(x.mT), False),
        (lambda x: F.elu(x.view(2, 2, 2, 2, 2, 2, 2, 5, 125)), False),
        (lambda x: F.pad(x, (0, 5000), "replicate"), False),
        (lambda x: F.pad(x, (0, 5000), "reflect"), False),
    ],
)
def test_a_codec_s_elu_and_padding(function, taken):
    x = torch.randn(2, 8, 5000) * torch.logspace(-6, 2, 5000)
    x[0, 0, 7:9] = torch.tensor([torch.nan, -torch.inf])
    x.requires_grad_()
    assert_like_stock(lambda: with_gradients(function(x), [x]), may_raise=not taken)
    assert ("graph" in tenon.stats()) == taken
