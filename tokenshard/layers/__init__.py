"""Internal. The layers that families are built from. Only they know how ranks split a model.

In exact numerics every projection is split by output columns, and ranks join their parts by
all-gather. Nothing is added across the wire, so each value is computed whole on one rank, with the
same bits at any TP size. In fast numerics a row-parallel layer is split by its inputs, as in
Megatron, and the ranks add up.
"""
