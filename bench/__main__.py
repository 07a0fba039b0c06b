"""Prints each group's results as a Markdown table."""

import argparse
import json
import secrets
import statistics
from pathlib import Path

from bench import cases, ceiling, costs, main_job, ranks, scaling, targets
from bench.timing import Timer, alone
from minigrad.backends.cpu import HAS_BFLOAT16


def _row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def _header(*cells):
    _row(*cells)
    print("|---" * len(cells) + "|")


def _number(value):
    return f"{value:.0f}" if value >= 1000 else f"{value:.3g}"


def compare(timer, group, peak_rate):
    """For each case: milliseconds, how many times as fast ours is as the fastest peer, and our share of the ceiling."""
    _header("Case", "Ours (ms)", "Others (ms)", "Speed-up", "Of ceiling", "Target")
    rows = {}
    for case in group:
        times = timer.measure(case)
        peers = [seconds for label, seconds in times.items() if not label.startswith(("ours", "("))]
        ratio = min(peers) / times["ours"] if peers else None
        share = peak_rate and case.operations and case.operations / times["ours"] / peak_rate
        met = targets.is_met(case, times, ratio, share) if peers and peak_rate else None
        name = f"{case}{', inference' * (case.kind == 'infer')}"
        rows[name] = {"seconds": times, "ratio": ratio, "share of ceiling": share, "target met": met}
        others = "; ".join(f"{label} {_number(1e3 * own)}" for label, own in times.items() if label != "ours")
        verdict = {None: "", True: "met", False: "**missed**"}[met]
        _row(
            name,
            _number(1e3 * times["ours"]),
            others,
            f"{ratio:.2f}" if ratio else "",
            f"{share:.0%}" if share else "",
            verdict,
        )
    if ratios := [row["ratio"] for row in rows.values() if row["ratio"]]:
        print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x.")
    return rows


def tabulate(rows):
    columns = list(dict.fromkeys(name for row in rows.values() for name in row))
    _header("", *columns)
    for name, row in rows.items():
        _row(name, *(_number(row[column]) if column in row else "" for column in columns))
    return rows


def _parser(names):
    parser = argparse.ArgumentParser(prog="python -m bench", description="Time minigrad beside the installed peers.")
    add = parser.add_argument
    add("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(names)} (default: all)")
    add("--quick", action="store_true", help="a few cases, in under a minute")
    add("--only", default="", metavar="TEXT", help="only the cases whose name contains TEXT")
    add("--cmudict", type=Path, metavar="DIR", help="for main: a folder with train.tsv, dev.tsv and test.tsv")
    add("--seeds", type=int, default=2, help="runs of the main job with default settings")
    add("--rounds", type=int, default=5)
    add("--shapes", type=int, default=secrets.randbelow(10_000), help="the seed of the fresh shapes")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--chart", type=Path, metavar="FILE", help="draw the training group here; needs matplotlib")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="cuda has kernels, training and cells")
    add("--tiny", action="store_true", help="with --device cuda: sizes for the simulator")
    return parser


def main():
    others = {
        "memory": costs.memory,
        "costs": costs.one_off,
        "scaling": lambda: scaling.run(timer),
        "ranks": ranks.run,
        "main": lambda: main_job.run(options.cmudict, options.seeds),
    }
    parser = _parser([*cases.groups(0), *others])
    options = parser.parse_args()
    is_cpu = options.device == "cpu"
    groups = cases.groups(options.shapes) if is_cpu else cases.gpu_groups(options.tiny)
    if not HAS_BFLOAT16:
        groups.pop("bfloat16", None)
    if options.quick:
        groups = {name: few for name, group in groups.items() if (few := list(filter(cases.quick, group)))}
    known = [*groups, *(others if is_cpu and not options.quick else ())]
    names = options.groups or [name for name in known if name != "main" or options.cmudict]
    if unknown := set(names) - set(known):
        parser.error(f"there is no group {unknown.pop()!r} here")
    if ("main" in names and not options.cmudict) or (options.chart and "training" not in names):
        parser.error("the group main needs --cmudict, and --chart needs the group training")

    timer = Timer(3 if options.quick else options.rounds, options.device, 1 if options.tiny else 10)
    results = {"ceiling": alone(ceiling.measure) if is_cpu else None, "shapes": options.shapes}
    if is_cpu:
        print(
            f"FMA ceiling: {results['ceiling'] / 1e9:.0f} GFLOP/s in float32. Fresh shapes: --shapes {options.shapes}"
        )
    for name in names:
        print(f"\n## {name}\n", flush=True)
        if name in groups:
            chosen = [case for case in groups[name] if options.only in str(case)]
            results[name] = compare(timer, chosen, results["ceiling"])
        else:
            results[name] = tabulate(others[name]())
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    if options.chart:
        from bench import chart

        chart.draw(results["training"], options.chart)


if __name__ == "__main__":
    main()
