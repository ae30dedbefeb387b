"""Turn stored runs into the tables and plots of docs/results.md."""

from typing import Any

import record
from experiments import TABLES, Row
from matplotlib.figure import Figure

TEMPERATURES = {0.2: "temperature_0.2", 0.4: "dual_head", 1.0: "temperature_1.0"}


def publish() -> None:
    for name, rows in TABLES.items():
        _publish_table(name, [_format_cells(row) for row in rows])
    results = {temperature: record.load(run) for temperature, run in TEMPERATURES.items()}
    _plot_temperatures({temperature: result for temperature, result in results.items() if result})


def _publish_table(name: str, cells: list[dict[str, str]]) -> None:
    columns = [column for column in cells[0] if any(row[column] for row in cells)]
    record.publish(name, [columns, *([row[column] for column in columns] for row in cells)])


def _format_cells(row: Row) -> dict[str, str]:
    result = record.load(row.run) or {}
    curves = result.get("curves", {})
    final = dict(result.get("correction", {}))
    for score, activity in (("iou", "moved"), ("label_acc", "relabelled")):
        if score in curves and any(curves[activity]):
            final[score] = curves[score][-1]
    return {
        "Method": f"[{row.title}](../configs/{result['config']}.py)" if result else row.title,
        "mAP50": f"[{result['mAP50']:.1f}](results/{row.run}.json)" if result else "not run",
        "mAP75": f"{result['mAP75']:.1f}" if result else "",
        "Recovery": _format_recovery(result["mAP50"], row) if result else "",
        "Box IoU": f"{final['iou']:.2f}" if "iou" in final else "",
        "Labels right": f"{final['label_acc']:.0%}" if "label_acc" in final else "",
        "Estimated label noise": f"{final['estimated_wrong_class']:.1%}" if "changed" in final else "",
        "Paper's mAP50 (other protocol)": f"{row.paper:.1f}" if row.paper else "",
    }


def _format_recovery(score: float, row: Row) -> str:
    floor, ceiling = (
        [result["mAP50"] for run in runs if (result := record.load(run))] for runs in (row.floor, row.ceiling)
    )
    return f"{(score - max(floor)) / (max(ceiling) - max(floor)):.0%}" if floor and ceiling else ""


def _plot_temperatures(results: dict[float, dict[str, Any]]) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    scores, divergence = figure.subplots(1, 2)
    scores.plot(list(results), [result["mAP50"] for result in results.values()], "o-")
    scores.set(xlabel="Temperature T", ylabel="mAP50", xticks=list(TEMPERATURES))
    for temperature, result in results.items():
        divergence.plot(result["epochs"], result["curves"]["discrepancy"], "o-", label=f"T = {temperature}")
    divergence.set(xlabel="Epoch", ylabel="Mean discrepancy (Eq. 1)", ylim=(0, None))
    if results:
        divergence.legend(frameon=False)
    for axes in (scores, divergence):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(record.RESULTS / "temperature_and_divergence.png", dpi=100)
