"""`python -m benchmarks.readme_chart` draws docs/speed.png from docs/performance.md."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
WORKLOADS = {
    "Dense, 8 blocks": "The same layers every step",
    "LayerDrop 50%, per rank": "LayerDrop, drawn by each rank",
    "LayerDrop 50%, same on all ranks": "LayerDrop, one seed for all ranks",
    "Trunk and 12 task blocks": "One of 12 tasks on each rank",
}
# The page's section, the chart's title, the unit, and the columns of native DDP and of FlexDDP.
PANELS = [
    ("Two hosts, 1 Gbit/s", "Time of a step: 2 CPU ranks, 1 Gbit/s", "ms", 2, 3),
    ("Bytes on the wire", "Traffic of a step: 8 CPU ranks", "MB", 4, 5),
]
RIVALS = [("Native DDP with its best flags", "#b4b9c2", -0.2), ("FlexDDP", "#1f66c1", 0.2)]


def column(section: str, number: int) -> list[float]:
    text = (DOCS / "performance.md").read_text().split(f"## {section}\n")[1].split("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]
    cells = {row[0]: row[number] for row in rows}
    return [float(cells[workload].replace(",", "")) for workload in WORKLOADS]


def main() -> None:
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    for axes, (section, title, unit, *numbers) in zip(
        figure.subplots(1, 2, sharey=True), PANELS, strict=True
    ):
        for number, (name, colour, shift) in zip(numbers, RIVALS, strict=True):
            values = column(section, number)
            places = [at + shift for at in range(len(values))]
            bars = axes.barh(places, values, 0.4, color=colour, label=name)
            axes.bar_label(
                bars, [f"{value:,.0f} {unit}" for value in values], padding=2, fontsize=8
            )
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
