"""`make bench`. Run it on a quiet machine."""

import argparse
import platform
import sys
from pathlib import Path

import torch

from benchmarks import corruptions, data, methods, summary
from benchmarks.log import Log, show
from benchmarks.peer import import_peer
from benchmarks.processes import in_own_process
from benchmarks.workloads import WORKLOADS
from tta_core import list_methods

PARTS = ("methods", "data", "corruptions")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks")
    add = parser.add_argument
    add("--peer", default="", help="a checkout of mariodoebler/test-time-adaptation")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--methods", nargs="+", choices=list_methods(), default=list_methods(), metavar="METHOD")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--all-pairs", action="store_true", help="also where a workload leaves a method out")
    add("--rehearse", action="store_true", help="tiny batches, to see that everything runs")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--out", type=Path, default=Path("build/bench"), help="each part replaces its CSV files")
    args = parser.parse_args()
    if args.peer and not (Path(args.peer).expanduser() / "classification" / "conf.py").exists():
        parser.error(f"{args.peer} has no classification/conf.py, so it is not the peer's checkout")
    if args.peer and "methods" in args.parts:
        try:
            in_own_process(import_peer, args.peer)
        except ImportError as error:
            parser.error(f"the peer cannot be imported: {error}. Add its packages to PYTHONPATH")
    return args


def time_methods(args: argparse.Namespace) -> Log:
    log = Log(methods.COLUMNS, args.out / "measurements.csv")
    for workload in (WORKLOADS[name] for name in dict.fromkeys(args.workloads)):
        chosen = [m for m in dict.fromkeys(args.methods) if args.all_pairs or m in workload.methods]
        if chosen:
            sized = workload.tiny() if args.rehearse else workload
            methods.compare(sized, chosen, args.device, args.peer, log)
        else:
            print(f"{workload.name} times none of these methods without --all-pairs")
    results = log.table()
    show("measurements", results)
    print(summary.notes(results))
    ratios = summary.against_the_peer(results)
    ratios.to_csv(args.out / "speed-ups.csv", index=False)
    show("speed-ups against the peer", ratios)
    return log


def time_data(args: argparse.Namespace) -> Log:
    log = Log(data.COLUMNS, args.out / "data.csv")
    data.data_handling(log, args.rehearse)
    show("data", log.table())
    return log


def time_corruptions(args: argparse.Namespace) -> Log:
    log = Log(corruptions.COLUMNS, args.out / "corruptions.csv")
    corruptions.time_corruptions(log, args.rehearse)
    show("corruptions", log.table())
    return log


def main() -> int:
    args = arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    gpu = "" if args.device == "cpu" else f", {torch.cuda.get_device_name(args.device)}"
    threads = torch.get_num_threads()
    print(f"torch {torch.__version__}, {platform.machine()}, {threads} threads{gpu}", flush=True)
    parts = zip(PARTS, (time_methods, time_data, time_corruptions), strict=True)
    failures = sum(run(args).failures for name, run in parts if name in args.parts)
    if failures:
        print(f"\n{failures} failed: see the error column.", file=sys.stderr)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
