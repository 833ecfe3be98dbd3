"""SmolLM2-135M and T5-small beside Transformers and PEFT, in float32: decoding, and a step of LoRA.

The contenders take turns, round after round, and each figure is a median. PyTorch gets its best of eager and
`torch.compile`, and Transformers its best of `generate` and a bare loop over its own cache.
"""

import argparse
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import peft
import torch
import transformers

import funnet as fn

sys.path.append(str(Path(__file__).parent.parent / "examples" / "pretrained"))
import smollm2
import t5

KEY, NEW, BATCH, CONTEXT, STEPS = jax.random.key(0), 32, 2, 128, 4
PARTS = ["decoding", "translating", "lora"]
ADAPTED = {
    "query and value": (["*/query", "*/value"], ["q_proj", "v_proj"]),
    "every kernel": (None, "all-linear"),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
args = parser.parse_args()
weights, rng = jax.device_put(smollm2.port(smollm2.published())), np.random.default_rng(0)


def theirs():
    return transformers.AutoModelForCausalLM.from_pretrained(smollm2.NAME, dtype=torch.float32)


def medians(contenders):
    """Each contender's seconds, and its last result. Two calls that are not timed compile it."""
    seconds, results = {name: [] for name in contenders}, {}
    for _ in range(2 + args.rounds):
        for name, run in contenders.items():
            time.sleep(0.1)  # The other library's threads stop spinning.
            began = time.perf_counter()
            results[name] = run()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(each[2:]) for name, each in seconds.items()}, results


def report(title, seconds):
    print(f"\n{title}")
    for name, value in seconds.items():
        print(f"  {name:42}{1000 * value:9.1f} ms {value / seconds['funnet']:6.2f}×", flush=True)


def generated(ids, steps):
    return np.asarray(fn.generate(smollm2.net, weights, ids, steps=steps))


@torch.no_grad()
def bare_loop(model, step, make_cache, ids, steps):
    cache, tokens = make_cache(), [torch.tensor(ids)]
    for forward in [model] + [step] * (steps - 1):
        logits = forward(tokens[-1], cache=cache, logits_to_keep=1).logits
        tokens.append(logits[:, -1].argmax(-1, keepdim=True))
    return torch.cat(tokens[1:], 1).numpy()


def their_generate(model, ids, steps):
    given = torch.tensor(ids)
    options = dict(
        max_new_tokens=steps, eos_token_id=None, do_sample=False, attention_mask=torch.ones_like(given)
    )
    return model.generate(given, **options)[:, -steps:].numpy()


def emptied(cache):
    cache.reset()
    return cache


def decoding():
    model = theirs().eval()
    for batch in 1, 8:
        ids = rng.integers(100, 40000, (batch, 20))
        growing = partial(transformers.DynamicCache, config=model.config)
        contenders = {
            "funnet": generated,
            "Transformers, generate": partial(their_generate, model),
            "Transformers, bare loop": partial(bare_loop, model, model, growing),
        }
        if not args.no_compile:
            fixed = partial(emptied, transformers.StaticCache(config=model.config, max_cache_len=20 + NEW))
            compiled = torch.compile(model, dynamic=False)
            contenders["Transformers, compiled, static cache"] = partial(bare_loop, model, compiled, fixed)
        seconds, tokens = medians({name: partial(run, ids, NEW) for name, run in contenders.items()})
        assert all((each == tokens["funnet"]).all() for each in tokens.values()), "the tokens differ"
        report(f"{NEW} tokens after a prompt of 20, batch {batch}", seconds)

    # The difference between two calls leaves out the prompt. The tokens in it are centred on the position.
    prompts = {position: rng.integers(100, 40000, (1, position - NEW // 2)) for position in (20, 500)}
    seconds, _ = medians(
        {(at, n): partial(generated, prompts[at], n) for at in prompts for n in (1, 1 + NEW)}
    )
    early, late = ((seconds[at, 1 + NEW] - seconds[at, 1]) / NEW for at in prompts)
    print(
        f"\nA token at position 20: {1000 * early:.1f} ms; at 500: {1000 * late:.1f} ms, {late / early:.2f}×"
    )


@torch.no_grad()
def bare_translation(model, step, source, steps):
    encoded, cache = model.encoder(**source), None
    tokens = [torch.full((len(source["input_ids"]), 1), t5.START)]
    for forward in [model] + [step] * (steps - 1):
        given = dict(attention_mask=source["attention_mask"], encoder_outputs=encoded, cache=cache)
        found = forward(decoder_input_ids=tokens[-1], **given)
        cache = found.cache
        tokens.append(found.logits[:, -1].argmax(-1, keepdim=True))
    return torch.cat(tokens[1:], 1).numpy()


def translating(batch, length):
    """Sources of up to `length` tokens, padded to that."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(t5.NAME, dtype=torch.float32).eval()
    ids, mask = (
        rng.integers(100, 30000, (batch, length)),
        np.arange(length) < length - np.arange(batch)[:, None],
    )
    source = dict(input_ids=torch.tensor(ids), attention_mask=torch.tensor(mask).long())
    own, starts = jax.device_put(t5.port(t5.published())), np.full((batch, 1), t5.START)
    options = dict(max_new_tokens=NEW, eos_token_id=None, do_sample=False, num_beams=1)
    contenders = {
        "funnet": lambda: np.asarray(
            fn.generate(t5.net, own, starts, context=fn.Padded(ids, mask), steps=NEW)
        ),
        "Transformers, generate": lambda: model.generate(**source, **options)[:, 1:].numpy(),
        "Transformers, bare loop": partial(bare_translation, model, model, source, NEW),
    }
    if not args.no_compile:
        torch.compiler.reset()
        compiled = torch.compile(model)
        contenders["Transformers, compiled"] = partial(bare_translation, model, compiled, source, NEW)
    seconds, tokens = medians(contenders)
    assert all((each == tokens["funnet"]).all() for each in tokens.values()), "the tokens differ"
    report(f"T5: {NEW} tokens from a source of {length}, batch {batch}", seconds)


def lora(title, path, modules):
    spans = rng.integers(100, 40000, (STEPS * BATCH, CONTEXT + 1))
    net, start = fn.lora(smollm2.net, weights, rank=8, alpha=16, path=path, key=KEY)
    recipe = dict(loss=fn.softmax_cross_entropy(), optimizer=optax.adamw(1e-4), batch_size=BATCH, epochs=1)
    model = peft.get_peft_model(theirs(), peft.LoraConfig(r=8, lora_alpha=16, target_modules=modules)).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert sum(map(torch.numel, trained)) == fn.summary(net, spans[:1]).trainable
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)

    def loss(batch):
        logits = model(batch[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    def their_steps(loss):
        for batch in torch.tensor(spans).split(BATCH):
            optimizer.zero_grad()
            loss(batch).backward()
            optimizer.step()

    contenders = {
        "funnet": lambda: fn.train(
            net, start, (spans[:, :-1], spans[:, 1:]), **recipe, key=KEY, progress=False
        ),
        "PEFT": partial(their_steps, loss),
    }
    if not args.no_compile:
        torch.compiler.reset()
        contenders["PEFT, compiled"] = partial(their_steps, torch.compile(loss, dynamic=False))
    seconds = {name: value / STEPS for name, value in medians(contenders)[0].items()}
    report(f"A step of LoRA on {title}, rank 8, {BATCH} × {CONTEXT} tokens", seconds)


if "decoding" in args.only:
    decoding()
if "translating" in args.only:
    for sizes in (1, 32), (8, 32), (8, 256):
        translating(*sizes)
if "lora" in args.only:
    for title, choices in ADAPTED.items():
        lora(title, *choices)
