"""Pytrees: their names, the paths to their leaves, and what `jax.export` must know of their containers."""

import json
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeAlias, TypeVar

import jax

Tree: TypeAlias = Any
"""Arrays, nested in tuples, lists, dicts or any other container that JAX knows."""

Weights: TypeAlias = Tree
"""What `init` returns. A gradient has the same structure."""

Cache: TypeAlias = Tree
"""What `forward` keeps for `backward`."""

PartKey: TypeAlias = str | int
"""The name or position of a part in its combinator."""


def join(*keys: PartKey) -> str:
    """Join keys into a path. An empty key, the root's or a wrapper's, adds nothing."""
    return "/".join(str(key) for key in keys if key != "")


def keys_of(key_path: jax.tree_util.KeyPath[Any]) -> list[str]:
    """The keys in one of JAX's key paths, as they are written in a path."""
    return [jax.tree_util.keystr((entry,), simple=True) for entry in key_path]


def by_path(tree: Tree) -> dict[str, Any]:
    """The leaves of `tree` by path, in the order of `jax.tree.leaves`."""
    leaves: dict[str, Any] = {}
    for key_path, leaf in jax.tree.leaves_with_path(tree):
        path = join(*keys_of(key_path))
        if path in leaves:
            raise ValueError(f"two weights share the path {path!r}; rename one of their keys")
        leaves[path] = leaf
    return leaves


def is_under(path: str, outer: str) -> bool:
    """Whether `path` is `outer`, or leads on from it."""
    return not outer or f"{path}/".startswith(f"{outer}/")


def subtree(tree: Tree, path: str) -> Tree:
    """What `tree` has at `path`, or `None`."""
    found = jax.tree.leaves_with_path(tree, is_leaf=_is_at({path}), is_leaf_takes_path=True)
    return next((node for key_path, node in found if join(*keys_of(key_path)) == path), None)


def replaced(tree: Tree, new: Mapping[str, Tree]) -> Tree:
    """`tree`, with these subtrees in place of those at their paths."""
    if not new:
        return tree
    return jax.tree.map_with_path(
        lambda key_path, old: new.get(join(*keys_of(key_path)), old),
        tree,
        is_leaf=_is_at(new),
        is_leaf_takes_path=True,
    )


def _is_at(paths: Container[str]) -> Callable[..., bool]:
    return lambda key_path, node: join(*keys_of(key_path)) in paths


def nested_as(like: Tree, tree: Tree) -> Tree:
    """`tree` in the containers of `like`, such as lists for tuples, if the two have the same paths."""
    if len({jax.tree.structure(tree), jax.tree.structure(like)}) == 1:
        return tree
    leaves, paths = by_path(tree), by_path(like)
    if leaves.keys() != paths.keys():
        return tree
    return jax.tree.unflatten(jax.tree.structure(like), [leaves[path] for path in paths])


def differences(given: Mapping[str, tuple[int, ...]], needed: Mapping[str, tuple[int, ...]]) -> str:
    """Name each path that is missing, extra or of the wrong shape. Empty when there is none."""
    faults = [f"{path} is missing" for path in needed if path not in given]
    for path, shape in given.items():
        if path not in needed:
            faults.append(f"{path or 'a bare array'} is extra")
        elif shape != needed[path]:
            faults.append(f"{path or 'the array'} has shape {shape} instead of {needed[path]}")
    return "; ".join(faults)


def shapes_by_path(tree: Tree) -> dict[str, tuple[int, ...]]:
    """The shape of each leaf, by path."""
    return {path: tuple(getattr(leaf, "shape", ())) for path, leaf in by_path(tree).items()}


T = TypeVar("T")


def serializable(kind: type[T]) -> type[T]:
    """Register a pytree class under the name `funnet.<its name>`, which exported files then hold."""

    def read(static_fields: Any) -> Any:
        fields = json.loads(static_fields)
        return None if fields is None else tuple(fields)

    return jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=f"funnet.{kind.__name__}",
        serialize_auxdata=lambda static_fields: json.dumps(static_fields).encode(),
        deserialize_auxdata=read,
    )


def by_place(tree: Tree, is_leaf: Any = None) -> dict[str, Any]:
    """The leaves of any pytree, such as a cache, each under a text that is its own place alone."""
    return {jax.tree_util.keystr(at): leaf for at, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def with_leaves(tree: Tree, new: Mapping[str, Any]) -> Tree:
    """`tree`, with the `new` leaves in their places. A `None` takes one out, and it can be put back."""
    return jax.tree.map_with_path(
        lambda at, leaf: new.get(jax.tree_util.keystr(at), leaf), tree, is_leaf=lambda node: node is None
    )
