"""A layer: the triple `(init, forward, backward)`, and the tree that its parts form."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeVar, cast

from funnet.core.functions import ARGUMENTS, Backward, Decode, Forward, Init, Plain
from funnet.core.mode import INFERENCE, Mode
from funnet.core.plain import constant, next_shapes, plain_forward
from funnet.core.state import Kept
from funnet.core.stepwise import stepwise_fields
from funnet.utils.errors import LayerError, MissingArgument
from funnet.utils.foreign import as_arrays
from funnet.utils.trees import PartKey, Tree, Weights, join

F = TypeVar("F", bound=Callable[..., Any])
Independent: TypeAlias = Literal["examples", "steps"] | None
Routing: TypeAlias = Literal["once", "stacked", "shared"] | None
_WEAKEST_FIRST = None, "examples", "steps"


def _needs_two_arguments(method: F) -> F:
    """Explain `layer(x)`, which is how other libraries call a layer."""

    @functools.wraps(method)
    def checked(self: Any, *args: Any, **named: Any) -> Any:
        if len(args) + len(named) < 2:
            raise MissingArgument(
                "an argument is missing: a layer holds no weights, so call layer(weights, x)"
            )
        return method(self, *args, **named)

    return cast(F, checked)


class Wrapping(NamedTuple):
    """The layer that a rule, a tap or `automatic` has wrapped.

    Attributes:
        again: Wraps another layer in the same way.
        by: Which of the three it is.
    """

    layer: "Layer"
    again: Callable[["Layer"], "Layer"]
    by: Literal["rule", "tap", "automatic"]


@dataclass(frozen=True, eq=False, repr=False)
class Layer:
    """A layer, or a whole network, as three pure functions: `init`, `forward` and `backward`.

    A layer holds no weights and cannot be changed. It is hashed and compared by identity.

    Attributes:
        init: `(key, x) -> weights`. It makes the first weights from a random key and an example input.
        forward: `(weights, x, mode) -> (y, cache)`. The cache holds whatever `backward` will need.
        backward: `(weights, cache, dy) -> (dx, grads)`. From the gradient of the output, it computes the
            gradients of the input and the weights. This is the vector-Jacobian product of `forward`.
        name: The kind of layer, as errors and reports show it.
        plain: A simple definition of the output, `(weights, x, mode) -> y`, for a layer whose `forward` is
            tuned for speed. `check` tests the layer against it.
        exact: False if the backward differs from the true gradient on purpose.
        parts: For a combinator, its layers by name or position. The only part of a wrapper, such as
            `residual`, has the key `""`.
        rebuild: For a combinator, a function that makes it again from a dict like `parts`.
        settings: The arguments that a built-in layer was made with, by name and read-only. For other
            settings, call the constructor again, as in `dense(**(layer.settings | {"features": 64}))`.
        products: A version of `backward` that does not sum over the examples. It gives
            the pair `(input, doutput)` for a kernel, and each example's gradient for any other weight. It
            makes `statistics` and `clip_examples` faster.
        independent: `"examples"` if no example affects another, and `"steps"` if no step of a sequence does
            either. A combinator states this of its own code, and ends up no more independent than its parts.
        decode: For a layer that looks along time, `(weights, x, state, at) -> (y, state)`. It takes a whole
            prompt with the state `None`, and then one step at a time. `generate` calls it.
        takes_padded: Whether the functions deal with `Padded` themselves. If they do not, and the layer has
            `independent="steps"`, funnet takes the padding off for them and puts it back.
        routing: For a combinator that leaves each part's weights and gradients to that part, how it calls
            them: each `"once"`, as the blocks of a `"stacked"` first axis, or with `"shared"` weights.
        formula: The forward and the backward as two plain texts, which `step_through` shows.
        made_by: The built-in function that made the layer, or `None` if it is your own or has been edited.
        wrapping: For a rule, a tap or `automatic`, a record whose `.layer` is the layer that it wraps.
    """

    init: Init
    forward: Forward
    backward: Backward
    _: KW_ONLY
    name: str = "layer"
    plain: Plain | None = None
    exact: bool = True
    parts: Mapping[PartKey, "Layer"] = field(default_factory=dict)
    rebuild: Callable[[dict[PartKey, "Layer"]], "Layer"] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    products: Backward | None = None
    independent: Independent = None
    decode: Decode | None = None
    takes_padded: bool = False
    routing: Routing = None
    formula: tuple[str, str] = ("", "")
    # These two say where a layer came from, so a copy with other functions has neither.
    made_by: Callable[..., Any] | None = field(default=None, init=False)
    wrapping: Wrapping | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        for role, function in zip(ARGUMENTS, self, strict=True):
            if not callable(function):
                raise TypeError(f"a layer's {role} must be a function, not {function!r}")
        for name, arguments in ("products", "weights, cache, dy"), ("decode", "weights, x, state, at"):
            if not ((given := getattr(self, name)) is None or callable(given)):
                raise TypeError(f"{name} must be a function of ({arguments}), not {given!r}")
        for name, choices in (
            ("independent", _WEAKEST_FIRST),
            ("routing", (None, "once", "stacked", "shared")),
        ):
            if (given := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {given!r}")
        if not (isinstance(self.formula, tuple) and [type(text) for text in self.formula] == [str, str]):
            raise TypeError(
                f"formula must be two strings, for the forward and the backward: {self.formula!r}"
            )
        if not isinstance(self.parts, Mapping):
            raise TypeError("parts must be a dict of layers by key, such as dict(enumerate(layers))")
        if self.parts and self.rebuild is None:
            raise ValueError(f"{self.name} has parts, so it needs rebuild: a function from new parts to it")
        for key, part in self.parts.items():
            if not isinstance(key, str | int) or "/" in str(key):
                raise ValueError(f"a part's key must be an int or a string without '/', not {key!r}")
            if not isinstance(part, Layer):
                require_layer(part, f"part {key} of {self.name}")
        if not (isinstance(self.settings, Mapping) and all(isinstance(name, str) for name in self.settings)):
            raise TypeError(f"settings must be a dict of values by name, not {self.settings!r}")
        for name in "parts", "settings":
            set_fields(self, **{name: MappingProxyType(dict(getattr(self, name)))})
        if self.independent == "steps" and self.decode is not None and self.rebuild is None:
            raise ValueError(
                f'{self.name} has a decode, so its steps are not independent; say independent="examples"'
            )
        if self.independent == "steps" and not self.takes_padded:
            set_fields(self, **stepwise_fields(self))
        stated = self.independent, *(part.independent for part in self.parts.values())
        set_fields(self, independent=min(stated, key=_WEAKEST_FIRST.index))

    def __iter__(self) -> Iterator[Any]:
        """Unpack as `init, forward, backward = layer`."""
        return iter((self.init, self.forward, self.backward))

    @_needs_two_arguments
    def __call__(self, weights: Weights, x: Tree, mode: Mode = INFERENCE) -> Tree:
        """Run the forward pass and return only the output. The default mode is inference."""
        return self.forward(as_arrays(weights), as_arrays(x), mode)[0]

    def __getitem__(self, key: PartKey) -> "Layer":
        """Return a combinator's part by its name or position. As in a tuple, -1 is the last position."""
        if isinstance(key, slice):
            raise TypeError("a layer has no slices; connect the parts you want, as in net[0] >> net[1]")
        found = key + len(self.parts) if isinstance(key, int) and key < 0 else key
        if found not in self.parts:
            raise KeyError(f"{self.name} has no part {key!r}; its parts are {list(self.parts)}")
        return self.parts[found]

    if TYPE_CHECKING:  # `a >> b` is `connect(a, b)`. A chain is itself a layer, so `chain.py` adds this.

        def __rshift__(self, other: "Layer") -> "Layer": ...

    def __rrshift__(self, other: "Layer") -> "Layer":
        require_layer(other, "the left side of >>")
        return other >> self

    def __repr__(self) -> str:
        parts = (
            f"{k}={part!r}" if k and isinstance(k, str) else repr(part) for k, part in self.parts.items()
        )
        return f"{self.name}({', '.join(parts)})" if self.parts else self.name

    def __deepcopy__(self, memo: object) -> "Layer":
        return self

    def replace(self, **changes: Any) -> "Layer":
        """Return a copy of the layer with the given fields changed.

        Fields that you do not name keep their values, except for what the old functions promised. A new
        `forward` or `backward` drops `products`, `independent` and its `formula`, and a new `forward` drops
        `decode` and `takes_padded` too. If it computes something different, also pass `plain=None`.

        If you replace the `init`, `forward` or `backward` of a combinator, the copy has no parts, because
        rebuilding it from them would undo your change. If its `forward` stays, so does its plain definition.
        A change to any other field is applied again whenever the combinator is rebuilt.
        """
        rebuild, implied = self.rebuild, dict[str, Any]()
        if rebuild is not None and changes and "rebuild" not in changes:
            if "parts" in changes:
                raise ValueError("new parts need new functions: call layer.rebuild(parts), or use rewrite")
            if changes.keys() & ARGUMENTS:
                plain = self.plain if "forward" in changes else plain_of(self)
                implied = {"parts": {}, "rebuild": None, "routing": None, "plain": plain}
                implied |= {"decode": None} if self.independent == "steps" else {}
            else:
                implied = {"rebuild": lambda parts: rebuild(parts).replace(**changes)}
        if changes.keys() & {"forward", "backward"}:
            implied |= {"products": None, "independent": None, "formula": (self.formula[0], "")}
            if changes.get("independent") == "steps":  # The new function is for plain arrays too.
                implied["takes_padded"] = False
        if "forward" in changes:
            implied |= {"decode": None, "takes_padded": False, "formula": ("", "")}
        copy = dataclasses.replace(self, **implied | changes)
        if changes.keys() <= {"name", "exact", "formula"}:
            set_fields(copy, made_by=self.made_by)
            if (old := self.wrapping) is not None:
                set_fields(copy, wrapping=old._replace(again=lambda new: old.again(new).replace(**changes)))
        return copy


def set_fields(new: Layer, **fields: Any) -> Layer:
    """Finish a layer that has just been made, and that nobody else has seen."""
    for name, value in fields.items():
        object.__setattr__(new, name, value)
    return new


def tap_around(layer: Layer) -> Wrapping | None:
    """What `layer` wraps, if it is a tap. A rewrite works on that, and then puts the tap back."""
    return layer.wrapping if layer.wrapping is not None and layer.wrapping.by == "tap" else None


def rewrite(net: Layer, f: Callable[[str, Layer], Layer]) -> Layer:
    """Return a copy of `net` in which every layer is replaced by `f(path, layer)`.

    `f` is called for combinators too, after their parts. So it sees a combinator that has already been
    rebuilt from its new parts. A combinator whose parts all came back unchanged is not rebuilt.

    Examples:
        >>> import funnet as fn
        >>> net = fn.dense(8) >> fn.relu() >> fn.dense(2)
        >>> fn.rewrite(net, lambda path, layer: fn.tanh() if layer.name == "relu" else layer)
        connect(dense, tanh, dense)
    """
    return rewrite_as(lambda layer: layer, net, f)


class Opened(NamedTuple):
    """What a rewrite or a walk finds inside a layer. With no arguments, it finds nothing."""

    parts: Mapping[PartKey, Layer] = MappingProxyType({})
    rebuild: Callable[[dict[PartKey, Layer]], Layer] | None = None


View = Callable[[Layer], Layer | Opened]


def rewrite_as(view: View, net: Layer, f: Callable[[str, Layer], Layer]) -> Layer:
    """`rewrite`, which finds each layer's `parts` and `rebuild` in `view(layer)`."""
    require_layer(net, "the network")
    return _visit(view, f, "", net)


def _visit(view: View, f: Callable[[str, Layer], Layer], path: str, layer: Layer) -> Layer:
    """Nested in `rewrite_as`, it would refer to itself, and keep `f` alive until a garbage collection."""
    old, name = view(layer), layer.name
    parts = {key: _visit(view, f, join(path, key), part) for key, part in old.parts.items()}
    if old.rebuild is not None and parts != old.parts:
        layer = old.rebuild(parts)
        require_layer(layer, f"what rebuild returns at {path!r}")
        if layer.parts == old.parts:
            raise LayerError("its rebuild must use the parts that it is given, not the old ones", path, name)
        if any(new in parts.values() and new is not parts.get(key) for key, new in layer.parts.items()):
            raise LayerError("its rebuild must leave each part under its own key", path, name)
    layer = f(path, layer)
    require_layer(layer, f"what rewrite's function returns at {path!r}")
    return layer


def unwrapping(*wrappers: str) -> View:
    """The view in which a layer that one of these has wrapped is the only part of its wrapper."""

    def view(layer: Layer) -> Layer | Opened:
        if (wrapping := layer.wrapping) is None or wrapping.by not in wrappers:
            return layer
        return Opened({"": wrapping.layer}, lambda parts: wrapping.again(parts[""]))

    return view


def under_rules(layer: Layer) -> Layer | Opened:
    """The view in which a combinator that a rule has made a leaf has its parts again."""
    if layer.parts or (wrapping := layer.wrapping) is None or wrapping.by == "automatic":
        return layer
    inner = under_rules(wrapping.layer)
    rebuild = inner.rebuild
    return layer if rebuild is None else Opened(inner.parts, lambda parts: wrapping.again(rebuild(parts)))


_EVERYTHING = unwrapping("rule", "tap", "automatic")


def walk(net: Layer, view: View = _EVERYTHING, path: str = "") -> Iterator[tuple[str, Layer]]:
    """Every layer with its path, outermost first. By default, that includes those that are wrapped."""
    yield path, net
    for key, part in view(net).parts.items():
        yield from walk(part, view, join(path, key))


def made_under(layer: Layer) -> Callable[..., Any] | None:
    """`made_by` of the layer under any rules and taps. Its forward is that layer's."""
    return layer.made_by or (layer.wrapping and made_under(layer.wrapping.layer))


def own_independence(layer: Layer) -> Independent:
    """What a layer states of its own code. For a combinator, that is what it has with ideal parts."""
    if layer.independent == "steps" or layer.rebuild is None:
        return layer.independent
    ideal = dict[str, Any](parts={}, rebuild=None, independent="steps", decode=None, takes_padded=True)
    parts = {key: dataclasses.replace(part, **ideal) for key, part in layer.parts.items()}
    return layer.rebuild(parts).independent


def plain_of(net: Layer) -> Plain:
    """`(weights, x, mode) -> y`, with every tuned layer in `net` computed the plain way."""
    return lambda weights, x, mode: run_plain(net, weights, x, mode)[0]


def run_plain(net: Layer, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
    """The plain output, with the next values and notes of `net`. State and frozen weights are constants."""

    def plainly(path: str, layer: Layer) -> Layer:
        return layer.replace(forward=plain_forward(layer.forward, layer.plain))

    plain = rewrite(net, plainly)
    return plain.forward(constant(weights, next_shapes(net.forward, weights, x, mode)), x, mode)


def require_layer(value: object, what: str) -> None:
    """Refuse anything but a `Layer`. The usual mistake is `relu` for `relu()`."""
    if not isinstance(value, Layer):
        name = getattr(value, "__name__", None)
        given = f"the function {name}" if name else f"a {type(value).__name__}"
        if name and str(getattr(value, "__module__", "")).startswith("funnet."):
            given += f"; did you mean {name}()?"
        elif callable(value):
            given += "; call it if it makes a layer, or else make one of it with fn.lift"
        raise TypeError(f"{what} must be a Layer, but is {given}")
