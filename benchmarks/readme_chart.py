"""`python -m benchmarks.readme_chart` draws docs/speed.png from docs/performance.md."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
WORKLOADS = {
    "dense": "The same layers every step",
    "accumulated": "Four micro-batches",
    "layerdrop-by-rank": "LayerDrop, drawn by each rank",
    "layerdrop": "LayerDrop, one seed for all ranks",
    "tasks": "One of 16 tasks on each rank",
}
SECTION = "Eight H100s, modelled"
# The chart's title, and the columns of native DDP and of FlexDDP.
PANELS = [("MODELLED step: 8 H100s, NVLink", 2, 3), ("MODELLED step: 8 H100s, PCIe", 5, 6)]
RIVALS = [("Native DDP with its best flags", "#b4b9c2", -0.2), ("FlexDDP", "#1f66c1", 0.2)]


def column(number: int) -> list[float]:
    text = (DOCS / "performance.md").read_text().split(f"## {SECTION}\n")[1].split("\n#")[0]
    rows = [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]
    cells = {row[0]: row[number] for row in rows if len(row) > number}
    return [float(cells[workload]) for workload in WORKLOADS]


def main() -> None:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for axes, (title, *numbers) in zip(figure.subplots(1, 2, sharey=True), PANELS, strict=True):
        for number, (name, colour, shift) in zip(numbers, RIVALS, strict=True):
            values = column(number)
            places = [at + shift for at in range(len(values))]
            bars = axes.barh(places, values, 0.4, color=colour, label=name)
            axes.bar_label(bars, [f"{value:.0f} ms" for value in values], padding=2, fontsize=8)
        axes.set_title(title, fontsize=9)
        axes.set_yticks(range(len(WORKLOADS)), WORKLOADS.values(), fontsize=9)
        axes.set(xticks=[], ylim=(len(WORKLOADS) - 0.5, -0.5))
        axes.margins(x=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    handles, names = axes.get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=2, fontsize=9, frameon=False)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
