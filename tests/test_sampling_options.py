"""Every sampling parameter is obeyed or refused. tests/test_rollout.py has the same for vLLM's engine."""

import re
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from support import engines
from support.engines import generate, make_requests, native_engine, plainly_stopped, tokens_of
from support.models import VOCABULARY, new_folder, tiny
from support.runs import read_rows, toy_settings, train
from support.workers import inside
from verl_like.batch import Batch
from verl_like.config import load_config
from verl_like.config.load import fields, load_part
from verl_like.config.verl_keys import PPO
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError
from verl_like.models.plain import plain_model, plain_outputs
from verl_like.models.source import ModelSource
from verl_like.rollout.engine import Request, Sampling
from verl_like.rollout.repeats import repeated_tokens
from verl_like.rollout.stop_strings import StopStrings
from verl_like.trainer.ppo_job import PpoJob


def test_own_stops_cut_a_round_of_several_steps():
    engines.assert_obeys_own_stops(native_engine(round_steps=7), tiny())


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_requests_with_and_without_a_penalty_share_a_round(family):
    """Gemma's logits are capped before they are penalised."""
    samplings = [Sampling(0.8), Sampling(0.8, min_p=0.4), Sampling(0.0, repetition_penalty=1.7), Sampling(top_p=0.5)]
    requests = [replace(r, sampling=samplings[r.id % 4]) for r in make_requests([5, 30], 4, 30)]
    ended = generate(native_engine(family, round_steps=7), requests)
    engines.assert_log_probs_are_right(tiny(family), requests, ended)
    assert tokens_of(ended[::4]) == tokens_of(generate(native_engine(family), requests[::4]))


def test_a_penalty_never_lowers_the_log_prob_of_a_token_that_is_not_repeated():
    """The comparison with the trainer's log-probs rests on this."""
    sampling = Sampling(0.5, repetition_penalty=1.5)
    requests = make_requests([60, 90], 2, 60, sampling)
    ended = generate(native_engine(), requests)
    batch = Batch.from_lists([requests[0].prompt_ids, requests[2].prompt_ids], [0, 0, 1, 1], tokens_of(ended))
    with torch.no_grad():
        trainer = plain_outputs(plain_model(tiny()), batch, VOCABULARY, 0.5)["log_probs"]
    gap = torch.from_numpy(np.concatenate([completion.log_probs for completion in ended])) - trainer
    repeated = repeated_tokens(batch)
    assert sampling.truncates
    assert gap[~repeated].min() > 0
    assert gap[repeated].min() < -0.2


def test_repeats_are_counted_within_a_response_and_its_prompt():
    batch = Batch.from_lists([[1, 2], [3]], [0, 0, 0, 1], [[2, 5, 5], [], [5, 3], [1, 3]])
    assert repeated_tokens(batch).tolist() == [True, False, True, False, False, False, True]


def sentencepiece_like():
    """As Llama 2's: it drops a text's first space, and spells what it lacks, even a line break, in bytes."""
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", ">", "▁a", "b>", "b>a"]
    merges = [("▁", "a"), ("b", ">"), ("b>", "a")]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, merges, byte_fallback=True)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    decoders = tokenizers.decoders
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    folder = new_folder("pieces")
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    return folder


@pytest.mark.parametrize("make_folder", [tiny, sentencepiece_like])
def test_stop_strings_are_found_as_in_the_whole_text_wherever_a_pause_or_a_round_cuts_it(make_folder):
    folder = make_folder()
    tokenizer, stop_strings = Tokenizer(folder), StopStrings(ModelSource(str(folder)))
    draw = np.random.default_rng(0)
    pieces = ["a", " a", " ", "b>", "\n", "é", "語", "🙂", "</s>", "today"]
    stops_found = 0
    for _ in range(300):
        tokens = tokenizer.encode(["b" + "".join(draw.choice(pieces, 20))], [True])[0]
        stop = tuple("".join(draw.choice([*pieces, "b", "od"], draw.integers(1, 3))) for _ in range(2))
        if not tokenizer.decode(tokens[:1]):  # the space that such a tokenizer puts first
            del tokens[0]
        kept, reason = plainly_stopped(tokenizer, tokens, stop)
        drawn = draw.integers(len(kept))
        request = Request(0, np.ones(1), 999, Sampling(stop=stop), drawn_ids=np.array(tokens[:drawn], np.int32))
        end = stop_strings.end(request, tokens[drawn:], checked=draw.integers(len(kept) - drawn))
        assert end == (len(kept) - drawn if reason == "stop" else None), (stop, tokenizer.decode(tokens, True))
        stops_found += reason == "stop"
    assert 100 < stops_found < 290


def test_an_agent_loops_parameters_replace_the_runs():
    own = Sampling(0.7, top_k=5, ignore_eos=True, stop=("x",))
    given = {"top_k": -1, "min_p": 0.1, "stop_token_ids": [3], "top_p": None, "n": 1, "presence_penalty": 0.0}
    assert own.with_parameters(given) == replace(own, top_k=0, min_p=0.1, stop_token_ids=(3,))
    assert own.with_parameters({"stop": "</a>", "detokenize": False}).stop == ("</a>",)
    assert own.with_parameters({}) == own


@pytest.mark.parametrize(
    "given", [{"presence_penalty": 1.5}, {"min_p": 2}, {"stop": [""]}, {"n": 2}, {"tempreature": 1}]
)
def test_an_agent_loops_parameter_that_cannot_be_obeyed_is_named(given):
    with pytest.raises(InputError, match=f"sampling_params has {next(iter(given))}="):
        Sampling().with_parameters(given)


def rollout_of(**given):
    return load_part({f"+actor_rollout_ref.rollout.{name}": value for name, value in given.items()}).rollout


def test_validation_and_the_greedy_baseline_end_where_training_does():
    rollout = rollout_of(stop="</a>", stop_token_ids=9, min_p=0.1, repetition_penalty=1.2)
    greedy = Sampling(0.0, repetition_penalty=1.2, stop=("</a>",), stop_token_ids=(9,))
    assert Sampling.of(rollout) == replace(greedy, temperature=1.0, min_p=0.1)
    assert Sampling.of(rollout.greedy) == greedy
    assert Sampling.of(rollout.val_kwargs) == greedy
    own = rollout_of(stop="</a>", repetition_penalty=1.2, val_kwargs={"stop": [], "repetition_penalty": 1})
    assert Sampling.of(own.val_kwargs) == Sampling(0.0)


@pytest.mark.parametrize("section", ["", "val_kwargs."])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stop", ["a", ""]),
        ("stop_token_ids", ["</s>"]),
        ("min_p", 1.5),
        ("repetition_penalty", 0.9),
        ("presence_penalty", 1.5),
        ("min_tokens", 4),
        ("logit_bias", {"5": -100}),
        ("bad_words", ["Wait"]),
        ("max_tokens", 100),
        ("include_stop_str_in_output", False),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(section, name, value):
    with pytest.raises(InputError, match=f"rollout.{section}{name}[.=]"):
        rollout_of(**{section + name: value})


def test_a_stop_id_that_the_tokenizer_lacks_is_refused(tmp_path):
    settings = toy_settings(tmp_path, {"A.rollout.val_kwargs.stop_token_ids": [5, VOCABULARY]})
    with pytest.raises(InputError, match=f"val_kwargs.stop_token_ids has {VOCABULARY}, but"):
        PpoJob(load_config(settings))


def test_no_sampling_parameter_of_vllm_passes_for_the_users_own_key(pool):
    def parameters(rank):
        from vllm import SamplingParams

        return [name for name in SamplingParams.__struct_fields__ if not name.startswith("_")]

    names, _ = inside(pool(2, vllm=1), parameters)
    keys = [f"actor_rollout_ref.rollout.{section}{name}" for name in names for section in ("", "val_kwargs.")]
    assert "presence_penalty" in names
    assert [key for key in keys if key not in fields() and not PPO.rule_for(key)] == []


def test_a_run_ends_its_responses_at_the_stops_and_corrects_for_the_penalty(pool, tmp_path):
    letters = list("abcdefghijklmnopqrstuvwxyz")
    changes = {
        "A.rollout": {"stop": letters, "repetition_penalty": 3.0, "temperature": 0.5, "max_log_prob_gap": 1e-3},
        "A.rollout.val_kwargs.do_sample": True,
        "data.max_response_length": 40,
        "trainer": {"val_before_train": True, "total_training_steps": 1},
        "trainer.rollout_data_dir": str(tmp_path / "train"),
        "trainer.validation_data_dir": str(tmp_path / "val"),
    }
    steps = train(pool(2), toy_settings(tmp_path, changes))
    for dump in ("train/1.jsonl", "val/0.jsonl"):
        outputs = [row["output"] for row in read_rows(tmp_path / dump)]
        assert any(output[-1:] in letters for output in outputs)
        assert not any(re.search("[a-z].", re.sub("(to|da|day|today)$", "", output), re.DOTALL) for output in outputs)
    assert steps[1]["training/rollout_alarm"] == 0
    assert steps[1]["training/rollout_log_probs_diff_mean"] > 0.01
    assert steps[1]["rollout_corr/rollout_is_mean"] != 1
