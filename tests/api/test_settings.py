import pytest

from tokenshard import EngineConfig, SamplingParams
from tokenshard.api.validation import typo_of

KNOWN = "model", "prompt", "stop", "content", "sampling_params", "enable_prefix_caching"


def test_only_the_model_is_positional():
    assert EngineConfig("a", tokenizer="b") == EngineConfig(tokenizer="b", model="a")
    with pytest.raises(TypeError, match="positional"):
        EngineConfig("a", "b")


def test_sampling_parameters_can_change_and_so_have_no_hash():
    params = SamplingParams()
    params.top_k = 3
    assert params == SamplingParams(top_k=3)
    with pytest.raises(TypeError, match="unhashable"):
        hash(params)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("promt", "prompt"),
        ("Prompt", "prompt"),
        ("modle", "model"),
        ("sampling_parameters", "sampling_params"),
        ("enable_prefix_cahcing", "enable_prefix_caching"),
        ("disable_prefix_caching", None),
        ("context", None),
        ("prompt_id", None),
        ("step", None),
        ("post", None),
        ("", None),
    ],
)
def test_a_typo_is_told_from_another_word(name, meant):
    assert typo_of(name, KNOWN) == meant
