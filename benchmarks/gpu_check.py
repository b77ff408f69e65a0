"""`make gpu-check`: conformance, agreement with the CPU, and the benchmark. Downloads nothing."""

import argparse
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import methods
from benchmarks.measure import OPEN_FILTERS
from tta_core import adapt, list_methods, load_model
from tta_core.conformance import check_method, models
from tta_core.method import get_method


def agrees_with_the_cpu(method: str, device: str, **settings: Any) -> None:
    """Over five batches and a short one, on the conformance model and on a ResNet-20."""
    resnet = load_model("cifar10-resnet20", pretrained=False)
    images = torch.rand(5, 32, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    declared = get_method(method).declared_options()
    options = {name: value for name, value in OPEN_FILTERS.items() if name in declared}
    for model, batches in ((models.classifier(), models.batches(5)), (resnet, list(images))):
        on_cpu = adapt(model, method, source=batches[:2], **options)
        on_gpu = adapt(model.to(device), method, source=batches[:2], **options, **settings)
        for x in [*batches, batches[0][:7]]:
            ours, expected = on_gpu(x).cpu().softmax(1), on_cpu(x).softmax(1)
            torch.testing.assert_close(ours, expected, rtol=0, atol=5e-3)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check")
    parser.add_argument("--device", default="cuda", help="'cpu' rehearses all but the graphs")
    parser.add_argument("--no-benchmark", action="store_true")
    args = parser.parse_args()
    on_gpu = args.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    torch.backends.cudnn.allow_tf32 = False  # the benchmark's own processes keep the default

    checks: dict[str, Callable[[], None]] = {}
    for name in list_methods():
        checks[f"{name} conforms"] = partial(check_method, name, args.device)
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
        workloads = ["resnet20-1", "resnet20-200", "resnet50-64"]
        results = methods.compare(workloads, ["source", "tent"], args.device, peer="")
        print(results.to_string(float_format="{:.3g}".format))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
