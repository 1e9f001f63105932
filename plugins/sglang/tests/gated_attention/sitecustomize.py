"""On a server's PYTHONPATH, this gives it the two CPU kernels of Qwen3.5's full attention, in plain torch."""

import torch


def _normed_with_gate(queries_and_gates, keys, query_weight, key_weight, epsilon, width, heads):
    def normed(values, weight):
        return torch.nn.functional.rms_norm(values, (width,), 1 + weight, epsilon)

    queries, gates = queries_and_gates.unflatten(1, (heads, 2, width)).unbind(2)
    return normed(queries, query_weight), normed(keys.unflatten(1, (-1, width)), key_weight), gates.contiguous()


torch.ops.sgl_kernel.fused_qk_gemma_rmsnorm_with_gate_cpu = _normed_with_gate
torch.ops.sgl_kernel.fused_sigmoid_mul_cpu = lambda values, gates: values.mul_(gates.sigmoid())
