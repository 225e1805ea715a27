"""The sampling parameters of vLLM, SGLang and transformers that are no settings here.

Given with a `+`, they would otherwise pass for the user's own keys, and change nothing.
"""

from verl_like.config.keys import OFF, Rule, expand

SECTIONS = "A.{rollout,rollout.val_kwargs}"

WITHOUT_EFFECT = (
    Rule(
        f"{SECTIONS}.{{detokenize,spaces_between_special_tokens,output_kind,output_text_buffer_length,skip_clone,"
        "flat_logprobs,skip_reading_prefix_cache,routed_experts_prompt_start}",
        "the engines return token ids, and no text",
    ),
    Rule(f"{SECTIONS}.logprobs", "the engines return the sampled tokens' log-probs wherever they are needed"),
    Rule(f"{SECTIONS}.skip_special_tokens", "`reward.skip_special_tokens` decides what a reward is shown"),
)

REFUSED = (
    Rule(
        f"{SECTIONS}.{{presence_penalty,frequency_penalty,no_repeat_ngram_size,repetition_detection}}",
        "the only measure against repetition is `repetition_penalty`",
        OFF,
    ),
    Rule(
        f"{SECTIONS}.{{min_tokens,min_new_tokens,logit_bias,bad_words,bad_words_ids,allowed_token_ids,suppress_tokens,"
        "thinking_token_budget,structured_outputs,guided_decoding,json_schema,regex,ebnf,logits_processors,extra_args}",
        "the engines cannot force or forbid tokens; remove the key, and let the reward ask for what you want",
        OFF,
    ),
    Rule(
        f"{SECTIONS}.{{best_of,num_beams,length_penalty,typical_p}}",
        "responses are drawn one token at a time, by `temperature`, `top_k`, `top_p` and `min_p`",
        (None, 1),
    ),
    Rule(f"{SECTIONS}.use_beam_search", "beam search is not supported; remove the key", OFF),
    Rule(f"{SECTIONS}.{{max_tokens,max_new_tokens}}", "use `data.max_response_length`", (None,)),
    Rule(f"{SECTIONS}.truncate_prompt_tokens", "use `data.max_prompt_length` and `data.truncation`", (None,)),
    Rule(f"{SECTIONS}.{{prompt_logprobs,logprob_token_ids}}", "only sampled tokens get log-probs", OFF),
    Rule(
        f"{SECTIONS}.{{include_stop_str_in_output,no_stop_trim}}",
        "the tokens of a stop string were sampled, so they stay in the response",
        (None, True),
    ),
    Rule(
        f"{SECTIONS}.{{stop_strings,stop_sequences,stop_regex,eos_token_id}}", "use `stop` or `stop_token_ids`", (None,)
    ),
    Rule(f"{SECTIONS}.sampling_params", "give each parameter as a key of its own, such as `rollout.stop`", (None,)),
    Rule("A.rollout.val_kwargs.{seed,ignore_eos}", "the key of that name under `rollout` holds everywhere", (None,)),
)


_BY_KEY = {key: rule for rule in (*WITHOUT_EFFECT, *REFUSED) for key in expand(rule.keys)}


def rule_for_parameter(name: str) -> Rule | None:
    return _BY_KEY.get(f"actor_rollout_ref.rollout.{name}")
