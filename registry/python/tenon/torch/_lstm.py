"""The hooks for nn.LSTM and nn.LSTMCell.

ATen composes these from small operators above autograd, so Tenon's kernels stand there too and record their own
gradient. They are in Python because only there can a kernel see what else the dispatcher has in store for a call.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from itertools import compress
from operator import itemgetter, or_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

from tenon import _core
from tenon._arrays import FRESH, cell_slots
from tenon.torch._eager import eager

aten = torch.ops.aten

# Any other key marks a subclass, a mode, a transform or a lazy view, which must see stock's small operators.
_PLAIN_KEYS = ("CPU", "AutogradCPU", "AutocastCPU", "ADInplaceOrView", "BackendSelect")
_SPECIAL = ~reduce(or_, (DispatchKeySet(getattr(DispatchKey, key)) for key in _PLAIN_KEYS)).raw_repr()
_CAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _Declined(Exception):
    """The call is for the stock kernel, for the reason given."""


@lru_cache
def _slot_picker(count: int, cells: int) -> Callable[[Sequence[Any]], Any]:
    """Return what spreads the parameters, followed by a None, over the operator's slots."""
    if not 0 < cells <= count or count % cells:
        raise ValueError(f"lstm: {count} parameters do not fit {cells} layers and directions")
    each = count // cells
    slots = (slot for at in range(0, count, each) for slot in cell_slots(range(at, at + each)))
    return itemgetter(*(count if slot is None else slot for slot in slots))


class Network(NamedTuple):
    """What an LSTM is besides its `tensors`: x, which is time-major or packed, h0, c0 and the parameters."""

    layers: int
    bidirectional: bool
    batch_sizes: Tensor | None = None
    serving: bool = False  # Its module is in eval mode, so a gradient is unlikely to be asked for.

    def slots(self, params: Sequence[Any]) -> Any:
        return _slot_picker(len(params), self.layers << self.bidirectional)((*params, None))

    def run(self, tensors: Sequence[Tensor], training: bool) -> tuple[Any, ...]:
        """Return y, h, c and, if training, what `gradients` needs."""
        inputs = (*tensors[:3], None, self.batch_sizes, *self.slots(tensors[3:]))
        storage = _core.frozen(tensors[3])
        attrs = {"direction": "bidirectional" if self.bidirectional else None, "weight_storage": storage}
        outputs = (FRESH, FRESH, FRESH, FRESH) if training else (FRESH, FRESH, FRESH)
        return _core.run("lstm", inputs, outputs, attrs, training and storage is None)

    def gradients(
        self, tensors: Sequence[Tensor], saved: Tensor | None, grads: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Any]:
        """Return the gradient of each tensor that is wanted, given those of y, h and c."""
        saved = self.run(tensors, training=True)[3] if saved is None else saved
        inputs = (*tensors[:3], None, self.batch_sizes, saved, *grads, *self.slots(tensors[3:]))
        requests = [FRESH if want else None for want in wanted]
        attrs = {"direction": "bidirectional" if self.bidirectional else None}
        results = _core.run("lstm_backward", inputs, (*requests[:3], *self.slots(requests[3:])), attrs, True)
        return _spread([result for result in results if result is not None], wanted)

    def stock_gradients(
        self, tensors: Sequence[Tensor], grads: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Any]:
        """As `gradients`, from stock's small operators, which can be differentiated again and batched."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            inputs = [tensor.view_as(tensor) for tensor in tensors]  # Apart, should one tensor be given twice.
            x, h0, c0, *params = (tensor.to(inputs[3].dtype) for tensor in inputs)
            has_biases = any(param.dim() == 1 for param in params)
            rest = ([h0, c0], params, has_biases, self.layers, 0.0, True, self.bidirectional)
            if self.batch_sizes is None:
                results = _compose(aten.lstm.input, x, *rest, False)
            else:
                results = _compose(aten.lstm.data, x, self.batch_sizes, *rest)
        reached = [grad is not None for grad in grads]
        found = torch.autograd.grad(
            list(compress(results, reached)),
            list(compress(inputs, wanted)),
            [grad for grad in grads if grad is not None],
            create_graph=create_graph,
            allow_unused=True,
        )
        return _spread(found, wanted)


def _compose(op: Any, *args: Any) -> Any:
    """Run stock's kernel."""
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args)


def _spread(values: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if want else None for want in wanted]


def _is_special(tensor: Tensor | None) -> bool:
    return tensor is not None and bool(torch._C._dispatch_keys(tensor).raw_repr() & _SPECIAL)


class TenonLSTM(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, network: Network, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y, h, c, *saved = network.run(tensors, training=not network.serving)
        ctx.network = network
        ctx.save_for_backward(saved[0] if saved else None, *tensors)
        ctx.set_materialize_grads(False)
        return y, h, c

    @staticmethod
    @eager
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        saved, *tensors = ctx.saved_tensors
        wanted = ctx.needs_input_grad[1:]
        if any(wanted[3:]):
            for param in tensors[3:]:
                _core.thaw(param)  # An optimizer is about to change it.
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled() or forward_ad._current_level >= 0 or any(map(_is_special, grads)):
            _core.note_declined("lstm_backward", "the gradient is to be differentiated, traced or batched")
            return None, *ctx.network.stock_gradients(tensors, grads, wanted)
        return None, *ctx.network.gradients(tensors, saved, grads, wanted)


def _is_recorded(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _layers(network: Network, *tensors: Tensor) -> tuple[Tensor, ...]:
    if _is_recorded(tensors):
        return TenonLSTM.apply(network, *tensors)  # type: ignore[no-any-return]
    return network.run(tensors, training=False)


def _layers_with_dropout(
    network: Network, x: Tensor, h0: Tensor, c0: Tensor, params: Sequence[Tensor], dropout: float
) -> tuple[Tensor, ...]:
    """One layer at a time. The masks are drawn as stock draws them, so a seed gives the same ones."""
    each, directions = len(params) // network.layers, 1 << network.bidirectional
    if not h0.dim() == c0.dim() == 3 or not len(h0) == len(c0) == network.layers * directions:
        raise _Declined("the number of states does not fit the layers")
    states = []
    for layer in range(network.layers):
        x = torch.dropout(x, dropout, True) if layer else x
        cells = slice(layer * directions, (layer + 1) * directions)
        own = params[layer * each : (layer + 1) * each]
        x, h, c = _layers(network._replace(layers=1), x, h0[cells], c0[cells], *own)
        states.append((h, c))
    return x, *map(torch.cat, zip(*states, strict=True))


def _check(x: Tensor, hx: Sequence[Tensor], params: Sequence[Tensor], casting: bool) -> None:
    """The plugin takes more than stock does; what stock refuses must still raise its error."""
    if len(hx) != 2 or not x.numel():
        raise _Declined("x is empty or there are not two states")
    dtype = params[0].dtype
    for tensor in params if casting else (x, *hx, *params):
        if tensor.dtype is not dtype:
            raise _Declined("the tensors differ in dtype")
    if casting and any(tensor.dtype not in _CAST_DTYPES for tensor in (x, *hx, params[0])):
        raise _Declined("autocast leaves a tensor's dtype as it is")


@lru_cache
def _probe_autocast(dtypes: tuple[torch.dtype, ...], *settings: Any) -> tuple[torch.dtype, torch.dtype] | None:
    """Return the dtypes of stock's h and c for a padded LSTM without projection, or None if it fails on such a one.

    They depend on whether it picks oneDNN, and that on the CPU, the release and the `settings`.
    """
    shapes = [(1, 1, 1)] * 3 + [(4, 1)]
    x, h, c, weight = (torch.zeros(s, dtype=dtype, device="cpu") for s, dtype in zip(shapes, dtypes, strict=True))
    try:
        _, h, c = _compose(aten.lstm.input, x, [h, c], [weight, weight], False, 1, 0.0, False, False, False)
    except RuntimeError:
        return None
    return h.dtype, c.dtype


def _autocast(x: Tensor, h0: Tensor, c0: Tensor, weight: Tensor, projected: bool, padded: bool) -> tuple[Tensor, ...]:
    """Give the inputs the dtypes of stock's results. Its products have the low precision, and the rest is promoted."""
    low = torch.get_autocast_dtype("cpu")
    wide = torch.promote_types(c0.dtype, low)
    found: tuple[torch.dtype, torch.dtype] | None = (low if projected else wide, wide)
    if padded and not projected:
        dtypes = (x.dtype, h0.dtype, c0.dtype, weight.dtype)
        found = _probe_autocast(dtypes, low, torch.is_grad_enabled(), torch.backends.mkldnn.enabled)
    if found is None:
        raise _Declined("PyTorch has no such LSTM under autocast")
    return x.to(found[0]), h0.to(found[0]), c0.to(found[1])


def _sequence(
    network: Network, x: Tensor, hx: list[Tensor], params: list[Tensor], has_biases: bool, dropout: float
) -> tuple[Tensor, ...]:
    projected = len(params) / (max(network.layers, 1) << network.bidirectional) - 2 - 2 * has_biases
    if projected not in (0, 1):
        raise _Declined("the number of parameters does not fit the layers")
    casting = torch.is_autocast_enabled("cpu")
    _check(x, hx, params, casting)
    h0, c0 = hx
    if casting:
        x, h0, c0 = _autocast(x, h0, c0, params[0], bool(projected), network.batch_sizes is None)
    if dropout and network.layers > 1:
        return _layers_with_dropout(network, x, h0, c0, params, dropout)
    return _layers(network, x, h0, c0, *params)


def _lstm_input(
    x: Tensor,
    hx: list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    x = x.transpose(0, 1) if batch_first else x  # Stock's y is time-major in memory too.
    y, h, c = _sequence(
        Network(layers, bidirectional, None, not train), x, hx, params, has_biases, dropout if train else 0
    )
    return y.transpose(0, 1) if batch_first else y, h, c


def _lstm_data(
    x: Tensor,
    batch_sizes: Tensor,
    hx: list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    network = Network(layers, bidirectional, batch_sizes, not train)
    return _sequence(network, x, hx, params, has_biases, dropout if train else 0)


def _lstm_cell(
    x: Tensor, hx: list[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if (b_ih is None) != (b_hh is None):
        raise _Declined("the cell has one bias of two")
    params = (w_ih, w_hh) if b_ih is None or b_hh is None else (w_ih, w_hh, b_ih, b_hh)
    casting = torch.is_autocast_enabled("cpu")
    _check(x, hx, params, casting)
    h, c = hx
    if casting:
        x, h, c = _autocast(x, h, c, w_ih, projected=False, padded=False)
    if _is_recorded((x, h, c, *params)):
        network = Network(1, False, None, _core.in_eval_mode())
        _, h, c = _layers(network, x.unsqueeze(0), h.unsqueeze(0), c.unsqueeze(0), *params)
        return h.squeeze_(0), c.squeeze_(0)
    # Making views would take as long as a small cell does.
    attrs = {"weight_storage": _core.frozen(w_ih)}
    _, h, c = _core.run("lstm", (x, h, c, None, None, *params), (None, FRESH, FRESH), attrs, False, False, 3)
    return h, c


def _pass_on(op: Any, keys: DispatchKeySet, args: tuple[Any, ...]) -> Any:
    """Do what the dispatcher would have done without the hook."""
    if keys.highestPriorityTypeId() == DispatchKey.BackendSelect:
        return op.redispatch(keys.remove(DispatchKey.BackendSelect), *args)
    if torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PythonDispatcher):
        return op.decompose(*args)  # Compilers have a composition of their own.
    return _compose(op, *args)


def _hook(op: Any, take: Callable[..., Any]) -> Callable[..., Any]:
    @eager
    def kernel(keys: DispatchKeySet, *args: Any) -> Any:
        if not _core.taking():
            return _pass_on(op, keys, args)
        try:
            if keys.raw_repr() & _SPECIAL or forward_ad._current_level >= 0 or torch._C._is_tracing():
                raise _Declined("the call is being traced or transformed, or a tensor is not a plain one on the CPU")
            return take(*args)
        except _Declined as reason:
            _core.note_declined("lstm", str(reason))
        except (ValueError, MemoryError) as error:
            # The plugin has declined, or the call is bad and stock is to say so. Any other is a signal handler's.
            if not str(error).startswith("lstm: "):
                raise
        return _pass_on(op, keys, args)

    return kernel


def install(library: torch.library.Library) -> None:
    """Register the kernels.

    Inference mode skips the autograd key, so they stand at BackendSelect too. At CPU they would stop compilers and
    torch.export from decomposing the operators.
    """
    for op, take in (
        (aten.lstm.input, _lstm_input),
        (aten.lstm.data, _lstm_data),
        (aten.lstm_cell.default, _lstm_cell),
    ):
        for key in ("AutogradCPU", "BackendSelect"):
            library.impl(op, _hook(op, take), key, with_keyset=True)
