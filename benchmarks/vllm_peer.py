"""Times vLLM on the jobs in a JSON file, and writes the seconds back. Runs in vLLM's own venv."""

import json
import os
import sys
import time
from pathlib import Path


def main(path: Path) -> None:
    import vllm

    spec = json.loads(path.read_text())
    engine = vllm.LLM(spec["model"], **spec["engine"])
    results = []
    for job in spec["jobs"]:
        params, times = vllm.SamplingParams(**job["params"]), []
        for prompts in job["repeats"]:
            start = time.perf_counter()
            outputs = engine.generate([{"prompt_token_ids": p} for p in prompts], params)
            times.append(time.perf_counter() - start)
            assert all(len(c.token_ids) == params.max_tokens for o in outputs for c in o.outputs)
        results.append(times)
    path.write_text(json.dumps(results))


if __name__ == "__main__":
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    main(Path(sys.argv[1]))
