"""SmolLM2, a Llama of 135 million weights, from funnet's parts. Run it to have it answer a question."""

import sys

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import funnet as fn

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, HIDDEN, BLOCKS, END_OF_TURN = 576, 1536, 30, 2

attention = fn.attention(heads=9, kv_heads=3, causal=True, bias=False, rotary=100_000.0)
gated = fn.wire(
    lambda x, gate, silu, up, down: down(silu(gate(x)) * up(x)),
    gate=fn.dense(HIDDEN, bias=False),
    silu=fn.silu(),
    up=fn.dense(HIDDEN, bias=False),
    down=fn.dense(WIDTH, bias=False),
)
block = fn.connect(attend=fn.residual(fn.rms_norm() >> attention), think=fn.residual(fn.rms_norm() >> gated))
net = fn.tied(fn.embedding(49152, WIDTH), fn.connect(blocks=fn.repeat(block, BLOCKS), norm=fn.rms_norm()))


def published():
    """The file's arrays by name. They are bfloat16 there."""
    tensors = fn.load(hf_hub_download(NAME, "model.safetensors"))
    return {name: array.astype("float32") for name, array in tensors.items()}


def port(tensors):
    """The weights of `net`, from PyTorch's by name. Its kernels are `(out, in)`, so they are transposed."""

    def stacked(name, weight):
        return {weight: np.stack([tensors[f"model.layers.{n}.{name}.weight"].T for n in range(BLOCKS)])}

    heads = {at: stacked(f"self_attn.{at[0]}_proj", "kernel") for at in ("query", "key", "value", "out")}
    gates = {at: stacked(f"mlp.{at}_proj", "kernel") for at in ("gate", "up", "down")}
    blocks = {
        "attend": (stacked("input_layernorm", "scale"), heads),
        "think": (stacked("post_attention_layernorm", "scale"), gates | {"silu": ()}),
    }
    return {
        "embedding": {"table": tensors["model.embed_tokens.weight"]},
        "body": {"blocks": blocks, "norm": {"scale": tensors["model.norm.weight"]}},
    }


def tokenizer():
    return Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))


if __name__ == "__main__":
    question, words = " ".join(sys.argv[1:]) or "What does the chain rule say?", tokenizer()
    ids = words.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids
    answer = fn.generate(net, jax.device_put(port(published())), [ids], steps=100, stop=END_OF_TURN)
    print(words.decode(answer[0].tolist()))
