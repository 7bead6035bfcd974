"""The picture of the link's table."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

_BARS = {
    "Ray actor": "#c3c7cf",
    "torch RPC": "#8b919c",
    "**Gradwire**": "#1f6feb",
    "Gradwire, `bfloat16`": "#5a9bf6",
    "Gradwire, `int8`": "#9cc3fa",
}


def draw(rows: list[list[str]], path: Path) -> None:
    cells = {row[0]: row[1:] for row in rows}
    names = [name.replace("*", "").replace("`", "") for name in _BARS]
    figure, panels = plt.subplots(
        1, len(rows[0]) - 1, figsize=(11, 2.7), sharey=True, layout="constrained"
    )
    for column, (panel, layout) in enumerate(zip(panels, rows[0][1:], strict=True)):
        labels = [cells[name][column].split()[0] for name in _BARS]
        times = np.array([float(label.replace(",", "")) for label in labels])
        panel.bar_label(panel.barh(names, times, color=list(_BARS.values())), labels, padding=3)
        panel.set(
            title=layout, xlim=(0, 1.25 * times.max()), xticks=[], ylim=(len(names) - 0.5, -0.5)
        )
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Milliseconds for one AdamW step across a 1 Gb/s link", weight="bold")
    figure.savefig(path, dpi=130)
