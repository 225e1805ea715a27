"""What Hydra and OmegaConf document: resolvers, flags, the override grammar, config groups and sweeps."""

import datetime
import json
import os
import sys

import pytest
import yaml

from support.runs import arguments_of, read_rows, toy_settings
from support.settings import load
from verl_like.api.methods import REINFORCEMENT, SUPERVISED
from verl_like.commands import main_ppo, main_sft
from verl_like.commands.command_line import CommandLine
from verl_like.commands.sweep import is_sweep, plan_sweep
from verl_like.errors import InputError
from verl_like.user_code import load_object

A = "actor_rollout_ref"
MODEL = f"{A}.model.path=model"
LR = f"{A}.actor.optim.lr"
REPORTS_ITS_RANK = """
import psutil

def compute_score(solution_str, fails):
    ranks = [p for p in psutil.Process().parent().children(recursive=True) if p.name().startswith("ray::Host")]
    return 1 / 0 if fails else {"score": len(solution_str), "rank": max(ranks, key=psutil.Process.create_time).pid}
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def swept(*arguments, method=REINFORCEMENT):
    line = CommandLine.parse([MODEL, *arguments], None, method.dialect)
    assert is_sweep(line)
    return [method.load(run.settings) for run in plan_sweep(line, method)]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${python_version:major}.${python_version:minor}", f"3.3.{sys.version_info.minor}"),
        ("${hydra:runtime.cwd}/a", "CWD/a"),
        ("${hydra:run.dir}", "out"),
        ("${hydra:runtime.output_dir}", "CWD/out"),
        ("${hydra:job.config_name}-${hydra:job.num}", "ppo_trainer-0"),
        ("${oc.env:GIVEN}-${oc.env:NOT_GIVEN,none}", "7-none"),
        ("${oc.decode:${oc.env:GIVEN}}", "7"),
        ("${oc.select:no.such.key,other}", "other"),
        ("'\\${text}'", "${text}"),
        (f"${{{A}.actor.ppo_mini_batch_size}}-${{critic.ppo_epochs}}", "8-1"),
        ("${custom_reward_function.path}-${reward.custom_reward_function.path}", "CWD/r.py-CWD/r.py"),
        (f"${{{A}.actor.optim.betas[0]}}-${{{A}.actor.grad_clip}}", "0.9-1.0"),
    ],
)
def test_a_resolver(tmp_path, monkeypatch, text, expected):
    monkeypatch.setenv("GIVEN", "7")
    others = ["hydra.run.dir=out", "data.train_batch_size=8", "custom_reward_function.path=${hydra:runtime.cwd}/r.py"]
    assert load(f"trainer.project_name={text}", *others).trainer.project_name == expected.replace("CWD", str(tmp_path))


def test_the_time_and_the_default_folder_can_be_referred_to():
    before = datetime.date.today()
    trainer = load("trainer.experiment_name=a${now:%Y%m%d}", "trainer.rollout_data_dir=${.default_local_dir}/d").trainer
    assert trainer.experiment_name in {f"a{day:%Y%m%d}" for day in (before, datetime.date.today())}
    assert trainer.rollout_data_dir == f"checkpoints/verl_examples/{trainer.experiment_name}/d"


def test_the_overrides_can_name_a_folder():
    left_out = f"hydra.job.config.override_dirname.exclude_keys=[{A}.model.path,trainer.default_local_dir]"
    config = load("data.seed=3", "trainer.default_local_dir=${hydra:job.override_dirname}", "+a=b", left_out)
    assert config.trainer.default_local_dir == "+a=b,data.seed=3"


def test_the_rest_of_the_grammar(monkeypatch, messages):
    monkeypatch.setenv("FROM_HYDRA", "")
    config = load(
        "--run",
        f"{A}.actor.optim.betas.1=0.95",
        "data.train_files=[a.parquet,'${hydra:runtime.cwd}/b.parquet']",
        "data.train_files.0=c.parquet",
        "trainer.total_epochs=int(2.5)",
        f"{A}.actor.grad_clip=5",
        f"~{A}.actor.optim.clip_grad=5",
        "+hydra.job.env_set.FROM_HYDRA=${trainer.total_epochs}",
        "hydra/job_logging=disabled",
        "+custom_reward_function.reward_kwargs.weights.openai/gsm8k=2",
    )
    assert config.reward.custom_reward_function.reward_kwargs == {"weights": {"openai/gsm8k": 2}}
    assert (config.actor.optim.betas, config.actor.optim.clip_grad, config.trainer.total_epochs) == ((0.9, 0.95), 1, 2)
    assert config.data.train_files == ("c.parquet", f"{os.getcwd()}/b.parquet")
    assert os.environ["FROM_HYDRA"] == "2"
    assert [message.split(" (")[0] for message in messages.messages] == ["No effect: hydra.job_logging.name"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{LR}=1e-5,1e-6", "add -m"),
        (f"{A}.actor.optim.betas.2=1", "the list has 2 item"),
        ("trainer.project_name=${eval:1}", "Unsupported interpolation type eval"),
        ("trainer.project_name=${hydra:no.key}", "hydra.no.key"),
        ("trainer.project_name=a${", "only text"),
        ("+model/size=large", "no such config group"),
        ("--info defaults", "--info is not supported"),
        ("--cfg hydra", "--cfg hydra is not supported"),
        ("--config-name=gone.yml", "there is no .*gone.yml"),
        (f"-m {LR}=interval(0,1)", "needs a sweeper plug-in"),
        ("-m data.seed=range(1000000000)", "at most 1000 runs"),
        ("-m data.seed=range(0)", "no value"),
        ("-m data.seed=1,2 hydra/launcher=submitit_slurm", "hydra/launcher=submitit_slurm is not supported"),
        ("-m data.train_files=~/a,~/b", "put each value in quotes"),
        ("-m data.train_batch_size=4,0", "In the run train_batch_size=0: data.train_batch_size=0"),
    ],
)
def test_what_cannot_be_done_is_named_before_any_run(arguments, message):
    with pytest.raises(InputError, match=message):
        main_ppo.main([MODEL, *arguments.split()])


@pytest.mark.parametrize("name", ["c.yml", "c", "conf/../c.yml"])
def test_a_file_may_end_in_yml(tmp_path, name):
    text = "defaults: [ppo_trainer, base, _self_]\ntag: null\ndata: {seed: '${tag}', train_batch_size: 3}"
    write(tmp_path, {"c.yml": text, "base.yaml": "trainer: {total_epochs: 9}", "conf/empty.yaml": ""})
    config = load("--config-name", name)
    assert (config.data.train_batch_size, config.trainer.total_epochs, config.data.seed) == (3, 9, None)


GROUPS = {
    "conf/main.yaml": """
defaults: [ppo_trainer, {size: small}, _self_]
hydra: {run: {dir: "runs/${hydra:runtime.choices.size}"}}
trainer: {default_local_dir: "${hydra:run.dir}"}
""",
    "conf/size/small.yaml": "# @package data\ntrain_batch_size: 2",
    "conf/size/large.yaml": "# @package data\ntrain_batch_size: 64",
    "more/experiment/long.yaml": "# @package _global_\ntrainer: {total_epochs: 99}",
    "more/optimizer/fast.yaml": "lr: 0.5",
}


def test_config_groups_are_chosen_added_and_swept(tmp_path):
    write(tmp_path, GROUPS)
    files = ["--config-path=conf", "--config-dir=more", "--config-name=main"]
    config = load(*files, "size=large", "+experiment=long", "+optimizer@critic.optim=fast")
    assert (config.data.train_batch_size, config.trainer.total_epochs, config.critic.optim.lr) == (64, 99, 0.5)
    assert config.trainer.default_local_dir == "runs/large"
    assert load(*files).data.train_batch_size == 2
    with pytest.raises(InputError, match="size/huge"):
        load(*files, "size=huge")
    runs = swept(*files, "-m", "size=glob(*)")
    assert [(run.data.train_batch_size, run.trainer.folder) for run in runs] == [(64, "runs/large"), (2, "runs/small")]


def test_cfg_prints_the_settings(capsys):
    assert main_ppo.main(["--cfg", "job", "--resolve", "data.train_batch_size=8"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)[A]["actor"]["ppo_mini_batch_size"] == 8
    assert main_sft.main(["-c", "job", "-p", "optim"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["lr"] == 1e-5


def test_a_sweep_is_every_combination_and_no_two_runs_share_a_folder_or_a_name():
    runs = swept(
        "-m",
        "data.seed=5,6",
        f"{LR}=1e-5,1e-6",
        "trainer.logger=[console,wandb]",
        "data.seed=range(2)",
        "trainer.default_local_dir=runs",
        "trainer.rollout_data_dir=${trainer.default_local_dir}/dumps",
        "trainer.validation_data_dir=answers",
    )
    assert [(run.actor.optim.lr, run.data.seed) for run in runs] == [(1e-5, 0), (1e-5, 1), (1e-6, 0), (1e-6, 1)]
    trainer = runs[1].trainer
    assert (trainer.experiment_name, trainer.folder) == ("gsm8k-lr=1e-05_seed=1", "runs/lr=1e-05_seed=1")
    assert trainer.rollout_data_dir == "runs/lr=1e-05_seed=1/dumps"
    assert trainer.validation_data_dir == "answers/lr=1e-05_seed=1"
    assert trainer.logger == ("console", "wandb", "file")


@pytest.mark.parametrize(
    ("arguments", "folders"),
    [
        ("-m data.seed=1,2", ["checkpoints/p/gsm8k-seed=1", "checkpoints/p/gsm8k-seed=2"]),
        ("-m data.seed=1,2 trainer.experiment_name=s${data.seed}", ["checkpoints/p/s1", "checkpoints/p/s2"]),
        ("hydra.mode=MULTIRUN data.seed=choice(1,2) hydra.sweep.dir=/all", ["/all/0", "/all/1"]),
        ("-m data.seed=1,2 hydra.sweep.dir=/all hydra.sweep.subdir=s${data.seed}", ["/all/s1", "/all/s2"]),
        ("-m +a='../x','..:x' trainer.default_local_dir=r", ["r/0_a=.._x", "r/1_a=.._x"]),
        ("-m +api_key=first-1,second-2 trainer.default_local_dir=r", ["r/0_api_key=_hidden_", "r/1_api_key=_hidden_"]),
        ("-cn swept data.seed=4 trainer.default_local_dir=r", ["r/n=2", "r/n=3"]),
    ],
)
def test_the_folders_of_a_sweep(tmp_path, arguments, folders):
    parameters = {f"{A}.rollout.n": "2,3", "data.seed": "1,2"}
    write(tmp_path, {"swept.yaml": json.dumps({"hydra": {"mode": "MULTIRUN", "sweeper": {"params": parameters}}})})
    assert [run.trainer.folder for run in swept("trainer.project_name=p", *arguments.split())] == folders


def test_sweeps_over_lists_pairs_of_thresholds_and_fine_tuning():
    key = "algorithm.rollout_correction.rollout_is_threshold"
    runs = swept("-m", f"{key}=0.5_2,0.25_4", "data.val_files=[a,b],[c]")
    assert [run.algorithm.rollout_correction.weight_bounds() for run in runs[::2]] == [(0.5, 2), (0.25, 4)]
    assert [run.data.val_files for run in runs[:2]] == [("a", "b"), ("c",)]
    assert [run.actor.optim.lr for run in swept("-m", "optim.lr=1,2", method=SUPERVISED)] == [1, 2]


def test_a_sweep_trains_on_one_set_of_workers_and_names_a_failed_run(cluster, tmp_path, capsys):
    settings = toy_settings(tmp_path, {"trainer.total_training_steps": 1}, REPORTS_ITS_RANK)
    fails = "+custom_reward_function.reward_kwargs.fails=0,null,1"
    assert main_ppo.main([*arguments_of(settings), "-m", fails]) == 1
    first, second = (read_rows(tmp_path / f"run/fails={value}/metrics.jsonl")[0]["data"] for value in (0, None))
    assert first["reward/rank/mean"] == second["reward/rank/mean"]
    assert first["actor/grad_norm"] == second["actor/grad_norm"] > 0
    assert "fails=1: failed" in capsys.readouterr().out


def test_a_file_that_was_edited_between_two_runs_is_read_again(tmp_path):
    for value in (1, 2):
        (tmp_path / "mine.py").write_text(f"value = {value}")
        assert load_object("mine.py", "value", "key") == value
