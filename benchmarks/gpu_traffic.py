"""What a decode step sends between ranks, from the shapes. Prints the table of docs/cuda.md."""

from benchmarks.gpu_models import MODELS, Config

ROWS = 64
RECORD_BYTES = 8  # a status and a token


def forward(config: Config, ranks: int, exact: bool, itemsize: int = 2) -> tuple[int, float]:
    """Collectives, and the bytes that each rank sends for each row."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    inputs = config["num_attention_heads"] * config["head_dim"] + config["intermediate_size"]
    # An all-reduce sends what two all-gathers of its size do. The embedding is gathered once.
    count, width = (4, inputs + 2 * hidden) if exact else (2, 4 * hidden)
    return 1 + layers * count, (hidden + layers * width) * itemsize * (ranks - 1) / ranks


def sampling(config: Config, ranks: int, sharded: bool) -> tuple[int, float]:
    """The same, from the head's float32 logits to every rank having the tokens."""
    logits, others = 4 * config["vocab_size"], (ranks - 1) / ranks
    return (2, (logits / ranks + RECORD_BYTES) * others) if sharded else (1, logits * others)


def table() -> str:
    parts = {
        "Forward, `exact`": (forward, True),
        "Forward, `fast`": (forward, False),
        "Sampling, sharded": (sampling, True),
        "Sampling, replicated": (sampling, False),
    }
    lines = ["| Model | Part | Collectives | TP 2 | TP 4 | TP 8 |", "| --- " * 6 + "|"]
    for model in "Llama-3-8B", "Qwen3-32B":
        for name, (part, mode) in parts.items():
            counts, sent = zip(*(part(MODELS[model], n, mode) for n in (2, 4, 8)), strict=True)
            megabytes = " | ".join(f"{ROWS * size / 1e6:.1f}" for size in sent)
            lines.append(f"| {model} | {name} | {counts[0]} | {megabytes} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
