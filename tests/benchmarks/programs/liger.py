"""liger-kernel's RMS norm, layer norm, SwiGLU and cross entropy, forward and backward."""

import measuring
import torch
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch.nn import functional

HIDDEN, INTERMEDIATE, VOCABULARY, EPSILON = 4096, 14336, 32000, 1e-6


def operations(rows):
    """Each operation's name, liger's function, torch's, and the shapes of their arguments."""
    labels = torch.randint(VOCABULARY, (rows,), device="cuda")
    # liger writes the gradients of the last two over their arguments, so it is given copies.
    return [
        (
            "RMS norm",
            lambda x, weight: LigerRMSNormFunction.apply(x, weight, EPSILON, 0.0, "llama", False),
            lambda x, weight: functional.rms_norm(x, (HIDDEN,), weight, EPSILON),
            [(rows, HIDDEN), (HIDDEN,)],
        ),
        (
            "layer norm",
            lambda x, weight, bias: LigerLayerNormFunction.apply(x, weight, bias, EPSILON),
            lambda x, weight, bias: functional.layer_norm(x, (HIDDEN,), weight, bias, EPSILON),
            [(rows, HIDDEN), (HIDDEN,), (HIDDEN,)],
        ),
        (
            "SwiGLU",
            lambda gate, up: LigerSiLUMulFunction.apply(gate.clone(), up.clone()),
            lambda gate, up: functional.silu(gate) * up,
            [(rows, INTERMEDIATE)] * 2,
        ),
        (
            "cross entropy",
            lambda logits: LigerCrossEntropyFunction.apply(logits.clone(), labels, None)[0],
            lambda logits: functional.cross_entropy(logits, labels),
            [(rows, VOCABULARY)],
        ),
    ]


def main():
    torch.manual_seed(0)
    for rows, captured in ((4096, True), (3001, False)):
        for name, fused, plain, shapes in operations(rows):
            given = [torch.randn(shape, device="cuda").bfloat16() for shape in shapes]
            measuring.run_with_gradients(f"{name} of {rows} rows", fused, plain, given, 1e-2, captured)


if __name__ == "__main__":
    main()
    measuring.report()
