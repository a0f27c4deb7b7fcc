"""The routes of `tokenshard serve`, as a Ray Serve application under /llm.

pip install 'ray[serve]'
python examples/ray_serve.py HuggingFaceTB/SmolLM2-135M-Instruct
curl 127.0.0.1:8000/llm/v1/completions -d '{"prompt": "The capital of France is"}'
"""

import argparse
import os

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

from ray import serve
from starlette.types import ASGIApp

from tokenshard import Driver, EngineConfig, create_app

NAME = "tokenshard"


def application(config: EngineConfig, api_key: str | None) -> serve.Application:
    def build() -> ASGIApp:
        """Ray Serve calls this in each of its replicas."""
        return create_app(Driver(config), api_key=api_key)

    # The workers are actors with their own resources, and the engine queues and batches requests.
    @serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=4096)
    @serve.ingress(build)
    class Tokenshard:
        pass

    return Tokenshard.bind()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    config = EngineConfig(arguments.model, tensor_parallel_size=arguments.tensor_parallel_size)
    serve.start(http_options={"host": "127.0.0.1", "port": arguments.port})
    api_key = os.environ.get("TOKENSHARD_API_KEY")
    try:
        serve.run(application(config, api_key), name=NAME, route_prefix="/llm", blocking=True)
    except KeyboardInterrupt:
        serve.delete(NAME)
