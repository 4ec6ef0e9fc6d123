"""Rewrites the tables of docs/performance.md from a report, for the groups that it holds.

nvrtc-kernels bench --json > report.json && python benchmarks/update_docs.py report.json
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
MOST_ROWS = 20  # of a longer table, only the worst are shown


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us" if seconds < 1e-2 else f"{seconds:.2f} s"


def table(group: dict[str, Any], machine: str) -> str:
    rows = group["rows"]
    for row in rows:
        if not row["correct"]:
            sys.exit(f"{row['case']} gave a wrong result.")
    if len(rows) > MOST_ROWS:
        rows = sorted(rows, key=lambda row: row["ratio"])[:3]
    has_rate = any(row["flops"] for row in rows)
    lines = [["case", "ours", group["peer"], "ratio"] + ["our TFLOP/s"] * has_rate]
    lines.append(["---"] + ["---:"] * (len(lines[0]) - 1))
    for row in rows:
        times = [duration(row[side]) for side in ("seconds", "peer_seconds")]
        ratio = f"{row['ratio']:.2f}" if row["ratio"] < 100 else f"{row['ratio']:,.0f}"
        rate = f"{row['flops'] / row['seconds'] / 1e12:.0f}"
        lines.append([row["case"], *times, ratio] + [rate] * has_rate)
    summary = f"Geometric mean {group['mean']:.2f}, worst {group['worst']:.2f}. " * has_rate
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{summary}{machine}\n"


def main() -> None:
    report = json.loads(Path(sys.argv[1]).read_text())
    machine = "{gpu}, NVRTC {nvrtc}, PyTorch {torch}, cuDNN {cudnn}.".format(**report)
    page = PAGE.read_text()
    for name, group in report["groups"].items():
        section = rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        page, found = re.subn(section, table(group, machine), page, count=1)
        if not found:
            sys.exit(f"{PAGE.name} has no table for {name}.")
    PAGE.write_text(page)


if __name__ == "__main__":
    main()
