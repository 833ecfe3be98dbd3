"""How long `import funnet` takes, once jax and optax are imported, in fresh processes."""

import statistics
import subprocess
import sys

SCRIPT = """
import time
began = time.perf_counter()
import jax, optax
middle = time.perf_counter()
import funnet
print(middle - began, time.perf_counter() - middle)
"""

if __name__ == "__main__":
    runs = [subprocess.check_output([sys.executable, "-c", SCRIPT]).split() for _ in range(12)]
    for name, column in zip(("jax and optax", "funnet"), zip(*runs[1:], strict=True), strict=True):
        seconds = list(map(float, column))  # The first run, which may write bytecode, is left out.
        print(f"{name}: {statistics.median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})")
