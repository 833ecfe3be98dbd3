"""Forward propagation takes a pass for each input, and backward propagation a pass for each output.

Both are counted on one formula: its inputs are summed, go through 50 sines, and fan out to its
outputs. It needs matplotlib.
"""

import matplotlib.pyplot as plt
import numpy as np

from funnet import graph

SIZES = 1, 2, 4, 8, 16, 32, 64


def operations(inputs, outputs):
    def formula(*xs):
        middle = graph.add(*xs)
        for _ in range(50):
            middle = np.sin(middle)
        return [k * middle for k in range(1, outputs + 1)]

    traced = graph.trace(formula, *np.linspace(0.1, 1, inputs))
    return [traced.gradient(method).operations for method in ("forward", "backward")]


figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
sweeps = {"inputs, 1 output": lambda n: operations(n, 1), "outputs, 1 input": lambda n: operations(1, n)}
for cell, (title, count) in zip(axes, sweeps.items(), strict=True):
    counts = [count(n) for n in SIZES]
    print(f"{SIZES[-1]} {title}: forward {counts[-1][0]:,}, backward {counts[-1][1]:,}")
    cell.loglog(SIZES, counts, marker="o", label=["forward", "backward"])
    cell.set_xticks(SIZES, SIZES)
    cell.set_xticks([], minor=True)
    cell.set(xlabel=title)
axes[0].set(ylabel="operations for all derivatives")
axes[0].legend()
figure.savefig("formula_scaling.png")
