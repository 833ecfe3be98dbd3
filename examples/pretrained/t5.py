"""T5-small, an encoder with a decoder, from funnet's parts. Run it to translate English to German."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import funnet as fn

NAME = "google-t5/t5-small"
WIDTH, HEADS, BLOCKS, BUCKETS, FARTHEST, START, END = 512, 8, 6, 32, 128, 0, 1


def bucket(distances, count):
    """Half of the buckets hold one distance each, and the others hold ever more."""
    exact, near = count // 2, np.arange(FARTHEST)
    wide = exact + np.log2(np.maximum(near, 1) / exact) / np.log2(FARTHEST / exact) * exact
    return jnp.take(np.where(near < exact, near, wide).astype(int), distances, mode="clip")


def relative_bias(causal):
    """From a sequence to a learned bias for each head, which goes by how far a key is behind its query."""

    def between(weights, queries, keys):
        behind = queries[:, :, None] - keys[:, None, :]
        both_ways = bucket(abs(behind), BUCKETS // 2) + BUCKETS // 2 * (behind < 0)
        return weights["table"][bucket(behind, BUCKETS) if causal else both_ways].transpose(0, 3, 1, 2)

    def forward(weights, x, mode):
        steps = jnp.arange((x.values if isinstance(x, fn.Padded) else x).shape[1])[None]
        return between(weights, steps, steps)

    layer = fn.lift(forward, lambda key, x: {"table": jnp.zeros((BUCKETS, HEADS))}, name="relative_bias")
    return layer.replace(decode=lambda w, x, state, at: (between(w, at.positions, at.key_positions), ()))


def self_attention(causal):
    def attend(given, query, key, value, mix, out):
        x, bias = given
        q, k, v = (project(x).reshape(*x.shape[:2], HEADS, -1) for project in (query, key, value))
        return out(mix(q, k, v, bias).reshape(x.shape))

    projections = {name: fn.dense(WIDTH, bias=False) for name in ("query", "key", "value", "out")}
    return fn.wire(attend, mix=fn.dot_product_attention(causal=causal, scale=1.0), **projections)


def encoder_block(given, norm, attend, think):
    x, bias = given
    return think(x + attend(norm(x), bias))


def decoder_block(given, norm, attend, second_norm, read, think):
    x, (bias, memory) = given
    x = x + attend(norm(x), bias)
    return think(x + read(second_norm(x), memory))


def encoder_and_decoder(given, encoder_bias, encoder, encoder_norm, decoder_bias, decoder, decoder_norm):
    source, target = given
    memory = encoder_norm(encoder(source, encoder_bias(source)))
    return decoder_norm(decoder(target, (decoder_bias(target), memory))) * WIDTH**-0.5


norm, read = fn.rms_norm(1e-6), fn.attention(HEADS, bias=False, scale=1.0)
think = fn.residual(norm >> fn.dense(4 * WIDTH, bias=False) >> fn.relu() >> fn.dense(WIDTH, bias=False))
encoder = fn.wire(encoder_block, norm=norm, attend=self_attention(causal=False), think=think)
decoder = fn.wire(
    decoder_block, norm=norm, attend=self_attention(causal=True), second_norm=norm, read=read, think=think
)
body = fn.wire(
    encoder_and_decoder,
    encoder_bias=relative_bias(causal=False),
    encoder=fn.repeat(encoder, BLOCKS, side=True),
    encoder_norm=norm,
    decoder_bias=relative_bias(causal=True),
    decoder=fn.repeat(decoder, BLOCKS, side=True),
    decoder_norm=norm,
)
net = fn.tied(fn.embedding(32128, WIDTH), body, context=True)


def published():
    return fn.load(hf_hub_download(NAME, "model.safetensors"))


def port(tensors):
    """The weights of `net`, from PyTorch's by name. Its kernels are `(out, in)`, so they are transposed."""

    def stacked(name, weight="kernel"):
        return {weight: np.stack([tensors[f"{name.format(n)}.weight"].T for n in range(BLOCKS)])}

    def heads(name):
        return {at: stacked(f"{name}.{at[0]}") for at in ("query", "key", "value", "out")}

    weights = {}
    for half in "encoder", "decoder":
        first, second, third = (f"{half}.block.{{}}.layer.{number}" for number in range(3))
        last = second if half == "encoder" else third
        inner, outer = (stacked(f"{last}.DenseReluDense.{name}") for name in ("wi", "wo"))
        weights[half] = {
            "norm": stacked(f"{first}.layer_norm", "scale"),
            "attend": heads(f"{first}.SelfAttention") | {"mix": ()},
            "think": (stacked(f"{last}.layer_norm", "scale"), inner, (), outer),
        }
        table = tensors[f"{first.format(0)}.SelfAttention.relative_attention_bias.weight"]
        weights[f"{half}_bias"] = {"table": table}
        weights[f"{half}_norm"] = {"scale": tensors[f"{half}.final_layer_norm.weight"]}
    weights["decoder"]["second_norm"] = stacked(f"{second}.layer_norm", "scale")
    weights["decoder"]["read"] = heads(f"{second}.EncDecAttention")
    return {"embedding": {"table": tensors["shared.weight"]}, "body": weights}


def tokenizer():
    return Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))


if __name__ == "__main__":
    texts, words = (
        sys.argv[1:] or ["The house is wonderful.", "Every layer has three functions."],
        tokenizer(),
    )
    sources = [words.encode(f"translate English to German: {text}").ids for text in texts]
    weights, starts = jax.device_put(port(published())), [[START]] * len(texts)
    for ids in fn.generate(net, weights, starts, context=sources, steps=64, stop=END):
        print(words.decode(ids.tolist()))
