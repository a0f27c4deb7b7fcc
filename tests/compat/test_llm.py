"""Scripts that were written for vLLM's offline interface."""

import importlib.metadata
import pickle

import pytest
import torch

import tokenshard
from tests.server.harness import MESSAGES
from tokenshard import LLM, ConfigError, SamplingParams, TokensPrompt


@pytest.fixture(scope="module")
def llm(checkpoint):
    llm = LLM(
        model=checkpoint,
        dtype=torch.float32,
        swap_space=4,
        disable_log_stats=True,
        distributed_executor_backend="uni",
        num_gpu_blocks_override=64,
        quantization=None,
    )
    with llm.driver:
        yield llm


def test_the_quick_start(llm, capsys):
    prompts = ["Hello, my name is", "The capital of France is"]
    outputs = llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95))
    assert [output.prompt for output in outputs] == prompts
    assert int(outputs[1].request_id) == int(outputs[0].request_id) + 1
    assert all(o.outputs[0].text and o.outputs[0].finished() for o in outputs)
    assert "2/2" in capsys.readouterr().err
    assert llm.generate([], use_tqdm=False) == [] and capsys.readouterr().err == ""
    assert tokenshard.__version__ == importlib.metadata.version("tokenshard")


def test_scores_read_as_in_vllm_and_masks_are_still_there(llm, driver):
    params = SamplingParams(
        seed=1, logprobs=2, prompt_logprobs=1, spaces_between_special_tokens=False
    )
    params.top_k, params.max_tokens, params.return_sampling_mask = 5, 4, True
    (output,) = llm.generate(TokensPrompt(prompt_token_ids=[5, 17, 3]), params)
    (expected,) = driver.generate([5, 17, 3], params)
    choice, scores = output.outputs[0], expected.outputs[0].logprobs
    for i, token in enumerate(choice.token_ids):
        entry = choice.logprobs[i][token]
        assert list(choice.logprobs[i]) == list(dict.fromkeys([token, *scores.top_token_ids[i]]))
        assert (entry.logprob, entry.rank) == (scores.logprobs[i], scores.ranks[i])
        assert entry.decoded_token == llm.get_tokenizer().decode([token])
    assert choice.cumulative_logprob == pytest.approx(scores.logprobs.sum())
    assert choice.sampling_mask.token_ids == expected.outputs[0].sampling_mask.tolist()
    first, second, _ = output.prompt_logprobs
    assert first is None and second[17].logprob == expected.prompt_logprobs.logprobs[0]
    assert pickle.loads(pickle.dumps(output)) == output


def test_parameters_can_be_assigned_to_without_changing_a_running_request(llm):
    params = llm.get_default_sampling_params()
    params.max_tokens, params.ignore_eos = 3, True
    assert params.clone() == params
    handle = llm.driver.submit([5], params)
    params.max_tokens = 9
    assert len(handle.result().outputs[0].token_ids) == 3


def test_chat_uses_the_template_that_the_tokenizer_has(llm):
    tokenizer, greedy = llm.get_tokenizer(), SamplingParams(temperature=0)
    text = tokenizer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    tokenizer(text, truncation=True, max_length=2)  # This reconfigures only the copy.
    own = llm.chat(
        MESSAGES, chat_template="{{ x }}{{ messages[0].content }}", chat_template_kwargs={"x": 1}
    )
    assert own[0].prompt == "1" + MESSAGES[0]["content"]
    tool = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
    listing = "{{ tools[0].function.name }}{{ tools | tojson }}{{ messages[0].content }}"
    assert llm.chat(MESSAGES, chat_template=listing, tools=[tool])[0].prompt.startswith("add[")
    results = [*llm.chat([MESSAGES, MESSAGES], greedy), *llm.generate(text, greedy)]
    assert [result.prompt for result in results] == [text] * 3
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == 1


def test_all_refused_arguments_are_named():
    with pytest.raises(
        ConfigError, match=r"(?s)3 problems.*LoRA adapters.*pipeline parallelism.*max_num_s"
    ):
        LLM("model", enable_prompt_adapter=True, pipeline_parallel_size=2, max_num_seqs=0)
