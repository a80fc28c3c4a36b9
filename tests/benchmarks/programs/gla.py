"""fla-core's gated linear attention, forward and backward, against its recurrence in fp64."""

import measuring
import torch
from fla.ops.gla import chunk_gla

BATCH, STEPS, HEADS, WIDTH = 2, 2048, 8, 128


def recurrence(q, k, v, gate):
    state, outputs = q.new_zeros(BATCH, HEADS, WIDTH, WIDTH), []
    for query, key, value, decay in zip(*(each.unbind(1) for each in (q, k, v, gate.exp())), strict=True):
        state = state * decay[..., None] + key[..., None] * value[..., None, :]
        outputs.append((query[..., None, :] @ state).squeeze(-2))
    return torch.stack(outputs, 1) * WIDTH**-0.5


def with_gradients(attend, tensors, upstream):
    output = attend(*tensors)
    return output, *torch.autograd.grad(output, tensors, upstream)


def main():
    torch.manual_seed(0)
    q, k, v, gate, upstream = torch.randn(5, BATCH, STEPS, HEADS, WIDTH, device="cuda")
    given = [each.bfloat16().requires_grad_() for each in (q, k, v, torch.nn.functional.logsigmoid(gate))]
    upstream = upstream.bfloat16()

    def error_of(found):
        wide = [each.detach().double().requires_grad_() for each in given]
        return max(map(measuring.relative_error, found, with_gradients(recurrence, wide, upstream.double())))

    measuring.run(
        "chunk_gla", lambda: with_gradients(lambda *t: chunk_gla(*t)[0], given, upstream), error_of, 2e-2
    )


if __name__ == "__main__":
    main()
