"""A trainer's forward pass with the engine's bits: see docs/exact-training.md.

transformers' modules only hold the parameters. The maths is that of the unchanged files in
`models`, built on a backend that runs the engine's kernels forwards and differentiates torch
formulas backwards. The trainer is one rank, since tensor parallelism changes no bit.
"""
