"""Hold each network's outputs, the gradient of every weight and any generated tokens against PyTorch's.

An error is the length of the difference over the length of PyTorch's array. One over 1e-3 fails.

ResNet-18 in training mode is compared in float64. There, float32 rounding alone moves some of
PyTorch's own gradients by several percent, so two float32 results say little about each other. For T5,
funnet's float32 is held against PyTorch's float64, since PyTorch's float32 may put a ReLU's input on the
other side of zero.
"""

import sys

import jax
import numpy as np
import timm
import torch
import transformers

import distilgpt2
import funnet as fn
import resnet18
import smollm2
import t5

LIMIT = 1e-3


def error(ours, theirs):
    theirs = theirs.detach().numpy().astype(np.float64)
    return np.linalg.norm(np.asarray(ours) - theirs) / np.linalg.norm(theirs)


def in_pytorch_layout(grads, port, parameters, others):
    """Undo `port`, by porting each entry's number. Every parameter's entry must turn up exactly once."""
    ends = np.cumsum([parameter.numel() for parameter in parameters.values()])
    numbers = {name: np.full(np.shape(tensor), ends[-1], np.int32) for name, tensor in others.items()}
    for (name, parameter), end in zip(parameters.items(), ends, strict=True):
        numbers[name] = np.arange(end - parameter.numel(), end, dtype=np.int32).reshape(parameter.shape)
    places, values = (
        np.concatenate([np.ravel(a) for a in jax.tree.leaves(t)]) for t in (port(numbers), grads)
    )
    assert (np.bincount(places, minlength=ends[-1])[: ends[-1]] == 1).all(), "a weight is lost or used twice"
    flat = np.empty(ends[-1] + 1, values.dtype)
    flat[places] = values
    return {name: flat[numbers[name]] for name in parameters}


def report(title, module, model, x, target, mode, theirs, loss):
    """`theirs` and `loss` are the output and the mean loss that `model` gave."""
    tensors = module.published()
    run = jax.jit(fn.backprop(module.net, fn.softmax_cross_entropy()))
    found = run(
        jax.tree.map(lambda a: a.astype(theirs.detach().numpy().dtype), module.port(tensors)), x, target, mode
    )
    model.zero_grad()
    loss.backward()
    parameters = dict(model.named_parameters())
    grads = in_pytorch_layout(found.grads, module.port, parameters, tensors)
    errors = {name: error(grads[name], parameter.grad) for name, parameter in parameters.items()}
    output = error(
        found.output.values[target.mask] if isinstance(target, fn.Padded) else found.output, theirs
    )
    worst = max(errors, key=errors.get)
    print(f"{title}: output {output:.1e}; {len(errors)} gradients, at worst {errors[worst]:.1e} ({worst})")
    return all(value <= LIMIT for value in (output, *errors.values()))


def language(module):
    """Two sentences of unequal length in one batch, which PyTorch is given one at a time."""
    model = transformers.AutoModelForCausalLM.from_pretrained(module.NAME, dtype=torch.float32).eval()
    texts = [
        "A layer is three pure functions: init, forward and backward, side by side.",
        "Gradients add up.",
    ]
    ids = transformers.AutoTokenizer.from_pretrained(module.NAME)(texts).input_ids
    logits = torch.cat([model(torch.tensor([row[:-1]])).logits[0] for row in ids])
    following = torch.tensor([token for row in ids for token in row[1:]])
    loss = torch.nn.functional.cross_entropy(logits, following, reduction="sum") / len(ids)
    x, target = fn.Padded.stack(row[:-1] for row in ids), fn.Padded.stack(row[1:] for row in ids)
    is_close = report(module.NAME, module, model, x, target, fn.INFERENCE, logits, loss)
    return same_tokens(module, model, ids) and is_close


def same_tokens(module, model, prompts):
    ours = np.asarray(fn.generate(module.net, module.port(module.published()), prompts, steps=32))
    options = dict(max_new_tokens=32, do_sample=False, eos_token_id=None, pad_token_id=0)
    rows = [torch.tensor([prompt]) for prompt in prompts]
    theirs = [model.generate(row, attention_mask=torch.ones_like(row), **options)[0, -32:] for row in rows]
    same = ours == np.stack(theirs)
    print(f"  {same.sum()} of {same.size} greedy tokens are the same")
    return same.all()


def translation():
    """One padded batch in both libraries. The first sentence is longer than the farthest bucket."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(t5.NAME, dtype=torch.float32).eval()
    first = "A layer is three pure functions, and the network learns from the errors that it makes. " * 8
    texts = [first, "The house is wonderful.", "Gradients add up.", "We will meet at the station at noon."]
    texts[2] += (
        " The committee met on Tuesday, but its members could not agree on how much to spend on schools."
    )
    words = transformers.AutoTokenizer.from_pretrained(t5.NAME)
    given = words(
        [f"translate English to German: {text}" for text in texts], padding=True, return_tensors="pt"
    )
    source = fn.Padded(given.input_ids.numpy(), given.attention_mask.numpy() == 1)

    theirs = model.generate(**given, max_new_tokens=150, do_sample=False, num_beams=1).tolist()
    ours = fn.generate(
        t5.net, t5.port(t5.published()), [[t5.START]] * 4, context=source, steps=150, stop=t5.END
    )
    rows = [row[: row.index(t5.END) + 1] if t5.END in row else row for row in theirs]
    same = np.concatenate(
        [np.equal(row[1:], own[: len(row) - 1]) for row, own in zip(rows, ours, strict=True)]
    )

    ids, target = fn.Padded.stack(row[:-1] for row in rows), fn.Padded.stack(row[1:] for row in rows)
    logits = model.double()(**given, decoder_input_ids=torch.tensor(ids.values)).logits[
        torch.tensor(ids.mask)
    ]
    following = torch.tensor(target.values[target.mask]).roll(1)  # Its own tokens would leave tiny gradients.
    target.values[target.mask] = following
    loss = torch.nn.functional.cross_entropy(logits, following, reduction="sum") / len(rows)
    is_close = report(t5.NAME, t5, model, (source, ids), target, fn.INFERENCE, logits, loss)
    print(f"  {same.sum()} of {same.size} greedy tokens are the same")
    return same.all() and is_close


def vision(mode, dtype):
    model = timm.create_model(resnet18.NAME.removeprefix("timm/"), pretrained=True).train(mode.training)
    model, rng = model.to(getattr(torch, dtype)), np.random.default_rng(0)
    x, labels = rng.normal(size=(4, 224, 224, 3)).astype(dtype), rng.integers(0, 1000, 4)
    logits = model(torch.tensor(x).permute(0, 3, 1, 2))
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
    title = f"{resnet18.NAME}, {'training' if mode.training else 'inference'}, {dtype}"
    with jax.enable_x64(dtype == "float64"):
        return report(title, resnet18, model, x, labels, mode, logits, loss)


languages = [language(smollm2), language(distilgpt2), translation()]
if not all([*languages, vision(fn.INFERENCE, "float32"), vision(fn.training(jax.random.key(0)), "float64")]):
    sys.exit(f"an error is over {LIMIT:g}, or a token differs")
