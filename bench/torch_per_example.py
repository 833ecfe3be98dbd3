"""The peers of `per_example.py` in PyTorch. Each function gives a contender's `prepare`."""

import warnings

import torch
from torch import nn

from torch_layers import on_the_device

warnings.filterwarnings(
    "ignore", "Secure RNG|Full backward hook|There is a performance drop|grad and param do not obey"
)


def _with_hooks_in_mind(work, weights):
    """The model, with no result written over another."""
    model, device = on_the_device(work.layers, weights)
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = False
    return model, device


def _batches(x, labels, size, device):
    x, labels = torch.tensor(x, device=device), torch.tensor(labels, device=device).long()
    x = x.permute(0, 3, 1, 2) if x.ndim == 4 else x
    return list(zip(x.split(size), labels.split(size), strict=True))


def in_opacus(work, weights, mode, length):
    """A clipped step of SGD, with no noise."""
    from opacus import PrivacyEngine

    model, device = _with_hooks_in_mind(work, weights)
    start, loss_of = [weight.detach().clone() for weight in model.parameters()], nn.CrossEntropyLoss()
    private, optimizer, *others = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), work.rate, foreach=True),
        criterion=loss_of,
        data_loader=torch.utils.data.DataLoader(range(work.batch), work.batch),
        noise_multiplier=0,
        max_grad_norm=length,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    if mode == "ghost":
        loss_of = others[0]

    def step(x, labels):
        optimizer.zero_grad()
        (loss := loss_of(private(x), labels)).backward()
        optimizer.step()
        return loss.item()

    def prepare(x, labels):
        batches = _batches(x, labels, work.batch, device)

        def run():
            for weight, first in zip(model.parameters(), start, strict=True):
                weight.data.copy_(first)
            return sum(step(*batch) for batch in batches) / len(batches)

        return run

    return prepare


def in_backpack(work, weights, quantity):
    """The gradient and one quantity. The result is the quantity's sum, in funnet's convention."""
    import backpack

    model, device = _with_hooks_in_mind(work, weights)
    channels = 1
    for at, (kind, *args) in enumerate(work.layers):
        if kind == "conv":
            channels = args[0]
        if kind == "flatten":  # BackPACK needs PyTorch's own, which takes the channels first.
            model[at], kernel = nn.Flatten(), model[at + 1].weight
            kernel.data = kernel.data.unflatten(1, (-1, channels)).mT.flatten(1)
    model, loss_of = backpack.extend(model), backpack.extend(nn.CrossEntropyLoss())
    positions = {}  # BackPACK's first factor is a sum over these, and funnet's is a mean.
    for module in model.modules():
        if hasattr(module, "weight"):
            module.register_forward_hook(lambda module, x, y: positions.update({module: y[0, 0].numel()}))
    extensions = backpack.extensions
    extension = dict(norms=extensions.BatchL2Grad, squares=extensions.SumGradSquared, factors=extensions.KFAC)

    def measure(x, labels):
        model.zero_grad()
        with backpack.backpack(extension[quantity]()):
            loss_of(model(x), labels).backward()
        if quantity == "norms":
            return len(x) * sum(weight.batch_l2 for weight in model.parameters()).sqrt().sum()
        if quantity == "squares":
            return len(x) * sum(weight.sum_grad_squared.sum() for weight in model.parameters())
        return sum(module.weight.kfac[1].trace() / count for module, count in positions.items())

    def prepare(x, labels):
        batches = _batches(x, labels, work.batch, device)
        return lambda: sum(float(measure(*batch)) for batch in batches)

    return prepare
