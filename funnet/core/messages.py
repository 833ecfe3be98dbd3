"""Messages: values that leave a backward pass beside the gradients.

A backward that has something to say returns `Sent(grads, messages)` in place of `grads`. Most combinators
only nest their parts' gradients, or stack them in a scan, and so they carry messages without knowing it. One
that computes with gradients takes the messages out first, and sends them on.

Nothing is sent unless `backprop` has asked for it, so a layer's own `backward` keeps to the contract.
"""

from collections.abc import Iterable, Sequence
from dataclasses import field, replace
from typing import Any, Literal, TypeAlias

import jax

from funnet.core.paths import join, keys_of
from funnet.core.state import RuleState, is_state, record
from funnet.core.types import PartKey, Tree, Weights

Kind: TypeAlias = Literal["tap", "state", "product", "update"]


@record
class Message:
    """A tap's result, a rule's next state, the terms of a weight's gradient, or weights already updated.

    Attributes:
        seal: A random key that is never drawn from. Keys allow no arithmetic, so a user's combinator that
            scales or adds gradients fails, and cannot spoil `value`. Its axes are those that scans have
            put in front of every array of `value`. A combinator that zeroes gradients zeroes it too.
        path: The layer or weight that it is about, from the layer that now holds it.
        shared: The axes of `seal`, counted from its end, along which the calls had the same weights.
    """

    value: Tree
    seal: jax.Array
    kind: Kind = field(metadata={"static": True})
    path: str = field(metadata={"static": True})
    shared: tuple[int, ...] = field(default=(), metadata={"static": True})


@record
class Sent:
    """A layer's gradients, and the messages from inside it."""

    grads: Weights
    messages: tuple[Message, ...]


def message(kind: Kind, path: str, value: Tree) -> Message:
    """A message from one call."""
    return Message(value, jax.random.key(1), kind, path)


def sent(grads: Weights, messages: Sequence[Message]) -> Weights:
    """What a backward returns for these gradients and messages."""
    return Sent(grads, tuple(messages)) if messages else grads


def opened(grads: Weights) -> tuple[Weights, list[Message]]:
    """What a backward returned, as plain gradients and the messages that were anywhere among them."""
    messages: list[Message] = []

    def take_out(key_path: jax.tree_util.KeyPath[Any], node: Any) -> Any:
        if not isinstance(node, Sent):
            return node
        messages.extend(under(join(*keys_of(key_path)), node.messages))
        return node.grads

    plain = jax.tree.map_with_path(take_out, grads, is_leaf=lambda node: isinstance(node, Sent))
    return (plain if messages else grads), messages


def under(key: PartKey, messages: Iterable[Message]) -> list[Message]:
    """A part's messages, as its combinator holds them."""
    return [replace(each, path=join(key, each.path)) for each in messages]


def of_kind(kind: Kind, messages: Iterable[Message]) -> list[Message]:
    """Those messages that are of this kind."""
    return [each for each in messages if each.kind == kind]


def after_messages(tree: Tree, messages: Iterable[Message]) -> Tree:
    """`tree`, which nests as the weights do, with each rule's state as the last message about it has it."""
    latest = {each.path: each.value for each in of_kind("state", messages)}

    def moved_on(key_path: jax.tree_util.KeyPath[Any], old: Any) -> Any:
        path = join(*keys_of(key_path))
        return RuleState(latest[path]) if path in latest else old

    return jax.tree.map_with_path(moved_on, tree, is_leaf=is_state) if latest else tree
