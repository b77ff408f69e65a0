"""`make bench`. Run it on a quiet machine."""

import argparse
import platform
from pathlib import Path

import pandas as pd
import torch

from benchmarks import data, methods
from benchmarks.measure import WORKLOADS
from tta_core import list_methods

PARTS = ("methods", "data", "corruptions")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument(
        "--peer", default="", help="a checkout of mariodoebler/test-time-adaptation"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--methods", nargs="+", choices=list_methods(), default=list_methods())
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="for the CSV files")
    args = parser.parse_args()
    if args.peer and not (Path(args.peer).expanduser() / "classification" / "conf.py").exists():
        parser.error(f"{args.peer} has no classification/conf.py, so it is not the peer's checkout")
    args.out.mkdir(parents=True, exist_ok=True)

    def show(name: str, table: pd.DataFrame) -> None:
        table.to_csv(args.out / f"{name}.csv")
        print(f"\n{name}\n{table.to_string(float_format='{:.3g}'.format)}", flush=True)

    gpu = "" if args.device == "cpu" else f", {torch.cuda.get_device_name(args.device)}"
    print(
        f"torch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} threads{gpu}"
    )
    if "methods" in args.parts:
        results = methods.compare(args.workloads, args.methods, args.device, args.peer)
        show("measurements", results)
        show("speed-ups", methods.speed_ups(results))
    if "data" in args.parts:
        show("data", data.data_handling())
    if "corruptions" in args.parts:
        from benchmarks import corruptions

        show("corruptions", corruptions.time_corruptions())


if __name__ == "__main__":
    main()
