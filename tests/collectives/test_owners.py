import pytest
import torch

from tests.ranks import Ranks, executor_of, threaded_driver
from tokenshard import SamplingParams
from tokenshard.collectives.columns import exchange_rows, gather_columns, span, split
from tokenshard.collectives.owners import OwnerPlan


@pytest.mark.parametrize("counts", [(2, 2, 2), (4, 1, 2), (0, 3, 0), (1, 0, 0)])
def test_each_owner_gets_its_rows_whole_from_uneven_slices(counts):
    logits, widths = torch.randn(sum(counts), 11), split(11, 3)

    def on_rank(group):
        mine = logits[:, span(widths, group.rank)].contiguous()
        return exchange_rows(group, mine, widths, counts), gather_columns(group, mine, widths)

    owned, gathered = zip(*Ranks(3).run(on_rank), strict=True)
    assert all(map(torch.equal, owned, logits.split(counts)))
    assert all(torch.equal(whole, logits) for whole in gathered)


@pytest.mark.parametrize("owners", [[0, 1, 2, 0, 1], [2, 2, 2, 2, 2], [1], [2, 0], [1, 0, 0, 0, 1]])
def test_one_gather_restores_batch_order_on_every_rank(owners):
    sizes = [3, 1, 0, 7, 2][: len(owners)]
    items = torch.arange(sum(sizes)).split(sizes)

    def on_rank(group):
        plan = OwnerPlan(group, owners, "abaab"[: len(owners)])
        mine = torch.cat([items[0][:0], *(items[item] for item in plan.mine)])
        in_order = torch.cat([items[0][:0], *(items[item] for item in sorted(plan.mine))])
        assert torch.equal(plan.reorder(mine, sizes), in_order)
        return plan.gather(mine, sizes).tolist(), group.calls

    assert Ranks(3).run(on_rank) == [(list(range(sum(sizes))), ["all_gather"])] * 3


def test_tiles_bound_each_ranks_rows_and_keep_kinds_together():
    plan = OwnerPlan(Ranks(2).groups[0], owners=[0, 0, 1, 0], kinds="abaa")
    assert list(plan.tiles([5, 1, 2, 2], limit=4)) == [
        [[(0, 0, 4)], [(2, 0, 2)]],
        [[(0, 4, 1), (3, 0, 2), (1, 0, 1)], []],
    ]


def test_a_step_exchanges_once_and_gathers_once_whatever_the_outputs(checkpoint):
    params = SamplingParams(
        max_tokens=1, logprobs=3, prompt_logprobs=2, return_sampling_mask=True, top_p=0.9
    )
    plans = []
    with threaded_driver(checkpoint, plans.append, tensor_parallel_size=3) as driver:
        calls = executor_of(driver)._ranks.groups[0].calls
        calls.clear()
        driver.generate([list(range(40)), [1, 2]], params)
    forward = 1 + 2 * 4  # the embedding, then four a layer
    assert calls == ["all_gather"] * forward + ["all_to_all", "all_gather"]
    rows = [sum(r.rows for r in plans[0].readouts if r.owner == rank) for rank in range(3)]
    assert rows == [14, 14, 14]
