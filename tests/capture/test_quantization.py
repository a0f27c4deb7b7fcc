"""`kld --quantization` prices a scheme, and a capture says how its weights were rounded."""

from compressed_tensors.quantization import QuantizationConfig

from examples.quantisation import save
from tests.capture.commands import capture, kld, tokenshard


def test_kld_gives_the_figures_and_the_size_of_the_export(checkpoint, reference, tmp_path):
    save(
        checkpoint,
        tmp_path,
        QuantizationConfig(config_groups={"W8A8": ["Linear"]}, ignore=["lm_head"]),
    )
    exported = kld(tmp_path, "--reference", reference)
    priced = kld(checkpoint, "--reference", reference, "--quantization=int8")
    assert priced["mean_kld"] == exported["mean_kld"] > 0
    assert (priced["quantization"], exported["quantization"]) == ("int8", None)
    assert priced["rounds_activations"]
    assert 0 < exported["size_bytes"] - priced["size_bytes"] < 2000  # The scales' names take room.


def test_a_capture_keeps_to_its_quantization(checkpoint, text, tmp_path):
    assert capture(checkpoint, text, tmp_path, "--quantization=fp8").status == 0
    assert kld(checkpoint, "--reference", tmp_path, "--quantization=fp8")["max_kld"] == 0
    words = " ".join(tokenshard("kld", checkpoint, "--reference", tmp_path).out.split())
    assert "The reference is quantised to fp8 as it loads." in words
    run = capture(checkpoint, text, tmp_path, "--quantization=int8")
    assert run.status and "its quantization is fp8, not int8" in run.err
