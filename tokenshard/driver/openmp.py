"""Lets an inline rank and its host take turns with the process's cores.

GNU OpenMP keeps a team of threads for each thread that has run a parallel loop. While the teams
together outnumber the cores, even idle ones, all of them sleep between loops instead of spinning.
A step has hundreds of short loops, so that more than doubles its time, and slows a trainer alike.
"""

import ctypes

import torch  # noqa: F401  # which loads the OpenMP runtime

_SOFT = 1  # omp_pause_soft: settings such as the thread count are kept
_pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)


def disband_team() -> None:
    """End the calling thread's team, if it has one. Its next parallel loop starts another."""
    if _pause:
        _pause(_SOFT)
