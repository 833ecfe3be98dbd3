"""`lora` and `merge_lora`: which kernels get an adapter, and the network that holds the rest still."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp

from funnet.combinators.tied import tied
from funnet.combinators.wrappers import frozen
from funnet.core import Cursor, Layer, LayerError, Mode, Part, PartKey, Tree, Weights, describe
from funnet.core.building import as_made_by
from funnet.core.chain import connect
from funnet.core.channels import of_kind, opened, sent, under
from funnet.core.combinator import ONLY_ROUTES, combinator
from funnet.core.layer import require_layer, rewrite_as, under_rules, unwrapping, walk
from funnet.core.mode import require_key
from funnet.core.state import Kept, RuleState, is_state, state_of, without_state
from funnet.ops.products import showing
from funnet.transforms.adapter import Adapted, adapted, adapters_in
from funnet.utils.arguments import positive_number, require_arrays, whole_number
from funnet.utils.errors import outline
from funnet.utils.gradients import float_dtype, wide, zero_gradient
from funnet.utils.origins import as_constants
from funnet.utils.trees import by_path, differences, is_under, join, replaced, shapes_by_path, subtree

Patterns = str | int | Iterable[str | int] | None


def lora(
    net: Layer,
    weights: Weights,
    *,
    rank: int,
    key: jax.Array,
    path: Patterns = None,
    alpha: float | None = None,
    experts: Patterns = None,
) -> tuple[Layer, Weights]:
    """Add low-rank adapters (LoRA) to a network for fine-tuning, and return the new network and its weights.

    Each chosen kernel acts as `kernel + alpha / rank × down @ up`, and only the small matrices `down` and
    `up` are trained. `up` starts at zero, so at first the outputs are those of `net`. The new weights are
    `{"base": weights, "adapters": ...}`, and training leaves the base exactly as it was. A bfloat16 base
    gives the results that its float32 copy would.

    In training, the base's dropout stays on, but its running statistics are used as at inference. Each block
    of a `repeat` gets its own adapter. An adapted layer computes in float32 or wider.

    The whole kernel's gradient is formed only for a layer with a rule, the table of `tied`, a layer of your
    own with no `products`, or a combinator of your own with no `routing`.

    Args:
        rank: The rank of the change, which is the number of columns of `down` and of rows of `up`.
        key: The random key for the first values of `down`.
        path: One or several paths of the layers or kernels to adapt, in which `*` stands for any text. By
            default, every kernel that is not frozen is adapted. To adapt another matrix, such as an
            embedding's `table`, give the path of that weight itself.
        alpha: The change is multiplied by `alpha / rank`. By default `alpha` is the rank, so the factor is 1.
        experts: The paths of those chosen kernels that are stacks, `(experts, in, out)`. Each expert then
            gets an adapter of its own. Any other kernel with more axes is one matrix, as a convolution's is.

    Examples:
        >>> import jax.numpy as jnp
        >>> import funnet as fn
        >>> net = fn.repeat(fn.residual(fn.attention(2)), 3)
        >>> weights = net.init(jax.random.key(0), jnp.ones((1, 5, 8)))
        >>> tuned, weights = lora(net, weights, rank=2, key=jax.random.key(1), path="query")
        >>> jax.tree.map(jnp.shape, weights["adapters"])
        {'query/kernel': {'down': (3, 8, 2), 'up': (3, 2, 8)}}
    """
    require_layer(net, "the network")
    require_arrays(weights)
    require_key(key)
    if loras_in(net):
        raise ValueError("the network has adapters already; fold them in with merge_lora first")
    rank = whole_number(rank, "lora's rank")
    alpha = float(rank) if alpha is None else positive_number(alpha, "lora's alpha")
    kernels = chosen_kernels(net, weights, path)
    if experts is not None:
        shapes, named = shapes_by_path(weights), chosen_kernels(net, weights, experts)
        stacks = {at: axes + 1 for at, axes in kernels.items() if at in named and len(shapes[at]) > axes + 2}
        if not stacks:
            raise ValueError(f"experts={experts!r} matches no chosen kernel of the shape (experts, in, out)")
        kernels |= stacks
    plan = _Plan(kernels, rank, alpha)

    statistics = by_path(state_of(weights)).keys() - by_path(state_of(weights, RuleState)).keys()

    def holding_statistics(path: str, layer: Layer) -> Layer:
        """A layer with running statistics, such as a batch norm, uses them and leaves them as they are."""
        if under_rules(layer).parts or any(is_under(kernel, path) for kernel in plan.kernels):
            return layer
        return frozen(layer) if any(is_under(each, path) for each in statistics) else layer

    base = rewrite_as(under_rules, net, holding_statistics)
    return plan({"base": base}), {"base": weights, "adapters": plan.first_adapters(key, weights)}


def merge_lora(net: Layer, weights: Weights) -> Weights:
    """Fold trained adapters into their kernels, and return weights for the original network.

    The merged kernels and any embedding tables are at least float32, since bfloat16 would round a small
    change away.

    Args:
        net: The network that `lora` returned, or a larger network that has it as a part.
        weights: The weights of `net`, with the adapters.
    """
    require_layer(net, "the network")
    if not loras_in(net):
        raise ValueError("the network has no adapters; pass the network that lora returned, not its base")
    return with_wide_tables(replaced(weights, merged_bases(net, weights)))


def without_adapters(net: Layer, weights: Weights) -> tuple[Layer, Weights]:
    """A network with the same paths and outputs, in which each `lora` is only its base, merged once."""

    def change(path: str, layer: Layer) -> Layer:
        return connect(base=layer["base"]) if layer.made_by is lora else layer

    merged = {path: {"base": base} for path, base in merged_bases(net, weights).items()}
    weights = with_wide_tables(replaced(weights, merged)) if merged else weights
    return rewrite_as(unwrapping("rule", "tap", "automatic"), net, change), weights


def with_wide_tables(weights: Weights, dtype: Any = jnp.float32) -> Weights:
    """`weights`, with each table in `dtype` or wider. The layers after an embedding compute in its dtype."""
    tables = {path: table for path, table in by_path(weights).items() if path.rpartition("/")[2] == "table"}
    return replaced(
        weights, {path: jnp.asarray(table, jnp.result_type(table, dtype)) for path, table in tables.items()}
    )


def merged_bases(net: Layer, weights: Weights) -> dict[str, Weights]:
    """The merged weights of each `lora` in `net`, by its path."""
    merged = {}
    for path, layer in loras_in(net).items():
        merge = _plan_of(layer).merged
        for _ in range(_stacks_around(net, path)):
            merge = jax.vmap(merge)
        merged[path] = merge(subtree(weights, path))
    return merged


def showing_adapters(layer: Layer) -> Layer | None:
    """A `lora` whose backward also sends its adapters' products, or `None` if some layer has none."""
    plan = _plan_of(layer)
    owners = _owners(layer["base"], plan.kernels)
    return replace(plan, sends_products=True)(layer.parts) if all(map(showing, owners)) else None


@dataclass(frozen=True)
class _Plan:
    """What `lora` has chosen. It makes the layer of its part, and so is that layer's `rebuild`.

    `kernels` has the number of each chosen kernel's axes that stack blocks or experts, by path.
    """

    kernels: Mapping[str, int]
    rank: int
    alpha: float
    sends_products: bool = False

    def __call__(self, parts: Mapping[PartKey, Layer]) -> Layer:
        base = parts["base"]
        part = Part(_with_adapters(base, self.kernels, self.sends_products), "base", conform=False)

        def init(key: jax.Array, x: Tree) -> Weights:
            weights = base.init(key, x)
            return {"base": weights, "adapters": self.first_adapters(jax.random.fold_in(key, 1), weights)}

        def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
            y, cache = part.forward(self.joined(weights), x, mode)
            return y, Kept({"base": weights["base"]}, cache)  # As in `frozen`, it is its own next value.

        def backward(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
            dx, grads = part.backward(self.joined(weights), kept.rest, dy)
            grads, messages = opened(grads)
            adapters = {at: {"down": each.down, "up": each.up} for at, each in adapters_in(grads).items()}
            heard = under("base", of_kind("tap", messages)) + under("adapters", of_kind("product", messages))
            return dx, sent({"base": zero_gradient(weights["base"]), "adapters": adapters}, heard)

        def decode(weights: Weights, x: Tree, state: Tree, at: Cursor) -> tuple[Tree, Tree]:
            return Part(base, "base").decode(self.merged(weights), x, state, at, is_last=True)

        fields: dict[str, Any] = ONLY_ROUTES | {"routing": None, "decode": decode}
        bare = Layer(init, forward, backward, name="lora", parts=parts, rebuild=self, **fields)
        settings = dict(rank=self.rank, alpha=self.alpha, path=dict(self.kernels))
        return as_made_by(lora, combinator(bare), settings)

    def first_adapters(self, key: jax.Array, base: Weights) -> Weights:
        """`down` is normal, with columns of length near 1, and `up` is zeros."""
        adapters, weights = {}, by_path(base)
        for (path, axes), own_key in zip(
            self.kernels.items(), jax.random.split(key, len(self.kernels)), strict=True
        ):
            shapes, dtype = self._shapes(path, jnp.shape(weights[path])), wide(jnp.result_type(weights[path]))
            down = (
                jax.random.normal(own_key, shapes["down"], dtype) / math.prod(shapes["down"][axes:-1]) ** 0.5
            )
            adapters[path] = {"down": down, "up": jnp.zeros(shapes["up"], dtype)}
        return adapters

    def joined(self, weights: Weights) -> Weights:
        """The base, as a constant, with an `Adapted` for each chosen kernel."""
        if not (isinstance(weights, Mapping) and weights.keys() >= {"base", "adapters"}):
            raise LayerError(
                f"the weights must be a dict of the base and the adapters, not {outline(weights)}; "
                "pass the weights that lora returned"
            )
        adapters = by_path(weights["adapters"])
        base = with_wide_tables(as_constants(weights["base"]), float_dtype(adapters))
        kernels = by_path(base)
        if missing := [path for path in self.kernels if path not in kernels]:
            raise LayerError(f"the base has no {missing[0]}; pass the weights that lora was given")
        needed = {
            join(path, name): shape
            for path in self.kernels
            for name, shape in self._shapes(path, kernels[path].shape).items()
        }
        if faults := differences(shapes_by_path(weights["adapters"]), needed):
            raise LayerError(f"the adapters are for other kernels or another rank: {faults}")
        factors = {path: (adapters[join(path, "down")], adapters[join(path, "up")]) for path in self.kernels}
        scale = self.alpha / self.rank
        return replaced(base, {path: Adapted(kernels[path], *factors[path], scale) for path in self.kernels})

    def merged(self, weights: Weights) -> Weights:
        """The base, with the adapters added."""
        joined = self.joined(weights)
        return replaced(joined, {path: each.merged() for path, each in adapters_in(joined).items()})

    def _shapes(self, path: str, kernel: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {
            "down": (*kernel[:-1], self.rank),
            "up": (*kernel[: self.kernels[path]], self.rank, kernel[-1]),
        }


def stacks_in(net: Layer) -> list[str]:
    """A path for each first axis that stacks blocks or adapters. It is on all the weights under that path."""
    stacks = [path for path, layer in _distinct(net) if layer.routing == "stacked"]
    for path, layer in loras_in(net).items():
        for kernel, axes in _plan_of(layer).kernels.items():
            stacks += [join(path, "adapters", kernel)] * axes
    return stacks


def _stacks_around(net: Layer, path: str) -> int:
    """How many `repeat`s hold the `lora` at this path. Those inside it have longer paths."""
    return sum(is_under(path, at) for at in stacks_in(net))


def _distinct(net: Layer) -> list[tuple[str, Layer]]:
    """Every layer with its path, but no rule or tap, which stands for the layer that it wraps."""
    return [(path, layer) for path, layer in walk(net) if layer.wrapping is None]


def _plan_of(layer: Layer) -> _Plan:
    return _Plan(layer.settings["path"], layer.settings["rank"], layer.settings["alpha"])


def _with_adapters(layer: Layer, kernels: Collection[str], sends_products: bool) -> Layer:
    """`layer`, in which the innermost layer that reads each of these kernels takes it as `Adapted`."""
    own, inner = _divided(layer, kernels)
    if layer.rebuild is not None and any(inner.values()):
        parts = {at: _with_adapters(part, inner[at], sends_products) for at, part in layer.parts.items()}
        layer = layer.rebuild(parts)
    return adapted(layer, own, sends_products) if own else layer


def _owners(layer: Layer, kernels: Collection[str]) -> list[Layer]:
    own, inner = _divided(layer, kernels)
    inside = [owner for at in inner for owner in _owners(layer[at], inner[at])]
    return [layer, *inside] if own else inside


def _divided(layer: Layer, kernels: Collection[str]) -> tuple[list[str], dict[PartKey, list[str]]]:
    """The kernels that this layer may read itself, and those of each part, by their paths from there.

    A combinator that does not state its `routing` may read any, and `tied` reads its table.
    """
    inner: dict[PartKey, list[str]] = {at: [] for at in layer.parts}
    own = []
    for path in kernels:
        at = next((at for at in layer.parts if is_under(path, str(at))), None)
        if (
            at is None
            or layer.routing is None
            or layer.wrapping
            or (layer.made_by is tied and path == "embedding/table")
        ):
            own.append(path)
        else:
            inner[at].append(path.removeprefix(str(at)).removeprefix("/"))
    return own, inner


def chosen_kernels(net: Layer, weights: Weights, patterns: Patterns) -> dict[str, int]:
    """The path of each chosen weight, and how many of its first axes stack the blocks of a `repeat`."""
    stacks = stacks_in(net)
    held = [path for path, layer in _distinct(net) if layer.made_by is frozen]

    def around(weight: str, paths: list[str]) -> int:
        return sum(is_under(weight, path) for path in paths)

    matrices = {
        path: around(path, stacks)
        for path, weight in by_path(without_state(weights)).items()
        if weight.ndim - around(path, stacks) >= 2
    }
    if patterns is None:
        found = [path for path in matrices if path.endswith("kernel") and not around(path, held)]
        if not found:
            raise ValueError(f"the network has no kernel to adapt that is not frozen; {_choices(matrices)}")
        return {path: matrices[path] for path in found}
    chosen: set[str] = set()
    for pattern in map(str, [patterns] if isinstance(patterns, str | int) else patterns):
        matches = [path for path in matrices if _matches(path, pattern.strip("/"))]
        if not matches:
            raise ValueError(f"the path {pattern!r} matches no kernel; {_choices(matrices)}")
        if all(around(path, held) for path in matches):
            raise ValueError(
                f"the path {pattern!r} matches only frozen kernels, such as {matches[0]}; lora holds the "
                "base still by itself, so leave out fn.frozen"
            )
        chosen.update(path for path in matches if not around(path, held))
    if not chosen:
        raise ValueError("path is empty, so it matches no kernel; leave it out to adapt them all")
    return {path: axes for path, axes in matrices.items() if path in chosen}


def _matches(path: str, pattern: str) -> bool:
    """A layer's path chooses its kernels. Any other matrix, such as a table, must be named."""
    if path.endswith("kernel"):
        return not pattern or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")
    return fnmatchcase(path, pattern) and path.rpartition("/")[2] == pattern.rpartition("/")[2]


def _choices(matrices: Iterable[str]) -> str:
    return f"a * stands for any text, and the matrices are {describe(list(matrices))}"


def loras_in(net: Layer) -> dict[str, Layer]:
    """Each `lora` by its path."""
    return {path: layer for path, layer in walk(net) if layer.made_by is lora}


def without_bases(net: Layer, tree: Tree) -> Tree:
    """`tree`, which nests as the weights do, with `None` for each weight of a base."""
    return replaced(tree, jax.tree.map(lambda leaf: None, _bases(net, tree), is_leaf=is_state))


def with_bases(net: Layer, tree: Tree, source: Weights) -> Tree:
    """`tree`, with the bases of `source`."""
    return replaced(tree, _bases(net, source))


def _bases(net: Layer, tree: Tree) -> dict[str, Tree]:
    return {join(path, "base"): subtree(tree, join(path, "base")) for path in loras_in(net)}
