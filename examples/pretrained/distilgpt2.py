"""DistilGPT2 from funnet's parts, with its published weights. Run it to continue a prompt."""

import sys

import jax
import numpy as np
from huggingface_hub import hf_hub_download

import funnet as fn

NAME = "distilbert/distilgpt2"

block = fn.connect(
    attend=fn.residual(fn.layer_norm() >> fn.attention(heads=12, causal=True)),
    think=fn.residual(fn.layer_norm() >> fn.dense(3072) >> fn.gelu() >> fn.dense(768)),
)
net = fn.tied(fn.embedding(50257, 768), fn.position_embedding(1024) >> fn.repeat(block, 6) >> fn.layer_norm())


def published():
    return fn.load(hf_hub_download(NAME, "model.safetensors"))


def port(tensors):
    """The weights of `net`, from PyTorch's by name. GPT-2's kernels are already `(in, out)`."""

    def pair(name, weight="kernel"):
        return {weight: tensors[f"transformer.{name}.weight"], "bias": tensors[f"transformer.{name}.bias"]}

    def block(at):
        fused = pair(f"{at}.attn.c_attn")
        heads = {
            name: {kind: np.split(array, 3, axis=-1)[third] for kind, array in fused.items()}
            for third, name in enumerate(["query", "key", "value"])
        }
        return {
            "attend": (pair(f"{at}.ln_1", "scale"), heads | {"out": pair(f"{at}.attn.c_proj")}),
            "think": (pair(f"{at}.ln_2", "scale"), pair(f"{at}.mlp.c_fc"), (), pair(f"{at}.mlp.c_proj")),
        }

    blocks = jax.tree.map(lambda *each: np.stack(each), *(block(f"h.{number}") for number in range(6)))
    return {
        "embedding": {"table": tensors["transformer.wte.weight"]},
        "body": ({"table": tensors["transformer.wpe.weight"]}, blocks, pair("ln_f", "scale")),
    }


if __name__ == "__main__":
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    ids = tokenizer.encode(" ".join(sys.argv[1:]) or "The chain rule says that").ids
    print(tokenizer.decode(ids + fn.generate(net, port(published()), [ids], steps=20)[0].tolist()))
