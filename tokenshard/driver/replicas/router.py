"""Chooses a request's replica, by load and by the prompts that each has been sent.

What a replica has been sent stands in for what it has cached, so the cores need not report their
caches. A wrong guess costs a prefill, and never changes a result.
"""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from tokenshard.api.config import EngineConfig
from tokenshard.driver.requests.request import Request

# A replica may be this many sequences busier than the idlest, plus a quarter of that one's load,
# and still get the next sample of a prompt or the next turn of a conversation.
_SLACK = 16
# For any other shared prefix, each sequence of extra load must save so many tokens of prefill.
_TOKENS_PER_SEQUENCE = 256
# A replica is given at most this many times `max_num_seqs`. The rest wait in the driver, for
# whichever replica has room first.
_BATCHES_AHEAD = 2


class ReplicaRouter:
    def __init__(self, config: EngineConfig, num_blocks: Sequence[int]) -> None:
        self._config, self._capacities = config, num_blocks
        # By replica, the keys of prompts' full blocks and of whole prompts, least recent first.
        self._sent: list[OrderedDict[int, None]] = [OrderedDict() for _ in num_blocks]
        self._requests = [0] * len(num_blocks)

    def choose(self, request: Request, loads: Mapping[int, int]) -> int | None:
        """One of the replicas in `loads`, which counts their sequences. None if all are full."""
        if len(self._sent) == 1:  # With no choice to make, there is no reason to hold any back.
            return next(iter(loads), None)
        idlest = min(loads, key=lambda r: (loads[r], self._requests[r]), default=None)
        if idlest is None or loads[idlest] >= _BATCHES_AHEAD * self._config.max_num_seqs:
            return None
        chosen = idlest
        if self._config.enable_prefix_caching:
            keys = _PromptKeys(request, self._config.block_size)
            if not request.params.skip_reading_prefix_cache:
                chosen = self._best(keys, loads, loads[idlest])
            self._remember(chosen, [*keys.blocks[1:], keys.whole])
        self._requests[chosen] += 1
        return chosen

    def forget(self, replica: int) -> None:
        self._sent[replica].clear()

    def _best(self, keys: "_PromptKeys", loads: Mapping[int, int], least: int) -> int:
        slack, ranked = _SLACK + least // 4, []
        for replica, load in loads.items():
            if load - least < slack:
                sent = self._sent[replica]
                # Tails are forgotten first, so the blocks that a replica has form a prefix.
                blocks = bisect.bisect(keys.blocks, False, 1, key=lambda key: key not in sent) - 1
                worth = blocks * self._config.block_size / _TOKENS_PER_SEQUENCE
                if not sent.keys().isdisjoint(keys.earlier_prompts(blocks)):
                    worth += slack
                ranked.append((load - worth, self._requests[replica], replica))
        return min(ranked)[-1]

    def _remember(self, replica: int, keys: list[int]) -> None:
        sent = self._sent[replica]
        for key in reversed(keys):
            sent[key] = None
            sent.move_to_end(key)
        while len(sent) > self._capacities[replica]:
            sent.popitem(last=False)


class _PromptKeys:
    """Hashes that stand for the beginnings of a prompt."""

    def __init__(self, request: Request, block_size: int) -> None:
        self._prompt, self._block_size = request.prompt, block_size
        # Entry i stands for the first i blocks.
        self.blocks = [hash((request.cache_salt, request.lora_id))]
        for end in range(block_size, len(self._prompt) + 1, block_size):
            self.blocks.append(hash((self.blocks[-1], *self._prompt[end - block_size : end])))
        self._earlier_prompts: dict[int, list[int]] = {}
        self.whole = self.earlier_prompts(len(self.blocks) - 1)[-1]

    def earlier_prompts(self, blocks: int) -> list[int]:
        """The `whole` of each prompt of so many full blocks that this one could go on from."""
        if blocks not in self._earlier_prompts:
            start = blocks * self._block_size
            tail = self._prompt[start : start + self._block_size - 1]
            first = hash((self.blocks[blocks], "whole"))
            keys = itertools.accumulate(tail, lambda key, token: hash((key, token)), initial=first)
            self._earlier_prompts[blocks] = list(keys)
        return self._earlier_prompts[blocks]
