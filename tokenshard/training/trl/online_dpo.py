"""OnlineDPOTrainer, which TRL 1.21 removed. It has vLLM code of its own, and no backend."""

from types import SimpleNamespace
from typing import Any
from unittest import mock

from trl.data_utils import maybe_apply_chat_template
from trl.experimental import online_dpo

from tokenshard.training.trl.generation import Generation
from tokenshard.training.trl.plug import Plug


class OnlineDPOTrainer(Plug, online_dpo.OnlineDPOTrainer):
    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        reward_funcs: Any = None,
        args: Any = None,
        *more: Any,
        **options: Any,
    ) -> None:
        if args is None or not args.use_vllm:
            super().__init__(model, ref_model, reward_funcs, args, *more, **options)
            return
        with mock.patch.multiple(args, use_vllm=False, generation_kwargs=None):
            super().__init__(model, ref_model, reward_funcs, args, *more, **options)
        asked = {"stop_token_ids": self.eos_token_ids, **(args.generation_kwargs or {})}
        max_tokens = asked.get("max_tokens", args.max_new_tokens)
        self.use_vllm, self.vllm_mode = True, args.vllm_mode
        self.generation_config = SimpleNamespace(max_tokens=max_tokens)  # TRL pads to this length.
        self._last_loaded_step = -1
        self.vllm_generation = Generation(
            self._client,
            model=self.model,
            accelerator=self.accelerator,
            processing_class=self.processing_class,
            mode=args.vllm_mode,
            structured_outputs_regex=args.vllm_structured_outputs_regex,
            enable_sleep_mode=args.vllm_enable_sleep_mode,
            repetition_penalty=args.repetition_penalty,
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=args.top_k or 0,
            min_p=args.min_p,
            max_completion_length=max_tokens,
            logprobs=None,
            generation_kwargs=asked,
        )

    def _generate_pairs(
        self, prompts: list[Any], images: Any = None
    ) -> tuple[list[list[int]], list[list[int]]]:
        """Returns completions and prompts: each prompt's first, and then each prompt's second."""
        if self.state.global_step != self._last_loaded_step:
            self.vllm_generation.sync_weights()
            self._last_loaded_step = self.state.global_step
        texts = (maybe_apply_chat_template({"prompt": p}, self.processing_class) for p in prompts)
        ids = [self.tokenize_row(row, False, self._tokenizer)["prompt_input_ids"] for row in texts]
        twice = [prompt for prompt in ids for _ in range(2)]
        _, completions, *_ = self.vllm_generation.generate(twice, images, num_generations=2)
        return completions[0::2] + completions[1::2], ids + ids

    _generate_vllm_server = _generate_vllm_colocate = _generate_pairs
