import argparse
import json
import secrets
import statistics
from pathlib import Path

from bench import cases, costs, main_job
from bench.timing import Timer, new_process


def compare(timer, group):
    """Prints a row for each case: milliseconds, and how many times faster ours is than the fastest peer."""
    rows, ratios = {}, []
    for case in group:
        rows[str(case)] = times = timer.measure(case)
        peers = [seconds for label, seconds in times.items() if not label.startswith(("ours", "("))]
        ratios += [min(peers) / times["ours"]] if peers else []
        columns = "   ".join(f"{label} {1e3 * seconds:.4g}" for label, seconds in times.items())
        print(f"  {case!s:<36}{f'{ratios[-1]:5.2f}x' if peers else '':<9}{columns}", flush=True)
    if ratios:
        print(f"  geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")
    return rows


def one_off_costs():
    results = {}
    for measure in costs.start_up, costs.first_calls, costs.long_sequence:
        with new_process() as worker:
            results |= worker.submit(measure).result()
    for name, value in results.items():
        print(f"  {name}: {value:.3g}")
    return results


def pronunciation(data, seeds):
    if data is None:
        print("  skipped: it needs --cmudict")
        return {}
    results = main_job.run(data, seeds)
    for label, result in results.items():
        print(f"  {label}: " + ", ".join(f"{name} {value:.4g}" for name, value in result.items()))
    if "PyTorch" in results:
        print(f"  {results['PyTorch']['train (s)'] / results['ours, mean']['train (s)']:.2f}x sooner than PyTorch")
    return results


def main():
    names = [*cases.groups(0), "costs", "main"]
    parser = argparse.ArgumentParser(prog="python -m bench", description="Time minigrad beside the installed peers.")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--cmudict", type=Path, metavar="DIR", help="a folder with train.tsv, dev.tsv and test.tsv")
    parser.add_argument("--seeds", type=int, default=3, help="runs of the main job")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shapes", type=int, default=secrets.randbelow(10_000), help="the seed of the fresh shapes")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the cases whose name contains TEXT")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="cuda has kernels, training and cells")
    parser.add_argument("--tiny", action="store_true", help="with --device cuda: sizes for the simulator")
    options = parser.parse_args()
    groups = cases.groups(options.shapes) if options.device == "cpu" else cases.gpu_groups(options.tiny)
    names = names if options.device == "cpu" else list(groups)
    if unknown := set(options.groups) - set(names):
        parser.error(f"there is no group {unknown.pop()!r}")

    timer, results = Timer(options.rounds, options.device, 1 if options.tiny else 10), {}
    for name in options.groups or names:
        print(name + f" (--shapes {options.shapes})" * (name == "fresh") + ", in ms" * (name in groups), flush=True)
        if name in groups:
            results[name] = compare(timer, [case for case in groups[name] if options.only in str(case)])
        else:
            results[name] = one_off_costs() if name == "costs" else pronunciation(options.cmudict, options.seeds)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
