"""Lets verl train on a CPU. Each of its processes loads this through VERL_USE_EXTERNAL_MODULES."""

import contextlib

import torch
import torch.distributed as dist
from verl.plugin.platform import platform_manager
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.utils import import_utils
from verl.utils.debug import metrics


class Device:
    """What verl asks of torch.cuda. Whatever is not named here answers 0."""

    get_rng_state = staticmethod(torch.get_rng_state)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        answers = {
            "is_available": True,
            "current_device": "cpu",
            "device_count": 1,
            "get_device_name": "CPU",
            "mem_get_info": (1 << 30, 1 << 31),
        }
        return lambda *_, **__: answers.get(name, 0)


@platform_manager.PlatformRegistry.register(platform="cpu")
class PlatformCPU(PlatformCUDA):
    device_name, vendor_name, device_module = "cpu", "cpu", Device()

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def device_count(self):
        return 1

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, msg):
        return contextlib.nullcontext()

    def set_device(self, *_):
        pass

    synchronize = manual_seed = manual_seed_all = set_allocator_settings = empty_cache = set_device


def init_process_group(backend=None, *, _init=dist.init_process_group, **options):
    return _init("gloo" if backend == "cpu:gloo,cpu:gloo" else backend, **options)


def logprob_difference(ours, theirs, mask):
    """verl logs the difference of probabilities, which is tiny wherever these are."""
    return (ours.log() - theirs.log()).abs()[mask]


metrics.calculate_log_prob_diff = logprob_difference
platform_manager.set_platform(PlatformCPU())
dist.init_process_group = init_process_group
import_utils.is_trl_available = lambda: False  # verl imports a class that TRL 1.20 lacks.
