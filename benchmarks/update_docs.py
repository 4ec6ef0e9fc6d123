"""Writes the tables of docs/performance.md from benchmarks/results.json.

nvrtc-kernels bench --json > benchmarks/results.json && python benchmarks/update_docs.py
"""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
MOST_ROWS = 20  # of a longer table, only the worst are shown


def duration(seconds: float) -> str:
    if seconds < 1e-2:
        return f"{seconds * 1e6:,.1f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 0.1 else f"{seconds:.2f} s"


def table(group: dict[str, Any]) -> str:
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
    summary = "\nGeometric mean {mean:.2f}, worst {worst:.2f}.\n".format(**group)
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + summary * (
        has_rate and len(rows) > 1
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="fail if they would change")
    only_check = parser.parse_args().check
    report = json.loads((ROOT / "benchmarks" / "results.json").read_text())
    sections = {name: table(group) for name, group in report["groups"].items()}
    machine = "{gpu}, NVRTC {nvrtc}, PyTorch {torch}, cuDNN {cudnn}.\n"
    sections["machine"] = machine.format(**report["machine"])

    path = ROOT / "docs" / "performance.md"
    old = path.read_text()
    marked = re.compile(r"(?s)(<!-- ([\w-]+) -->\n).*?(<!-- end -->)")
    if odd := {found[2] for found in marked.finditer(old)} ^ sections.keys():
        sys.exit(f"Only one of the page and the results has {', '.join(sorted(odd))}.")
    new = marked.sub(lambda found: found[1] + sections[found[2]] + found[3], old)
    if not only_check:
        path.write_text(new)
    elif new != old:
        sys.exit(f"{path.name} differs from the results. Run benchmarks/update_docs.py.")


if __name__ == "__main__":
    main()
