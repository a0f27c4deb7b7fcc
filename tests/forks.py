"""Fresh processes that start in milliseconds, as forks of one that has done the slow imports."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

WORKER_MODULES = ["tokenshard.workers.worker", "tokenshard.collectives.torch_group"]
DRIVER_MODULES = [
    "tokenshard.driver.driver",
    "tokenshard.kernels.cpu",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.configuration_llama",
]


def new_process():
    """An executor of one process, in which no engine has run and no thread pool has started."""
    context = multiprocessing.get_context("forkserver")
    # A fork cannot use CUDA if an import has so much as looked for it.
    context.set_forkserver_preload(
        WORKER_MODULES + ([] if torch.cuda.is_available() else DRIVER_MODULES)
    )
    return ProcessPoolExecutor(1, context)


def in_new_process(function, *arguments):
    with new_process() as process:
        return process.submit(function, *arguments).result()
