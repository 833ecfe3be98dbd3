"""ResNet-18 from funnet's parts, with timm's published weights. Run it to see its layers."""

import jax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import funnet as fn

NAME = "timm/resnet18.a1_in1k"


def conv_norm(features, window, stride):
    return fn.conv2d(features, window, stride, padding=window // 2, bias=False) >> fn.batch_norm()


def block(features, stride):
    main = fn.connect(conv_norm(features, 3, stride), fn.relu(), conv_norm(features, 3, 1))
    shortcut = fn.identity() if stride == 1 else conv_norm(features, 1, stride)
    return fn.branch(main, shortcut) >> fn.add() >> fn.relu()


net = fn.connect(
    stem=fn.connect(conv_norm(64, 7, 2), fn.relu(), fn.max_pool2d(3, stride=2, padding=1)),
    **{f"layer{n}": fn.connect(block(32 << n, min(n, 2)), block(32 << n, 1)) for n in (1, 2, 3, 4)},
    head=fn.global_avg_pool() >> fn.dense(1000),
)


def published():
    return load_file(hf_hub_download(NAME, "model.safetensors"))


def port(tensors):
    """The weights of `net`, from PyTorch's by name. Its kernels have the output first."""

    def conv_norm(conv, norm):
        learnt = {"scale": tensors[f"{norm}.weight"], "bias": tensors[f"{norm}.bias"]}
        running = {name: fn.State(tensors[f"{norm}.running_{name}"]) for name in ("mean", "var")}
        return {"kernel": tensors[f"{conv}.weight"].transpose(2, 3, 1, 0)}, learnt | running

    def block(at):
        main = conv_norm(f"{at}.conv1", f"{at}.bn1"), (), conv_norm(f"{at}.conv2", f"{at}.bn2")
        projects = f"{at}.downsample.0.weight" in tensors
        return (main, conv_norm(f"{at}.downsample.0", f"{at}.downsample.1") if projects else ()), (), ()

    return {
        "stem": (conv_norm("conv1", "bn1"), (), ()),
        **{f"layer{n}": (block(f"layer{n}.0"), block(f"layer{n}.1")) for n in (1, 2, 3, 4)},
        "head": ((), {"kernel": tensors["fc.weight"].T, "bias": tensors["fc.bias"]}),
    }


if __name__ == "__main__":
    print(fn.summary(net, jax.ShapeDtypeStruct((1, 224, 224, 3), "float32")))
