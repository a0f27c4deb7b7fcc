"""AWQ and GPTQ copies of tiny checkpoints."""

import shutil
import tempfile

import torch

from tests.checkpoints import edit_config, edit_weights, tiny_checkpoint

GROUP = 16
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False}
GPTQMODEL = GPTQ | {"meta": {"quantizer": ["gptqmodel:4.2.5"]}}


def tiny_transposed(folder, declared, **config):
    with tempfile.TemporaryDirectory() as source:
        transposed_copy(tiny_checkpoint(source, **config), folder, declared)
    return str(folder)


def transposed_copy(source, folder, declared):
    """Quantise each projection whose rows are whole groups. Experts must be separate.

    Returns the float32 matrices that the quantised ones stand for, by name.
    """
    shutil.copytree(source, folder, dirs_exist_ok=True)
    dequantised, generator = {}, torch.Generator().manual_seed(0)

    def edit(tensors):
        for name, weight in list(tensors.items()):
            if "proj" in name and weight.dim() == 2 and not weight.shape[1] % GROUP:
                parts, dequantised[name] = quantised(tensors.pop(name), declared, generator)
                tensors |= {name.replace("weight", key): part for key, part in parts.items()}

    edit_config(edit_weights(folder, edit), quantization_config=declared)
    return dequantised


def quantised(weight, declared, generator):
    """A matrix's stored tensors, and the matrix that they stand for."""
    bits, (outputs, inputs) = declared["bits"], weight.shape
    size = inputs if declared["group_size"] == -1 else declared["group_size"]
    groups, grid = torch.arange(inputs) // size, (inputs // size, outputs)
    if declared.get("desc_act"):
        groups = groups[torch.randperm(inputs, generator=generator)]
    scales = ((1 + torch.rand(grid, generator=generator)) / 2**bits).half()
    zeros = torch.randint(2**bits, grid, generator=generator)
    if declared.get("sym"):
        zeros.fill_(2 ** (bits - 1))
    codes = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 2**bits - 1).long()
    values = ((codes - zeros[groups]) * scales[groups].float()).T.contiguous()

    if declared["quant_method"] == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        words = {"qweight": _words(codes, 4, order), "qzeros": _words(zeros, 4, order)}
        return words | {"scales": scales}, values
    if declared.get("checkpoint_format") != "gptq_v2":
        zeros = zeros - 1 if "meta" in declared else (zeros - 1) % 2**bits
    order = list(range(32 // bits))
    words = {"qweight": _words(codes.T, bits, order).T, "qzeros": _words(zeros, bits, order)}
    stored = words | {"scales": scales, "g_idx": groups.int()}
    return {key: tensor.contiguous() for key, tensor in stored.items()}, values


def _words(codes, bits, order):
    """A code of -1 borrows from the next one."""
    fields = codes.unflatten(1, (-1, len(order)))[..., order]
    return (fields * 2 ** (bits * torch.arange(len(order)))).sum(2).int().contiguous()
