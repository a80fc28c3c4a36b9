"""fla-core's gated linear attention, forward and backward, against its recurrence in fp64."""

import measuring
import torch
from fla.ops.gla import chunk_gla

BATCH, HEADS, WIDTH = 2, 8, 128


def recurrence(q, k, v, gate):
    state, outputs = q.new_zeros(BATCH, HEADS, WIDTH, WIDTH), []
    for query, key, value, decay in zip(*(each.unbind(1) for each in (q, k, v, gate.exp())), strict=True):
        state = state * decay[..., None] + key[..., None] * value[..., None, :]
        outputs.append((query[..., None, :] @ state).squeeze(-2))
    return torch.stack(outputs, 1) * WIDTH**-0.5


def main():
    torch.manual_seed(0)
    for steps, captured in ((2048, True), (1500, False)):
        q, k, v, gate = torch.randn(4, BATCH, steps, HEADS, WIDTH, device="cuda")
        given = [each.bfloat16() for each in (q, k, v, torch.nn.functional.logsigmoid(gate))]
        name = f"chunk_gla over {steps} tokens"
        measuring.run_with_gradients(name, lambda *t: chunk_gla(*t)[0], recurrence, given, 2e-2, captured)


if __name__ == "__main__":
    main()
    measuring.report()
