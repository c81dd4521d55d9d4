"""The table and the chart. `python -m benchmarks.output CHART RESULTS...` draws several runs."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Run = dict[str, Any]  # As saved: "setting", "machine" and "results".


def _is_resolved(row: dict[str, Any]) -> bool:
    """False where steps vary so much that the baseline's overhead might be nothing at all."""
    return bool(row["ratio_interval"][1] < 100)


def table(run: Run) -> str:
    lines = [
        "| Workload | Step, no wrapper | Step, baseline | Step, FlexDDP | Overhead, baseline "
        "| Overhead, FlexDDP | Floor | Ratio (90% interval) | Target |",
        "|---" * 9 + "|",
    ]
    times = [
        "bare_step",
        "baseline_step",
        "flexddp_step",
        "baseline_overhead",
        "flexddp_overhead",
        "floor",
    ]
    for row in run["results"]:
        ratio = "{:.2f} ({:.2f} to {:.2f})".format(row["ratio"], *row["ratio_interval"])
        if not _is_resolved(row):
            ratio = f"{row['ratio']:.2f} (within noise)"
        target = "" if row["target"] is None else f"{row['target']:.2f}"
        cells = [row["title"], *(f"{row[key]:.1f}" for key in times), ratio, target]
        lines.append(f"| {' | '.join(cells)} |")
    baselines = [f"- {row['title']}: {row['baseline']}" for row in run["results"]]
    return "\n".join([f"{run['setting']}. Times in ms.", "", *lines, "", "Baselines:", *baselines])


def draw(runs: Sequence[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    drawn = [list(filter(_is_resolved, run["results"])) for run in runs]
    titles = list(dict.fromkeys(row["title"] for rows in drawn for row in rows))
    figure = Figure(figsize=(2.8 + 3.6 * len(runs), 1.3 + 0.42 * len(titles)), layout="constrained")
    for axes, run in zip(
        figure.subplots(1, len(runs), sharey=True, squeeze=False)[0], runs, strict=True
    ):
        rows = drawn[runs.index(run)]
        for key, name, colour, shift in [
            ("baseline_overhead", "Native DDP at its best", "#b4b9c2", -0.2),
            ("flexddp_overhead", "FlexDDP", "#1f66c1", 0.2),
        ]:
            bars = axes.barh(
                [titles.index(row["title"]) + shift for row in rows],
                [max(0, row[key] / row["baseline_overhead"]) for row in rows],
                0.4,
                color=colour,
                label=name,
            )
            axes.bar_label(bars, [f"{row[key]:.1f} ms" for row in rows], padding=2, fontsize=8)
        axes.set_title(run["setting"], fontsize=9)
        axes.set_xlabel("overhead per step, relative to the baseline", fontsize=8)
        axes.set_yticks(range(len(titles)), titles, fontsize=9)
        axes.set_ylim(len(titles) - 0.5, -0.5)
        axes.margins(x=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    draw([json.loads(Path(name).read_text()) for name in sys.argv[2:]], Path(sys.argv[1]))
