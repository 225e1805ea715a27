"""What verl's users bring: YAML files, own keys, `verl.*` imports and dataset classes."""

import importlib.util

import pytest

from support.models import tiny
from support.runs import toy_rows, write_rows
from verl_like.commands.cli import parse_settings
from verl_like.config import load_config
from verl_like.config.load import load_part
from verl_like.data.prompts import Prompts
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError
from verl_like.user_code import load_object

A = "actor_rollout_ref"
INHERITING = """
hydra:
  searchpath: [file://verl/trainer/config]
defaults: [ppo_trainer, _self_]
size: 8
data:
  train_batch_size: ${size}
actor_rollout_ref:
  actor:
    ppo_mini_batch_size: ${oc.select:data.train_batch_size,1}
    clip_ratio_high: ${.clip_ratio}
"""
DUMPED = """
actor_rollout_ref:
  actor:
    _target_: verl.workers.config.FSDPActorConfig
    grad_clip: 0.5
    ulysses_sequence_parallel_size: 4
    optim: {clip_grad: 1.0, total_training_steps: -1}
    fsdp_config: {ulysses_sequence_parallel_size: 1, qat: {enable: false, mode: w4a16}}
  rollout: {name: '???', response_length: '${oc.select:data.max_response_length,512}'}
reward: {custom_reward_function: {path: r.py}}
custom_reward_function: {path: null}
"""
DATASETS = """
import torch
from verl.utils.dataset import RLHFDataset

class Mapped(RLHFDataset):
    def _read_files_and_tokenize(self):
        super()._read_files_and_tokenize()
        self.dataframe = self.dataframe.map(lambda row: {"data_source": self.config.source})

class Rewritten(RLHFDataset):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        row["raw_prompt"] = [{"role": "system", "content": "Hi"}, *row["raw_prompt"]]
        return row

class Tokenised(torch.utils.data.Dataset):
    def __init__(self, data_files, tokenizer, processor, config): pass
    def __len__(self): return 3
    def __getitem__(self, index):
        return {"input_ids": torch.tensor([2, 40, 41 // (2 - index)]), "attention_mask": torch.tensor([0, 1, 1])}

class Short(Tokenised):
    def __len__(self): return 2
"""


def load(*arguments):
    return load_config(parse_settings([*arguments, f"{A}.model.path=model"]))


def test_a_file_that_inherits_and_interpolates(tmp_path, messages):
    (tmp_path / "mine.yaml").write_text("\ufeff" + INHERITING.replace("\n", "\r\n"))
    config = load("--config-path", str(tmp_path), "--config-name=mine", "size=4", f"{A}.actor.clip_ratio=0.3")
    assert (config.data.train_batch_size, config.actor.ppo_mini_batch_size, config.actor.clip_ratio_high) == (4, 4, 0.3)
    assert messages.messages == ["Not settings, and kept only for your own code: size."]


def test_in_a_dump_the_spelling_that_was_changed_wins(tmp_path):
    (tmp_path / "dump.yaml").write_text(DUMPED)
    config = load(f"--config-name={tmp_path}/dump.yaml", "data.max_response_length=99")
    assert (config.actor.optim.clip_grad, config.actor.ulysses_sequence_parallel_size) == (0.5, 4)
    assert (config.reward.custom_reward_function.path, config.data.max_response_length) == ("r.py", 99)


def test_the_shipped_bases_need_no_folder():
    config = load("--config-path=/gone/config", "--config-name=gsm8k_multiturn_grpo")
    assert config.rollout.agent.default_agent_loop == "tool_agent"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "mine.yaml cannot be read"),
        ("defaults: [no_such_trainer]", "no_such_trainer"),
        ("data: {train_batch_sise: 1}", "The nearest one is data.train_batch_size"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load("-cp", str(tmp_path), "-cn", "mine")


def test_own_keys_need_a_plus_and_are_kept_with_one_warning(messages):
    config = load("+data.tag=a", "++judge.url=b", f"+{A}.actor.gvpo_beta=0.1", "+trainer.log_freq=1")
    assert (config.data.tag, config.as_omegaconf().judge.url, config.actor.gvpo_beta) == ("a", "b", 0.1)
    assert len(messages.messages) == 1
    for argument in ("data.tag=a", f"+{A}.actor.lr=1", "+trainr.save_freq=1", f"+{A}.rollout.temprature=1"):
        with pytest.raises(InputError, match="is not a setting"):
            load(argument)


@pytest.mark.parametrize(
    ("arguments", "level", "bounds"),
    [
        (f"{A}.actor.imp_ratio_cap=8", "token", (None, 8)),
        (f"+{A}.actor.tis_imp_ratio_cap=-1", None, (None, 2)),
        (
            "algorithm.rollout_is=true algorithm.rollout_is_threshold=4 "
            "algorithm.rollout_is_mode=mask algorithm.rollout_is_level=sequence",
            "sequence",
            (0.25, 4),
        ),
        (
            "algorithm.rollout_correction.rollout_is=token algorithm.rollout_correction.rollout_is_threshold=0.5_5",
            "token",
            (0.5, 5),
        ),
        (f"{A}.rollout.quantization=fp8", "token", (None, 2)),
        (f"{A}.rollout.quantization=int8 algorithm.rollout_correction.rollout_is=null", None, (None, 2)),
    ],
)
def test_every_form_of_importance_sampling(arguments, level, bounds):
    correction = load(*arguments.split()).algorithm.rollout_correction
    assert (correction.rollout_is, correction.weight_bounds()) == (level, bounds)


def test_flash_rls_variable_is_followed_or_refused(monkeypatch):
    monkeypatch.setenv("FLASHRL_CONFIG", "fp8_fast")
    assert load().rollout.quantization == "fp8"
    monkeypatch.setenv("FLASHRL_CONFIG", "org/repo/flashrl_config.yaml")
    with pytest.raises(InputError, match="quantization to fp8 or int8"):
        load()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (f"{A}.actor.megatron.use_dist_checkpointing=true", "Megatron"),
        ("algorithm.adv_estimator=gpro", "should be 'gae', 'grpo'.*FILE.py:FUNCTION"),
        ("algorithm.adv_estimator=gdpo", "needs algorithm.gdpo_reward_keys"),
        ("algorithm.rollout_correction.rollout_rs=token_k9", "rollout_rs has 'token_k9'"),
        ("algorithm.rollout_correction.rollout_is_threshold=5_2", "neither a positive number nor LOW_HIGH"),
        ("algorithm.rollout_correction.loss_type=reinforce", "needs bypass_mode"),
        ("reward_model.overlong_buffer.len=0", "reward_model.overlong_buffer.len=0"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(argument, message):
    with pytest.raises(InputError, match=message):
        load(argument)


def test_users_files_import_verls_names_without_such_a_package(tmp_path):
    (tmp_path / "good.py").write_text(
        "from verl.utils.reward_score import gsm8k, math, math_reward, math_dapo, default_compute_score\n"
        "import verl.utils.reward_score.geo3k\n"
        "scores = gsm8k.compute_score('#### 1', '1'), math.is_equiv('1/2', '0.5'), "
        "default_compute_score('aime24', '', '1')['score']"
    )
    assert load_object(str(tmp_path / "good.py"), "scores", "key") == (1, True, -1)
    assert importlib.util.find_spec("verl").origin is None
    (tmp_path / "bad.py").write_text("import verl.single_controller")
    with pytest.raises(InputError, match=r"line 1 .*verl.single_controller is not among the names"):
        load_object(str(tmp_path / "bad.py"), "scores", "key")


def test_dataset_classes(tmp_path):
    (tmp_path / "sets.py").write_text(DATASETS)
    tokenizer = Tokenizer(tiny())

    def first(name):
        data = {
            "train_files": write_rows(tmp_path / "rows.jsonl", toy_rows(2)),
            "custom_cls": {"path": str(tmp_path / "sets.py"), "name": name},
        }
        return Prompts(load_part({"data": data, "+data.source": "mine"}).data, tokenizer, "train")[0]

    assert (first("Mapped").data_source, first("Mapped").ground_truth) == ("mine", 0)
    assert tokenizer.decode(first("Rewritten").ids.tolist()) == "Hi\nSay 0\n"
    assert first("Short").ids.tolist() == [40, 20]
    with pytest.raises(InputError, match=r"Tokenised\(data.train_files\), row 3: ZeroDivisionError"):
        first("Tokenised")
