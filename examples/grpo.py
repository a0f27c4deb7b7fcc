"""A GRPO loop on the CPU: Tokenshard generates, transformers trains, and weights go back each step.

    python examples/grpo.py --plot grpo.png

The task is to write without the letter e. Rollouts are sampled with top-p, so the policy that drew
them is the model renormalised over each token's mask. The trainer replays those masks, and so its
importance ratio before an update is 1. Without them it is not, and the gradient is biased.
"""

import argparse
from dataclasses import dataclass

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM

from tokenshard import Driver, EngineConfig, SamplingParams
from tokenshard.training import pad_rollouts

PROMPTS = ["Last night I", "My dog is", "A good book", "In that town"]
TEMPERATURE, TOP_P, CLIP = 1.0, 0.9, 0.2


@dataclass
class Step:
    reward: float
    ratio: float  # mean importance ratio before the update, with the masks replayed
    ratio_without_masks: float


def reward(text: str) -> float:
    words = [word for word in text.lower().split() if word.isalpha()]
    return len({word for word in words if "e" not in word}) / max(len(words), 8)


def train(
    model: str, steps: int, group: int = 8, tokens: int = 12, rate: float = 1e-4
) -> list[Step]:
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    optimiser = torch.optim.Adam(policy.parameters(), lr=rate)
    history = []
    with Driver(EngineConfig(model, executor="inline", device="cpu")) as driver:
        for step in range(steps):
            params = [
                SamplingParams(
                    n=group,
                    seed=(step * len(PROMPTS) + index) * group,
                    max_tokens=tokens,
                    temperature=TEMPERATURE,
                    top_p=TOP_P,
                    return_sampling_mask=True,
                )
                for index in range(len(PROMPTS))
            ]
            results = driver.generate(PROMPTS, params)
            rewards = torch.tensor([[reward(c.text) for c in result.outputs] for result in results])
            spread = rewards.std(dim=1, keepdim=True) + 1e-6
            advantages = ((rewards - rewards.mean(dim=1, keepdim=True)) / spread).view(-1, 1)

            batch = pad_rollouts(results)
            logits = policy(batch.input_ids, attention_mask=batch.attention_mask).logits
            ratio = (batch.replay(logits, TEMPERATURE) - batch.sampling_logprobs).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            optimiser.zero_grad()
            (-gain[batch.completion_mask].mean()).backward()
            optimiser.step()
            driver.update_weights(policy.state_dict(), version=f"step {step + 1}")

            # For comparison: what a trainer that has no masks would take the ratio to be.
            plain = (logits.detach()[:, :-1] / TEMPERATURE).log_softmax(-1)
            plain = plain.gather(2, batch.input_ids[:, 1:, None])[..., 0]
            unmasked = (plain - batch.sampling_logprobs[:, 1:]).exp()[batch.completion_mask[:, 1:]]
            means = rewards.mean(), ratio[batch.completion_mask].mean(), unmasked.mean()
            history.append(Step(*(mean.item() for mean in means)))
            print(f"step {step + 1}: {history[-1]}", repr(results[0].outputs[0].text), flush=True)
    return history


def plot(history: list[Step], path: str) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    rewards, ratios = figure.subplots(1, 2)
    steps = range(1, len(history) + 1)
    rewards.plot(steps, [step.reward for step in history])
    rewards.set(title="Mean reward", xlabel="step")
    ratios.plot(steps, [step.ratio for step in history], label="masks replayed")
    ratios.plot(steps, [step.ratio_without_masks for step in history], label="without masks")
    ratios.set(title="Mean importance ratio before the update", xlabel="step")
    ratios.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--plot", default="grpo.png")
    arguments = parser.parse_args()
    plot(train(arguments.model, arguments.steps), arguments.plot)
