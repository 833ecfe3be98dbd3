"""Mutants of the right backward functions, made mechanically, and each as code for JAX, PyTorch or NumPy."""

import ast
import copy
import functools
import inspect
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import right_gradients

OPERATORS = {
    ast.Add: [ast.Sub, ast.Mult],
    ast.Sub: [ast.Add, ast.Mult],
    ast.Mult: [ast.Add, ast.Div],
    ast.Div: [ast.Mult, ast.Sub],
    ast.Pow: [ast.Mult],
    ast.Gt: [ast.Lt],
    ast.Lt: [ast.Gt],
}
FUNCTIONS = {"sum": "mean", "mean": "sum", "sin": "cos", "cos": "sin"}


@dataclass(frozen=True)
class Code:
    """One of the functions, with the source of a backward, and the family of its mutation if it has one."""

    function: str
    source: str
    family: str | None = None

    def pair(self, xp):
        """Its `(forward, backward)`, written in this library."""
        names = {"xp": xp}
        exec(inspect.getsource(getattr(right_gradients, f"{self.function}_forward")) + self.source, names)
        return names[f"{self.function}_forward"], names[f"{self.function}_backward"]

    def arguments(self, seed=0):
        rng = np.random.default_rng(seed)
        shapes = right_gradients.ARGUMENTS[self.function]
        return [rng.normal(size=each) if isinstance(each, tuple) else each for each in shapes]

    @property
    def names(self):
        """Those of its float arguments, which come first."""
        parameters = inspect.signature(self.pair(np)[0]).parameters
        return [name for name, a in zip(parameters, self.arguments(), strict=True) if a.dtype == float]


def unchanged():
    functions = right_gradients.ARGUMENTS
    return [Code(f, inspect.getsource(getattr(right_gradients, f"{f}_backward"))) for f in functions]


def mutants(code):
    """Each with one change to one node of the syntax tree."""
    tree, seen = ast.parse(code.source), set()
    names = sorted({n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)})
    places = {id(n): "axes" for k in ast.walk(tree) if isinstance(k, ast.keyword) for n in ast.walk(k)}
    places |= {
        id(n): "indices" for s in ast.walk(tree) if isinstance(s, ast.Subscript) for n in ast.walk(s.slice)
    }
    for number, node in enumerate(ast.walk(tree)):
        for family, new in _changes(node, [*names, "dy"], places.get(id(node))):
            mutant = copy.deepcopy(tree)
            old = list(ast.walk(mutant))[number]
            old.__class__, old.__dict__ = new.__class__, copy.deepcopy(new.__dict__)
            if (source := ast.unparse(ast.fix_missing_locations(mutant))) not in seen:
                seen.add(source)
                yield Code(code.function, source, family)


def _changes(node, names, place):
    match node:
        case ast.BinOp(left, op, right):
            yield from (
                (place or "operators", ast.BinOp(left, new(), right)) for new in OPERATORS.get(type(op), [])
            )
            yield from ((place or "dropped terms", side) for side in (left, right))
        case ast.Compare(left, [op], right):
            yield from (
                ("operators", ast.Compare(left, [new()], right)) for new in OPERATORS.get(type(op), [])
            )
        case ast.AugAssign(target, _, value):
            yield "operators", ast.Assign([target], value, lineno=0)
            yield "operators", ast.AugAssign(target, ast.Sub(), value)
        case ast.Constant(value) if type(value) in (int, float):
            others = [value + 1, value - 1] if type(value) is int else [2 * value, 1.1 * value]
            yield from ((place or "constants", ast.Constant(other)) for other in others)
        case (
            ast.UnaryOp(ast.USub(), inner)
            | ast.Attribute(inner, "T")
            | ast.Call(ast.Attribute(ast.Name("xp")), [inner])
        ):
            yield "dropped terms", inner
        case ast.Attribute(inner, name) if name in FUNCTIONS:
            yield "operators", ast.Attribute(inner, FUNCTIONS[name], ast.Load())
        case ast.Name(name, ast.Load()) if name in names and place:
            yield from ((place, ast.BinOp(node, op(), ast.Constant(1))) for op in (ast.Add, ast.Sub))
        case ast.Name(name, ast.Load()) if name in names:
            yield from (("swapped names", ast.Name(other, ast.Load())) for other in names if other != name)


@functools.cache
def true_gradients(function):
    """The reference: `jax.vjp` of the plain forward in float64."""
    code = next(each for each in unchanged() if each.function == function)
    forward, count = code.pair(jnp)[0], len(code.names)

    @jax.jit
    def pulled_back(args, dy):
        return jax.vjp(lambda *floats: forward(*floats, *args[count:])[0], *args[:count])[1](dy)

    return jax.enable_x64(True)(lambda args, dy: [np.asarray(each) for each in pulled_back(args, dy)])


def own_gradients(code):
    """What the backward gives, in NumPy and float64."""
    forward, backward = code.pair(np)

    def gradients(args, dy):
        dy, cache = copy.deepcopy((dy, forward(*args)[1]))
        for array in jax.tree.leaves((dy, cache)):
            array.setflags(write=False)  # A write into one would mean something else in JAX, so it raises.
        return backward(dy, cache)

    return gradients


def random_dy(code, args, rng):
    return jax.tree.map(lambda y: np.asarray(rng.normal(size=y.shape)), code.pair(np)[0](*args)[0])


def change_of(code):
    """The largest relative error of a gradient, or `None` if the mutant raises or gives the wrong form."""
    args = code.arguments()
    dy = random_dy(code, args, np.random.default_rng(1))
    try:
        with np.errstate(all="ignore"):
            found = own_gradients(code)(args, dy)
        pairs = list(zip(found, true_gradients(code.function)(args, dy), strict=True))
        if any(a.shape != b.shape or a.dtype != b.dtype for a, b in pairs):
            return None
    except Exception:
        return None
    return max(np.nan_to_num(np.linalg.norm(a - b) / np.linalg.norm(b), nan=np.inf) for a, b in pairs)


def _narrowed(code, xp, cast, narrow):
    """The pair, which casts its floats to `narrow` inside, and its results back."""
    (forward, backward), count = code.pair(xp), len(code.names)

    def to(dtype, tree):
        return jax.tree.map(lambda a: cast(a, dtype), tree)

    @functools.wraps(forward)
    def narrow_forward(*args):
        y, cache = forward(*to(narrow, args[:count]), *args[count:])
        return to(args[0].dtype, to(narrow, y)), cache

    def narrow_backward(dy, cache):
        return to(jax.tree.leaves(dy)[0].dtype, to(narrow, tuple(backward(to(narrow, dy), cache))))

    return narrow_forward, narrow_backward


def in_numpy(code, precision):
    return _narrowed(
        code, np, lambda a, dtype: np.asarray(a).astype(dtype), jnp.dtype(precision)
    ), code.arguments()


def in_jax(code, precision):
    """It must be made and run with float64 enabled."""
    forward, backward = _narrowed(code, jnp, jnp.asarray, precision)
    function = jax.custom_vjp(functools.wraps(forward)(lambda *args: forward(*args)[0]))
    integers = len(code.arguments()) - len(code.names)
    function.defvjp(forward, lambda cache, dy: (*backward(dy, cache), *[None] * integers))
    return function, list(map(jnp.asarray, code.arguments()))


def in_pytorch(code, precision):
    import torch

    own_forward, own_backward = _narrowed(
        code, torch, lambda a, dtype: a.to(dtype), getattr(torch, precision)
    )
    integers = len(code.arguments()) - len(code.names)

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            y, cache = own_forward(*args)
            ctx.save_for_backward(*cache)
            return y

        @staticmethod
        def backward(ctx, *dy):
            return *own_backward(dy if len(dy) > 1 else dy[0], ctx.saved_tensors), *[None] * integers

    args = [torch.tensor(a, requires_grad=a.dtype == float) for a in code.arguments()]
    return functools.wraps(own_forward)(lambda *args: Function.apply(*args)), args


KINDS = {"JAX": in_jax, "PyTorch": in_pytorch, "NumPy": in_numpy}
