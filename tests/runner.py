"""Kernels outside XLA, through `runner.cc`: under a sanitiser or an emulator, or with a mock pool."""

import subprocess
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

HERE = Path(__file__).parent
SOURCES = [path for path in sorted((HERE.parent / "csrc").glob("*.cc")) if path.name != "xla.cc"]
TYPES = ["float32", "int32", "int8", "bool"]
REAL, TIMED, COUNTED = range(3)
"""The kinds of pool. With the last two, one thread times all the tasks, or only counts them."""


def build(program, *options, compiler="c++"):
    """Compile the runner with all the kernels."""
    source = "".join(f'#include "{path}"\n' for path in [*SOURCES, HERE / "runner.cc"])
    command = [compiler, "-std=c++17", "-ffp-contract=fast", "-fno-math-errno", "-pthread", *options]
    command += [f"-I{SOURCES[0].parent}", "-x", "c++", "-", "-o", program]
    subprocess.run(command, input=source, text=True, check=True)
    return [program]


class Call(NamedTuple):
    """A call as XLA would make it. `aliases` has the input that each output is written over."""

    kernel: str
    inputs: list
    outputs: list
    aliases: dict
    settings: dict

    def run(self, command, arrays, threads, pool=REAL):
        """The outputs, the nanoseconds of the tasks of each parallel loop, and those of the whole call."""
        words = [threads, pool, len(self.inputs), len(self.inputs) + len(self.outputs)]
        for at, like in enumerate([*self.inputs, *self.outputs], -len(self.inputs)):
            kind = TYPES.index(like.dtype) if like.dtype in TYPES else len(TYPES)
            words += [kind, self.aliases.get(at, -1), like.size * like.dtype.itemsize, like.ndim, *like.shape]
        for name, values in self.settings.items():
            words += [name, len(values), *values]
        request = " ".join(map(str, [*words, ".\n"])).encode() + b"".join(a.tobytes() for a in arrays)
        done = subprocess.run([*command, self.kernel], input=request, capture_output=True)
        assert done.returncode == 0 and not done.stderr, done.stderr.decode()
        outputs, start = [], 0
        for like in self.outputs:
            outputs.append(np.frombuffer(done.stdout, like.dtype, like.size, start).reshape(like.shape))
            start += outputs[-1].nbytes
        *loops, [whole] = [list(map(int, line.split())) for line in done.stdout[start:].split(b"\n")]
        return outputs, loops, whole

    def __str__(self):
        return f"{self.kernel} of {', '.join(str(like.shape) for like in self.inputs if like.ndim > 1)}"


def in_place_of_xla(handle):
    """A context in which tracing a kernel gives `handle(call, arrays)`."""

    def ffi_call(target, outputs, input_output_aliases):
        def call(*arrays, kernel, **settings):
            aliases = {output: given for given, output in input_output_aliases.items()}
            return handle(Call(kernel, list(map(jax.typeof, arrays)), outputs, aliases, settings), arrays)

        return call

    jax.clear_caches()
    return mock.patch.object(jax.ffi, "ffi_call", ffi_call)


def running_on(command, threads):
    """A context in which this runner computes every kernel."""

    def handle(call, arrays):
        return jax.pure_callback(
            lambda *a: call.run(command, map(np.asarray, a), threads)[0], call.outputs, *arrays
        )

    return in_place_of_xla(handle)


def calls_in(function, *arguments):
    """The distinct calls that tracing `function` makes."""
    calls = {}

    def handle(call, arrays):
        calls[repr(call)] = call
        return [jax.numpy.zeros(like.shape, like.dtype) for like in call.outputs]

    with in_place_of_xla(handle):
        jax.eval_shape(function, *arguments)
    jax.clear_caches()
    return list(calls.values())


if __name__ == "__main__":
    import sys

    build(sys.argv[1], *sys.argv[3:], compiler=sys.argv[2])
