"""Two replicas of a model, each a Driver inside a Ray actor, on the orchestrator's own bundles.

ray job submit --working-dir . -- python examples/orchestrator.py MODEL --tensor-parallel-size 2
"""

import argparse

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from tokenshard import Driver, EngineConfig, Placement, RequestOutput, SamplingParams

REPLICAS = 2
PROMPTS = ["The capital of France is", "Two plus two is", "Once upon a time", "Water boils at"]


@ray.remote(num_cpus=0)
class Replica:
    def __init__(self, config: EngineConfig, placement: Placement) -> None:
        self._driver = Driver(config, placement=placement)

    def generate(self, prompts: list[str], params: SamplingParams) -> list[RequestOutput]:
        return self._driver.generate(prompts, params)

    def close(self) -> None:
        self._driver.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    arguments = parser.parse_args()
    size = arguments.tensor_parallel_size
    config = EngineConfig(model=arguments.model, tensor_parallel_size=size, max_model_len=256)

    ray.init(address="auto")
    bundle = {"GPU": 1.0} if "GPU" in ray.cluster_resources() else {"CPU": 1.0}
    group = placement_group([bundle] * (REPLICAS * size))
    try:
        replicas = [
            Replica.remote(config, Placement(group, range(index * size, (index + 1) * size)))
            for index in range(REPLICAS)
        ]
        # A result depends on its request alone, so it does not matter which replica gets which.
        params = SamplingParams(top_k=5, seed=1, max_tokens=8, return_sampling_mask=True)
        shares = [
            replica.generate.remote(PROMPTS[index::REPLICAS], params)
            for index, replica in enumerate(replicas)
        ]
        for index, results in enumerate(ray.get(shares)):
            for result in results:
                print(f"replica {index}: {result.prompt!r} -> {result.outputs[0].text!r}")
        ray.get([replica.close.remote() for replica in replicas])
    finally:
        remove_placement_group(group)


if __name__ == "__main__":
    main()
