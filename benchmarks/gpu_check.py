"""`make gpu-check`: conformance, agreement with the CPU, and the benchmark. Downloads nothing."""

import argparse
import sys
import traceback
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks import methods
from benchmarks.log import Log, show
from benchmarks.workloads import FULL_WORK, WORKLOADS, declared
from tta_core import adapt, list_methods, load_model
from tta_core.conformance import Trial, check_method, models
from tta_core.method import get_method


def cheap(method: str) -> dict[str, Any]:
    views = {} if method in ("tda", "dpe") else {"views": 2}
    return declared(method, views | {"population": 4, "start": 2, "moves": 2})


def agrees_with_the_cpu(method: str, device: str, **settings: Any) -> None:
    """Over five batches and a short one, on the conformance model and on a ResNet-20."""
    resnet = load_model("cifar10-resnet20", pretrained=False)
    images = list(torch.rand(7, 8, 3, 32, 32, generator=torch.Generator().manual_seed(0)))
    labelled = list(zip(images[5:], (torch.arange(16) % 10).split(8), strict=True))
    options = declared(method, FULL_WORK | {"update_every": 16}) | cheap(method)
    if method in ("cotta", "rmt"):  # Adam on all weights turns rounding into whole steps
        options["optimizer"] = "sgd"
    card = get_method(method).card
    cases = [(Trial(get_method(method)).model(), models.batches(5), models.source())]
    if not card.recipe and "tokens" not in card.needs:
        cases.append((resnet, images[:5], labelled))
    for model, batches, source in cases:
        on_cpu = adapt(model, method, source=source, **options)
        on_gpu = adapt(model.to(device), method, source=source, **options, **settings)
        for x in [*batches, batches[0][:7]]:
            ours, expected = on_gpu(x).cpu().softmax(1), on_cpu(x).softmax(1)
            torch.testing.assert_close(ours, expected, rtol=0, atol=5e-3)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check")
    parser.add_argument("--device", default="cuda", help="'cpu' rehearses all but the graphs")
    parser.add_argument(
        "--methods", nargs="+", choices=list_methods(), default=list_methods(), metavar="METHOD"
    )
    parser.add_argument("--no-benchmark", action="store_true")
    args = parser.parse_args()
    on_gpu = args.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    torch.backends.cudnn.allow_tf32 = False  # the benchmark's own processes keep the default

    checks: dict[str, Callable[[], None]] = {}
    for name in args.methods:
        if name == "foa" and not find_spec("cmaes"):
            print("skip foa: cmaes is not installed")
            continue
        options = cheap(name)
        checks[f"{name} conforms"] = partial(check_method, name, args.device, **options)
        checks[f"{name} agrees"] = agrees = partial(agrees_with_the_cpu, name, args.device)
        if on_gpu and get_method(name).card.static:
            checks[f"{name} agrees as a CUDA graph"] = partial(agrees, cuda_graph=True)
    failed = 0
    for title, check in checks.items():
        try:
            check()
            print(f"ok   {title}", flush=True)
        except Exception:
            failed += 1
            print(f"FAIL {title}\n{traceback.format_exc()}", flush=True)
    print(f"{len(checks) - failed} passed, {failed} failed")

    if not args.no_benchmark:
        log = Log(methods.COLUMNS)
        for name in ("resnet20-1", "resnet20-200", "resnet50-64"):
            methods.compare(WORKLOADS[name], ["tent"], args.device, "", log)
        show("measurements", log.table())
        failed += log.failures
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
