from examples import grpo


def test_the_reward_rises_and_only_mask_replay_keeps_the_ratio_at_one(
    checkpoint, monkeypatch, tmp_path
):
    # A random model writes no words, so it is rewarded for ASCII.
    monkeypatch.setattr(grpo, "reward", lambda text: sum(map(str.isascii, text)) / (len(text) + 1))
    history = grpo.train(checkpoint, steps=12, rate=3e-3)
    assert history[-1].reward > history[0].reward + 0.1
    assert all(abs(step.ratio - 1) < 1e-3 for step in history)
    assert all(step.ratio_without_masks < 0.95 for step in history)
    grpo.plot(history, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
