"""ResNet-50 as a DSP would have it, with per-channel int8 weights and uint16 activations, evaluated on this host.

    pip install transformers torchao pillow
    python examples/executorch_resnet.py [--device cuda] [PICTURE ...]

Without pictures it calibrates and runs on smooth noise.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers
from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

from fewbits.integrations.executorch import accelerate, report

MODEL = "microsoft/resnet-50"
ACTIVATIONS = QuantizationSpec(torch.uint16, MinMaxObserver, 0, 65535, torch.per_tensor_affine)
WEIGHTS = QuantizationSpec(torch.int8, PerChannelMinMaxObserver, -127, 127, torch.per_channel_symmetric, ch_axis=0)


class WideActivations(Quantizer):
    """Quantizes the operands of each convolution, linear layer and sum, and its result after any ReLU."""

    def annotate(self, model: torch.fx.GraphModule) -> torch.fx.GraphModule:
        aten = torch.ops.aten
        operands = dict.fromkeys((aten.conv2d.default, aten.linear.default), (ACTIVATIONS, WEIGHTS))
        operands |= dict.fromkeys((aten.add.Tensor, aten.add_.Tensor), (ACTIVATIONS, ACTIVATIONS))
        for node in model.graph.nodes:
            if node.target in operands:
                specs = dict(zip(node.args, operands[node.target], strict=False))
                node.meta["quantization_annotation"] = QuantizationAnnotation(specs, _annotated=True)
                last = next((user for user in node.users if user.target == aten.relu.default), node)
                annotation = last.meta.setdefault("quantization_annotation", QuantizationAnnotation(_annotated=True))
                annotation.output_qspec = ACTIVATIONS
        return model

    def validate(self, model: torch.fx.GraphModule) -> None:
        """Every graph will do: what is not annotated stays in floating point."""


class Logits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForImageClassification.from_pretrained(MODEL, dtype=torch.float32)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixels).logits


def quantized(model: torch.nn.Module, pixels: torch.Tensor) -> torch.fx.GraphModule:
    observed = prepare_pt2e(torch.export.export(model.eval(), (pixels,)).module(), WideActivations())
    observed(pixels)
    return convert_pt2e(observed)


def load_pixels(paths: list[str]) -> torch.Tensor:
    if not paths:
        noise = torch.randn(4, 3, 14, 14, generator=torch.Generator().manual_seed(0))
        return F.interpolate(noise, size=224, mode="bicubic")
    from PIL import Image

    pictures = [Image.open(path).convert("RGB") for path in paths]
    return transformers.AutoImageProcessor.from_pretrained(MODEL)(pictures, return_tensors="pt").pixel_values


def milliseconds(model: Callable[[torch.Tensor], torch.Tensor], pixels: torch.Tensor) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        model(pixels).cpu()  # waits for a GPU
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pictures", nargs="*")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    pixels = load_pixels(arguments.pictures).to(arguments.device)
    graph = quantized(Logits().to(arguments.device), pixels)
    expected = graph(pixels)

    fast = accelerate(copy.deepcopy(graph))
    identical = torch.equal(fast(pixels).view(torch.int32), expected.view(torch.int32))
    swapped, left = report(fast)
    print(f"{MODEL} on {arguments.device}, a batch of {len(pixels)}: {len(swapped)} nodes swapped, {len(left)} left")
    print(f"Logits identical to the graph's own, bit for bit: {identical}")
    before, after = milliseconds(graph, pixels), milliseconds(fast, pixels)
    print(f"Exported graph {before:.1f} ms, accelerated {after:.1f} ms: {before / after:.2f} times as fast")

    for arithmetic in ("cadence", "hifi", "executorch_portable"):
        logits = accelerate(fast, arithmetic=arithmetic)(pixels)
        print(
            f"{arithmetic}: {(logits != expected).sum()} of {logits.numel()} logits differ, "
            f"by at most {(logits - expected).abs().max():.2g} (the largest logit is {expected.abs().max():.3g}); "
            f"{(logits.argmax(-1) == expected.argmax(-1)).sum()} of {len(logits)} classes agree"
        )
    if not identical:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
