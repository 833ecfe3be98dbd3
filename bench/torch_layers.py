"""The benchmark's layers in PyTorch, with funnet's weights."""

import jax
import numpy as np
import torch
from torch import nn

from workloads import unrolled


class Function(nn.Module):
    """`function(x, *parts)`, where the parts are modules."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def on_the_device(layers, weights):
    """The model in its best form, and JAX's device. On a GPU, products have the precision that JAX's have."""
    is_tf32 = jax.config.jax_default_matmul_precision not in ("highest", "float32")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_tf32
    torch.backends.cudnn.benchmark = True  # XLA tries cuDNN's algorithms too.
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    return in_pytorch(layers, weights).to(device, memory_format=torch.channels_last), device


def tensors_of(x, labels, size, device):
    """The batches of two NumPy arrays."""
    x, labels = torch.tensor(x, device=device), torch.tensor(labels, device=device).long()
    x = x.permute(0, 3, 1, 2) if x.ndim == 4 else x  # Its channels stay last in memory.
    return list(zip(x.split(size), labels.split(size), strict=True))


def mean_loss(model, x, labels):
    """The cross-entropy, summed over an example's places."""
    logits = model(x)
    rows = (logits.movedim(1, -1) if logits.ndim == 4 else logits).flatten(0, -2)
    return nn.functional.cross_entropy(rows, labels.flatten(), reduction="sum") / len(x)


def as_a_graph(function):
    """`function` of tensors as a CUDA graph. The first call runs it a few times, and then records it."""
    graph, inputs, output = torch.cuda.CUDAGraph(), None, None

    def replay(*tensors):
        nonlocal inputs, output
        if inputs is None:
            inputs, stream = [tensor.clone() for tensor in tensors], torch.cuda.Stream()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                for _ in range(3):
                    function(*inputs)
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                output = function(*inputs)
        for recorded, tensor in zip(inputs, tensors, strict=True):
            recorded.copy_(tensor)
        graph.replay()
        return output.clone()

    return replay


def in_pytorch(layers, weights):
    return nn.Sequential(*(_layer(own, *layer) for layer, own in unrolled(layers, weights)))


def _with(module, **arrays):
    for name, array in arrays.items():
        getattr(module, name).data = torch.tensor(np.asarray(array)).contiguous()
    return module


def _linear(*denses):
    kernel, bias = (np.concatenate([w[name] for w in denses], -1) for name in ("kernel", "bias"))
    return _with(nn.Linear(*kernel.shape), weight=kernel.T, bias=bias)


def _layer(w, kind, *args):
    match kind, *args:
        case "dense", _:
            return _linear(w)
        case "conv", features, window, stride, padding, bias, groups:
            channels = w["kernel"].shape[2] * groups
            conv = nn.Conv2d(channels, features, window, stride, padding, groups=groups, bias=bias)
            return _with(
                conv, weight=w["kernel"].transpose(3, 2, 0, 1), **({"bias": w["bias"]} if bias else {})
            )
        case "conv_transpose2d", *sizes:
            conv = nn.ConvTranspose2d(w["kernel"].shape[2], *sizes)
            return _with(conv, weight=w["kernel"][::-1, ::-1].transpose(2, 3, 0, 1), bias=w["bias"])
        case "pool", *sizes:
            return nn.MaxPool2d(*sizes)
        case "embedding", *sizes:
            return _with(nn.Embedding(*sizes), weight=w["table"])
        case "position_embedding", _:
            return Function(lambda x, own: x + own.weight, _layer(w, "embedding", *w["table"].shape))
        case "reshape", shape:
            return Function(lambda x: x.permute(0, 2, 3, 1).reshape(len(x), *shape))
        case "group_norm", groups:
            return _with(nn.GroupNorm(groups, len(w["scale"])), weight=w["scale"], bias=w["bias"])
        case ("layer_norm" | "batch_norm",):
            norm = nn.LayerNorm if kind == "layer_norm" else nn.BatchNorm2d
            return _with(norm(len(w["scale"])), weight=w["scale"], bias=w["bias"])
        case "lstm", features:
            lstm = nn.LSTM(len(w["input_kernel"]), features, batch_first=True)
            _with(
                lstm,
                weight_ih_l0=w["input_kernel"].T,
                weight_hh_l0=w["hidden_kernel"].T,
                bias_ih_l0=w["bias"],
            )
            lstm.bias_hh_l0.requires_grad_(False).zero_()
            return Function(lambda x, lstm: lstm(x)[0], lstm)
        case "attention", heads, causal:

            def attend(x, project, out):
                q, k, v = project(x).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
                return out(
                    nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
                    .transpose(1, 2)
                    .flatten(2)
                )

            return Function(attend, _linear(w["query"], w["key"], w["value"]), _linear(w["out"]))
        case "sum", *ways:
            return Function(lambda x, a, b: a(x) + b(x), *map(in_pytorch, ways, w[0]))
    return {
        "relu": nn.ReLU(inplace=True),
        "gelu": nn.GELU("tanh"),
        "silu": nn.SiLU(),
        "flatten": Function(lambda x: (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).flatten(1)),
        "mean": Function(lambda x: x.mean((2, 3) if x.ndim == 4 else 1)),
        "last": Function(lambda x: x[:, -1]),
    }[kind]
