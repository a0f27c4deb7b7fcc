"""RL in bfloat16 with the engine's own logprobs. The task is to write without the letter e.

    pip install -e '.[plot]'
    python examples/exact_training.py --plot exact.png

At each step, it also measures how far transformers' forward pass would be on the same weights.
The sizes suit a CPU.
"""

import argparse

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM

from tokenshard import Driver, EngineConfig, SamplingParams
from tokenshard.training import engine_weights, make_exact, pad_rollouts

PROMPTS = ["Last night I", "My dog is", "A good book", "In that town"]
CHOICES = 8


def without_e(text: str) -> float:
    """Different words that have no e, as a share of all the words, or of eight if that is more."""
    words = [word for word in text.lower().split() if word.isalpha()]
    return len({word for word in words if "e" not in word}) / max(len(words), 8)


def train(model: str, steps: int, rate: float = 3e-5) -> list[dict[str, float]]:
    """Returns each step's mean reward, and each forward pass's largest logprob difference."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    policy, plain = (
        AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
        for dtype in (torch.float32, torch.bfloat16)
    )
    make_exact(policy, "bfloat16")  # The master weights stay float32.
    optimiser, history = torch.optim.AdamW(policy.parameters(), rate), []
    config = EngineConfig(
        model, dtype="bfloat16", executor="inline", max_model_len=256, num_kv_blocks=256
    )
    with Driver(config) as driver:
        for step in range(steps):
            driver.update_weights(engine_weights(policy), f"step {step}")
            params = SamplingParams(
                n=CHOICES, seed=CHOICES * step, top_p=0.9, max_tokens=12, return_sampling_mask=True
            )
            results = driver.generate(PROMPTS, params)
            rewards = torch.tensor([[without_e(c.text) for c in each.outputs] for each in results])
            advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1).to(device)

            batch = pad_rollouts(results).to(device)
            gaps = {"exact": batch.logprobs_under(policy) - batch.sampling_logprobs}
            with torch.no_grad():
                plain.load_state_dict(policy.state_dict())
                logits = plain(batch.input_ids, attention_mask=batch.attention_mask).logits
                gaps["transformers"] = batch.replay(logits) - batch.sampling_logprobs

            optimiser.zero_grad()
            (-gaps["exact"].exp() * advantages)[batch.completion_mask].mean().backward()
            optimiser.step()
            row = {name: gap.abs().max().item() for name, gap in gaps.items()}
            history.append(row | {"reward": rewards.mean().item()})
            print(f"step {step}:", ", ".join(f"{k} {v:.3g}" for k, v in history[-1].items()))
    return history


def plot(history: list[dict[str, float]], path: str) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    differences, rewards = figure.subplots(1, 2)
    for name, label in ("transformers", "transformers"), ("exact", "make_exact"):
        differences.plot([row[name] for row in history], marker=".", label=label)
    differences.set(title="Largest logprob difference, trainer to engine", xlabel="step")
    differences.legend()
    rewards.plot([row["reward"] for row in history], color="C1")
    rewards.set(title="Mean reward", xlabel="step", ylim=(0, 1))
    for axes in differences, rewards:
        axes.locator_params("x", integer=True)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--plot", default="exact.png")
    arguments = parser.parse_args()
    plot(train(arguments.model, arguments.steps), arguments.plot)
