"""A quantised matrix, in the one form that both backends' products take."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor


class Encoding(enum.IntEnum):
    """What a code stands for. An integer's code is its value plus half the number of codes."""

    INT4 = 0
    INT8 = 1
    E2M1 = 2  # NVFP4's values
    E4M3 = 3
    E4M3_FNUZ = 4
    E5M2 = 5

    @property
    def bits(self) -> int:
        return 4 if self in (Encoding.INT4, Encoding.E2M1) else 8

    @property
    def is_integer(self) -> bool:
        return self in (Encoding.INT4, Encoding.INT8)

    def values(self) -> Tensor:
        """float32 [2**bits]: the value of each code."""
        codes = torch.arange(2**self.bits, dtype=torch.uint8)
        if self.is_integer:
            return codes.float() - len(codes) // 2
        if self is Encoding.E2M1:
            magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
            return torch.cat([magnitudes, -magnitudes])
        return codes.view(FP8_DTYPES[self]).float()


ENCODINGS = {  # by the type and the bits that a config names
    ("int", 4): Encoding.INT4,
    ("int", 8): Encoding.INT8,
    ("float", 4): Encoding.E2M1,
    ("float", 8): Encoding.E4M3,
}
FP8_DTYPES = {
    Encoding.E4M3: torch.float8_e4m3fn,
    Encoding.E4M3_FNUZ: torch.float8_e4m3fnuz,
    Encoding.E5M2: torch.float8_e5m2,
}

AS_FLOAT16 = {
    Encoding.E2M1: (9, 2.0**14),
    Encoding.E4M3: (7, 2.0**8),
    Encoding.E4M3_FNUZ: (7, 2.0**7),
    Encoding.E5M2: (8, 1.0),
}
"""Any hardware can decode a finite float code as a float16: move its sign to the top, shift its
other bits left by the first number, and multiply the float16 by the second."""

_TENSORS = "codes", "scales", "zero_points", "global_scales"


@dataclasses.dataclass(frozen=True, slots=True)
class QuantisedWeight:
    """[rows, columns] of `(value - zero point) * scale`, each step rounded to float32.

    Every tensor has an entry for each row, even where the checkpoint shares one scale among rows.
    So ranks may cut a matrix anywhere, and projections with different scales join into one product.
    A product has the bits that it would have with the matrix that `dequantise` returns.
    """

    encoding: Encoding
    columns: int
    group: int  # columns that share a scale: an even number, or all; the last group may be short
    codes: Tensor  # uint8 [rows, bytes]; of two 4-bit codes, the first is in the low bits
    scales: Tensor  # [rows, groups]: 16- or 32-bit floats, or E4M3 codes as uint8
    zero_points: Tensor | None = None  # int8 [rows, groups]
    global_scales: Tensor | None = None  # float32 [rows, 1], which multiply the scales first
    divides: bool = False  # whether the global scales divide them instead
    dtype: torch.dtype = torch.float32  # CUDA's products round each weight to this

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.columns

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: t for name in _TENSORS if (t := getattr(self, name)) is not None}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def is_cuda(self) -> bool:
        return self.codes.is_cuda

    @property
    def layout(self) -> tuple[object, ...]:
        """Matrices with equal layouts differ only in their rows."""
        dtypes = [(name, tensor.dtype) for name, tensor in self.tensors.items()]
        return self.encoding, self.columns, self.group, self.divides, *dtypes

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """This matrix with each of its tensors changed alike, as by moving it or taking rows."""
        changed = {name: change(tensor) for name, tensor in self.tensors.items()}
        return dataclasses.replace(self, **changed)  # type: ignore[arg-type]

    def __getitem__(self, rows: slice) -> Self:
        return self.map(lambda tensor: tensor[rows])

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        return dataclasses.replace(self.map(lambda tensor: tensor.to(device)), dtype=dtype)

    def cpu(self) -> Self:
        return self.map(Tensor.cpu)

    def clone(self) -> Self:
        return self.map(torch.clone)

    def copy_(self, other: "Weight") -> None:
        assert isinstance(other, QuantisedWeight)
        for name, tensor in self.tensors.items():
            tensor.copy_(other.tensors[name])

    @classmethod
    def cat(cls, weights: Sequence[Self]) -> Self:
        """The rows of matrices with one layout."""
        joined = {
            name: torch.cat([getattr(weight, name) for weight in weights])
            for name in weights[0].tensors
        }
        return dataclasses.replace(weights[0], **joined)  # type: ignore[arg-type]

    def dequantise(self) -> Tensor:
        """float32 [rows, columns]."""
        codes = unpack_nibbles(self.codes) if self.encoding.bits == 4 else self.codes
        values = _decode(codes[:, : self.columns], self.encoding)
        groups = torch.arange(self.columns, device=values.device) // self.group
        if self.zero_points is not None:
            values -= self.zero_points[:, groups]
        return values.mul_(self.float_scales()[:, groups])

    def float_scales(self) -> Tensor:
        """float32 [rows, groups], with the global scales applied."""
        is_e4m3 = self.scales.dtype == torch.uint8
        scales = _decode(self.scales, Encoding.E4M3) if is_e4m3 else self.scales.float()
        if self.global_scales is None:
            return scales
        return scales / self.global_scales if self.divides else scales * self.global_scales


Weight = Tensor | QuantisedWeight


def as_floats(weight: Weight) -> Tensor:
    return weight.dequantise() if isinstance(weight, QuantisedWeight) else weight


def layout_of(weight: Weight) -> object:
    """A prepared product can be refilled with any matrix of its shape and layout."""
    return weight.layout if isinstance(weight, QuantisedWeight) else weight.dtype


def pack_nibbles(codes: Tensor) -> Tensor:
    """Two 4-bit codes in each byte of a row, the first in the low bits."""
    padded = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
    return padded[:, 0::2] | padded[:, 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def _decode(codes: Tensor, encoding: Encoding) -> Tensor:
    table = encoding.values().to(codes.device)
    return table.index_select(0, codes.flatten().int()).view(codes.shape)
