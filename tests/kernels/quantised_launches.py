"""Calls the CUDA products with GLM-5's shapes and quantised weights that hold no data."""

from dataclasses import dataclass

import torch

from tests.kernels.expert_launches import ExpertsRank, Mixture
from tests.kernels.quantised import FORMS
from tokenshard.collectives.columns import split
from tokenshard.kernels import cuda
from tokenshard.kernels.quantised import Encoding, QuantisedWeight
from tokenshard.kernels.rounding import Rounding

GLM_EXPERTS = Mixture(hidden=6144, width=2048, experts=256, k=8)
# The inputs and outputs of the dense MLP's gate and up, its down, the query's and the attention's.
GLM_PROJECTIONS = (6144, 2 * 12288), (12288, 6144), (2048, 64 * 256), (64 * 256, 6144)


@dataclass(frozen=True)
class Quantised:
    form: str
    projections: tuple[tuple[int, int], ...] = GLM_PROJECTIONS
    codes: Rounding | None = None


QUANTISED = {f"GLM-5-{form}": Quantised(form) for form in FORMS}
QUANTISED |= {f"GLM-5-{form}-mlp": Quantised(form, GLM_PROJECTIONS[:1]) for form in FORMS}
QUANTISED |= {
    f"GLM-5-{name}": Quantised(form, GLM_PROJECTIONS[:1], codes)
    for name, form, codes in (
        ("int8-codes", "int8-channel", Rounding(Encoding.INT8)),
        ("int8-asymmetric-codes", "int8-channel", Rounding(Encoding.INT8, symmetric=False)),
        ("fp8-codes", "fp8-channel", Rounding(Encoding.E4M3)),
        ("fp8-block-codes", "fp8-block", Rounding(Encoding.E4M3, group=128)),
    )
}


class QuantisedRank(ExpertsRank):
    def __init__(self, model, dtype, device, size=1, index=0):
        self._form, self._codes = model.form, model.codes
        super().__init__(GLM_EXPERTS, dtype, device, size, index, model.codes)
        self._linears = [
            cuda.prepare_linear(
                self.weight(split(outputs, size)[index], inputs), None, dtype, codes=model.codes
            )
            for inputs, outputs in model.projections
        ]

    def weight(self, rows, columns):
        encoding, group, scale_dtype, extra = FORMS[self._form]
        group, optional = group or columns, {}
        scales = self.new(rows, len(range(0, columns, group)), dtype=scale_dtype)
        if extra == "zero_points":
            optional = {"zero_points": torch.empty_like(scales, dtype=torch.int8)}
        elif extra:
            overall = self.new(rows, 1, dtype=torch.float32)
            optional = {"global_scales": overall, "divides": extra == "divides"}
        codes = self.new(rows, columns * encoding.bits // 8, dtype=torch.uint8)
        return QuantisedWeight(
            encoding, columns, group, codes, scales, **optional, dtype=self.dtype
        )

    def inputs(self, rows, width, routes=None):
        x = super().inputs(rows, width, routes)
        if not self._codes:
            return x
        scales = self.new(self.mixture.experts, 2, dtype=torch.float32)
        return cuda.round_inputs(x, self._codes, scales, width, routes, as_codes=True)

    def run(self, step):
        super().run(step)
        for linear in self._linears:
            linear(self.inputs(step.sequences * step.rows_each, linear.inputs))


WORKLOADS = QuantisedRank, QUANTISED
SWEPT = {f"GLM-5-{form}-mlp": 8 for form in ("fp8-block", "int4", "nvfp4-compressed-tensors")}
SWEPT |= {"GLM-5-fp8-block-codes": 8, "GLM-5-int8-asymmetric-codes": 8}
