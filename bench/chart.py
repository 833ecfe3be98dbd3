"""The benchmark's chart. `python bench/chart.py speed.json speed.png` draws it again from saved results."""

import json
import sys
from pathlib import Path
from statistics import median

LIBRARIES = {"funnet": "#d1495b", "PyTorch": "#30638e", "Flax": "#8d99ae", "Equinox": "#c5ccd6"}


def chart(results, path):
    """Each library's speed in its best form, as a share of the fastest's. The longer bar is the better."""
    import matplotlib.pyplot as plt

    columns = min(len(results), 4)
    lines = -(-len(results) // columns)
    size = 2.5 * max(columns, 2), 1.25 * lines + 0.4
    figure, panels = plt.subplots(lines, columns, figsize=size, layout="constrained", squeeze=False)
    for panel in panels.flat[len(results) :]:
        panel.remove()
    for panel, (name, rows) in zip(panels.flat, results.items(), strict=False):
        speeds = {"funnet": 1.0}
        for row in rows:
            if row["library"] in LIBRARIES and row["library"] != "funnet":
                speeds[row["library"]] = max(speeds.get(row["library"], 0), 1 / median(row["speedup"]))
        names = [library for library in LIBRARIES if library in speeds]
        shares = [speeds[library] / max(speeds.values()) for library in names]
        bars = panel.barh(names, shares, color=[LIBRARIES[library] for library in names])
        panel.bar_label(bars, [f"{share:.0%}" for share in shares], padding=2, fontsize=8)
        panel.set(xlim=(0, 1.25), xticks=[])
        panel.set_title(name, loc="left", fontsize=10, fontweight="bold")
        panel.tick_params(length=0, labelsize=9)
        panel.invert_yaxis()
        panel.spines[:].set_visible(False)
    figure.suptitle("Examples a second, as a share of the fastest: longer is better")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    chart(json.loads(Path(sys.argv[1]).read_text("utf-8"))["results"], sys.argv[2])
