"""Scripts that were written for Megatron, and the keys of routing replay."""

import math

import pytest

from support.models import tiny
from support.runs import toy_settings, train
from support.settings import load
from verl_like.algorithms.schedule import learning_rate
from verl_like.config.sft import load_sft_config
from verl_like.errors import InputError

A = "actor_rollout_ref"
M = f"{A}.actor.megatron"
T = f"{M}.override_transformer_config"
OPTIM = f"{A}.actor.optim"


@pytest.mark.parametrize(
    "selector",
    ["model_engine=megatron", "--config-name=ppo_megatron_trainer.yaml", f"{A}.actor.strategy=megatron"],
)
def test_each_way_to_select_megatron_runs_and_says_so(messages, selector):
    assert load(selector).actor_rollout_ref.fit_layout
    assert messages.messages == ["Megatron is not used: its layout is mapped onto FSDP2, which changes no update."]


def test_the_layout_is_mapped_in_one_line(messages):
    config = load(
        f"{M}.tensor_model_parallel_size=4",
        f"{M}.pipeline_model_parallel_size=1",
        f"{M}.context_parallel_size=2",
        f"{M}.expert_model_parallel_size=8",
        f"{M}.param_offload=False",
        f"{M}.optimizer_offload=True",
        f"{A}.ref.megatron.expert_model_parallel_size=1",
        "critic.megatron.context_parallel_size=4",
        f"+{T}.moe_router_dtype=fp32",
    )
    fsdp = config.actor.fsdp_config
    assert (fsdp.expert_parallel_size, fsdp.param_offload, fsdp.optimizer_offload) == (8, None, True)
    assert config.actor_rollout_ref.ref.fsdp_config.expert_parallel_size is None
    assert (config.actor.ulysses_sequence_parallel_size, config.critic.ulysses_sequence_parallel_size) == (2, 4)
    assert config.actor_rollout_ref.model.router_dtype == "fp32"
    (line,) = messages.messages
    assert line.endswith(
        "actor: tensor 4 to FSDP2, context 2 to Ulysses, expert 8 to expert parallelism; critic: context 4 to Ulysses."
    )


@pytest.mark.parametrize(
    "argument",
    [
        f"{M}.vanilla_mbridge=True",
        f"{M}.grad_offload=True",
        f"+{M}.override_ddp_config.overlap_grad_reduce=True",
        f"{M}.seed=42",
        f"+{T}.recompute_granularity=full",
        f"+{T}.apply_rope_fusion=True",
        f"+{T}.moe_aux_loss_coeff=0.01",
        f"+{OPTIM}.override_optimizer_config.optimizer_cpu_offload=True",
        f"+{OPTIM}.override_optimizer_config.use_precision_aware_optimizer=True",
        f"{OPTIM}.optimizer=adam",
        f"{M}.router_replay.record_file=routes.pt",
    ],
)
def test_a_key_that_changes_no_result_is_named(messages, argument):
    assert load(argument).actor == load().actor
    assert f"No effect: {argument.lstrip('+').partition('=')[0]} " in messages.text


@pytest.mark.parametrize(
    "argument",
    [
        f"{M}.dtype=float16",
        f"{M}.seed=1",
        f"{M}.qat.enable=True",
        f"{M}.use_dist_checkpointing=True",
        f"{M}.context_parallel_size=many",
        f"+{M}.unheard_of=1",
        f"+{T}.fp8=e4m3",
        f"+{T}.moe_z_loss_coeff=0.001",
        f"+{T}.moe_router_load_balancing_type=aux_loss",
        f"+{T}.moe_router_dtype=fp64",
        f"+{T}.num_layers=4",
        f"{OPTIM}.optimizer=muon",
        f"{OPTIM}.weight_decay_incr_style=linear",
        f"{OPTIM}.lr_decay_style=WSD",
        f"{OPTIM}.min_lr=0.5",
        f"+{OPTIM}.override_optimizer_config.exp_avg_dtype=bf16",
        "critic.megatron.router_replay.mode=R3",
    ],
)
def test_a_key_that_would_change_results_is_refused_by_name(argument):
    with pytest.raises(InputError, match=argument.lstrip("+")):
        load(argument)


@pytest.mark.parametrize(
    ("style", "halfway", "later"),
    [
        ("constant", 1.0, 1.0),
        ("linear", 0.6, 0.2),
        ("cosine", 0.6, 0.2),
        ("inverse_square_root", math.sqrt(4 / 8), 0.2),
    ],
)
def test_megatrons_schedules(style, halfway, later):
    settings = {"lr": 1, "lr_decay_style": style, "lr_warmup_steps": 4, "lr_warmup_init": 0.5, "min_lr": 0.2}
    optim = load(
        *(f"{OPTIM}.{key}={value}" for key, value in settings.items()), f"{OPTIM}.lr_decay_steps=12"
    ).actor.optim
    rates = [learning_rate(optim, elapsed + 1, total_steps=30) for elapsed in (0, 2, 4, 8, 13, 29)]
    assert rates == pytest.approx([0.5, 0.75, 1.0, halfway, later, later])


def test_sizes_that_do_not_fit_are_lowered(tmp_path, messages):
    changes = {
        "A.model.path": str(tiny("qwen3_moe")),
        "A.actor.megatron": {"context_parallel_size": 3, "expert_model_parallel_size": 8},
        "trainer": {"dry_run": True, "n_gpus_per_node": 6, "check_models": False},
    }
    train(None, toy_settings(tmp_path, changes))
    assert "ulysses_sequence_parallel_size=3 cannot split the model's heads; using 2." in messages.text
    assert "=8 must divide both 4 experts and the 6 device(s)" in messages.text


def test_fine_tuning_takes_megatrons_engine():
    settings = {"model.path": "model", "data.train_files": "rows", "engine": "megatron", "optim": "megatron"}
    sizes = {"engine.tensor_model_parallel_size": 4, "engine.context_parallel_size": 2}
    config = load_sft_config(settings | sizes | {"optim.lr_decay_style": "linear"})
    assert (config.actor.ulysses_sequence_parallel_size, config.actor.optim.lr_scheduler_type) == (2, "linear")


@pytest.mark.parametrize("group", ["actor", "actor.megatron", "actor.veomni"])
def test_r3_in_every_spelling_asks_the_engine_for_routes(group):
    config = load(f"{A}.{group}.router_replay.mode=R3")
    assert (config.actor.router_replay.mode, config.rollout.enable_rollout_routing_replay) == ("R3", True)


@pytest.mark.parametrize(
    ("mode", "other", "message"),
    [
        ("R3", f"{A}.rollout.enable_rollout_routing_replay=false", "needs the engine's routes"),
        ("R2", "algorithm.rollout_correction.bypass_mode=true", "Use R3"),
    ],
)
def test_replay_refuses_what_would_leave_it_without_routes(mode, other, message):
    with pytest.raises(InputError, match=message):
        load(f"{A}.actor.router_replay.mode={mode}", other)
