import json

import pytest

from tests.ranks import run
from tokenshard import ConfigError


def test_the_profile_has_each_stage_of_each_step_on_each_rank(checkpoint, tmp_path):
    path = tmp_path / "trace.json"
    params = {"max_tokens": 2, "ignore_eos": True}
    run(checkpoint, [[4, 5, 6]], params, tensor_parallel_size=2, profile=str(path))
    events = json.loads(path.read_text())
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    stages = {name: [] for name in tracks.values()}
    for event in events:
        if event["ph"] == "X":
            stages[tracks[event["tid"]]].append((event["name"], event["args"]["tokens"]))

    on_a_rank = [
        (n, t)
        for t in (3, 1)
        for n in ("prepare", "forward", "logits", "sample", "gather", "commit")
    ]
    assert stages["rank 0"] == stages["rank 1"] == on_a_rank
    starts, ends = ["plan", "launch"], ["wait", "deliver", "report", "publish"]
    assert [name for name, _ in stages["driver"]] == starts * 2 + ends * 2


def test_a_profile_that_cannot_be_written_is_refused(checkpoint, tmp_path):
    with pytest.raises(ConfigError, match="cannot write the profile"):
        run(checkpoint, [], {}, profile=str(tmp_path / "no" / "trace.json"))


def test_a_profile_overwrites_only_a_profile(checkpoint, tmp_path):
    path = tmp_path / "trace.json"
    for _ in range(2):
        run(checkpoint, [], {}, profile=str(path))
    path.write_text('["notes"]')
    with pytest.raises(ConfigError, match="not a profile"):
        run(checkpoint, [], {}, profile=str(path))
    assert path.read_text() == '["notes"]'
