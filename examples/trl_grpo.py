"""TRL's GRPO, with rollouts from a Tokenshard server. The task is to write without the letter e.

    pip install -e '.[trl,plot]'
    tokenshard serve HuggingFaceTB/SmolLM2-135M-Instruct --enable-admin-routes &
    python examples/trl_grpo.py --plot grpo.png

Only the import of GRPOTrainer differs from a script for vLLM. The sizes suit a CPU.
"""

import argparse
import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL would report this run to the hub

from datasets import Dataset
from matplotlib.figure import Figure
from trl import GRPOConfig

from tokenshard.training.trl import GRPOTrainer

PROMPTS = ["Last night I", "My dog is", "A good book", "In that town"]
DIFFERENCE = "sampling/sampling_logp_difference/max"


def without_e(completions: list[str], **_: object) -> list[float]:
    """Different words that have no e, as a share of all the words, or of eight if that is more."""
    rewards = []
    for text in completions:
        words = [word for word in text.lower().split() if word.isalpha()]
        rewards.append(len({word for word in words if "e" not in word}) / max(len(words), 8))
    return rewards


def train(model: str, url: str, steps: int, rate: float = 1e-4) -> list[dict[str, float]]:
    """Returns TRL's log of each step."""
    args = GRPOConfig(
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        top_p=0.9,
        top_k=50,
        num_generations=8,
        per_device_train_batch_size=32,
        max_completion_length=12,
        max_steps=steps,
        learning_rate=rate,
        lr_scheduler_type="constant",
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(model, without_e, args, Dataset.from_dict({"prompt": PROMPTS}))
    trainer.train()
    return [row for row in trainer.state.log_history if "reward" in row]


def plot(history: list[dict[str, float]], path: str) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    rewards, differences = figure.subplots(1, 2)
    steps = [row["step"] for row in history]
    rewards.plot(steps, [row["reward"] for row in history])
    rewards.set(title="Mean reward", xlabel="step", ylim=(0, 1))
    differences.semilogy(steps, [row[DIFFERENCE] for row in history])
    differences.set(title="Largest logprob difference, trainer to engine", xlabel="step")
    for axes in rewards, differences:
        axes.locator_params("x", integer=True)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--plot", default="grpo.png")
    arguments = parser.parse_args()
    history = train(arguments.model, arguments.url, arguments.steps)
    for row in history:
        print(f"step {row['step']}: reward {row['reward']:.3f}, difference {row[DIFFERENCE]:.1e}")
    plot(history, arguments.plot)
