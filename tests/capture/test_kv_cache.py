"""`kld` measures a cache's rounding, and a capture says how its own cache rounded."""

import json
import shutil

from tests.capture.commands import TEXT, capture, kld, tokenshard
from tests.kv_caches import with_cache_scales


def test_kld_measures_the_cache_of_the_flag_or_of_the_checkpoint(checkpoint, reference, tmp_path):
    declared = with_cache_scales(shutil.copytree(checkpoint, tmp_path / "declared"))
    flagged = kld(checkpoint, "--reference", reference, "--kv-cache-dtype=bfloat16")
    own = kld(declared, "--reference", reference)
    assert 0 < flagged["mean_kld"] < own["mean_kld"]
    assert (flagged["kv_cache"], flagged["includes_rounding"]) == ("bfloat16", False)
    assert (own["kv_cache"], own["left_out"]) == ("fp8 with the checkpoint's scales", [])
    off = kld(declared, "--reference", reference, "--kv-cache-dtype=unquantized")
    assert (off["max_kld"], off["kv_cache"], off["left_out"]) == (0, None, ["the KV cache"])


def test_a_capture_keeps_to_its_cache(checkpoint, tmp_path):
    text, folder = tmp_path / "text", tmp_path / "capture"
    text.write_text(TEXT)
    assert capture(checkpoint, text, folder, "--kv-cache-dtype=fp8").status == 0
    numerics = json.loads((folder / "capture.json").read_text())["numerics"]
    assert numerics["kv_cache"] == "fp8 scaled per token"
    assert kld(checkpoint, "--reference", folder, "--kv-cache-dtype=fp8")["max_kld"] == 0
    words = " ".join(tokenshard("kld", checkpoint, "--reference", folder).out.split())
    assert "The reference has a KV cache in fp8 scaled per token." in words

    (folder / "shard-00001.safetensors").unlink()
    run = capture(checkpoint, text, folder)
    assert run.status and "kv_cache_dtype is fp8 scaled per token, not unquantized" in run.err
