"""Real training steps on the user's layout: generation, weight sync, sleep, saving and resuming."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from verl_like.checkpoints.run_folder import make_folder
from verl_like.commands.synthetic import write_prompts
from verl_like.config import Config, load_config
from verl_like.controller import ResourcePool
from verl_like.errors import RunError
from verl_like.sharded import tensor_store
from verl_like.trainer.pool_sources import BorrowedPool
from verl_like.trainer.ppo_job import PpoJob
from verl_like.trainer.run import execute

A = "actor_rollout_ref"
REWARD = "import zlib\n\ndef compute_score(solution_str):\n    return zlib.crc32(solution_str.encode()) / 2**32\n"
STEPS = 3
# Each step moves the log-probs by several times the limit, so an engine with old weights fails.
LEARNING_RATE = 3e-3
MOST_LOG_PROB_GAP = 0.03
MOST_8_BIT_LOG_PROB_GAP = 0.1
RESUME_TOLERANCE = 0.2  # of a step's update; a GPU's backward pass is not deterministic


@dataclass(frozen=True)
class StepChecks:
    pool: ResourcePool
    config: Config  # the user's
    model: Path

    def check_native_engine(self) -> None:
        """Also saving and resuming: only this engine's draws can be repeated."""
        with tempfile.TemporaryDirectory(prefix="self_check_", dir=self._shared_folder()) as name:
            folder = Path(name)
            saves = self.pool.nodes == 1 or self.config.trainer.default_local_dir is not None
            settings = {f"{A}.rollout.name": "native", "trainer.save_freq": 1 if saves else -1}
            steps = self._train(folder / "whole", settings)
            _check_engine("native engine", steps, MOST_LOG_PROB_GAP)
            if not saves:
                print("save and resume: NOT CHECKED. Set trainer.default_local_dir to a folder that the nodes share.")
                return
            checkpoint = folder / f"whole/global_step_{STEPS - 1}"
            settings |= {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": str(checkpoint)}
            self._train(folder / "resumed", settings)
            last = f"global_step_{STEPS}"
            _check_resume(checkpoint, folder / "whole" / last, folder / "resumed" / last)

    def check_vllm(self) -> None:
        rollout = self.config.rollout
        settings = {
            f"{A}.rollout.name": "vllm",
            f"{A}.rollout.tensor_model_parallel_size": rollout.tensor_model_parallel_size,
            f"{A}.rollout.quantization": rollout.quantization,
        }
        with tempfile.TemporaryDirectory(prefix="self_check_") as name:
            steps = self._train(Path(name), settings)
        limit = MOST_8_BIT_LOG_PROB_GAP if rollout.quantization else MOST_LOG_PROB_GAP
        _check_engine(f"vLLM, tensor parallelism {rollout.tensor_model_parallel_size}", steps, limit)

    def _shared_folder(self) -> Path | None:
        if self.config.trainer.default_local_dir is None:
            return None
        folder = Path(self.config.trainer.default_local_dir).expanduser().resolve()
        make_folder(folder, "trainer.default_local_dir")
        return folder

    def _train(self, folder: Path, settings: dict[str, Any]) -> list[dict[str, float]]:
        """Each step's metrics."""
        folder.mkdir(exist_ok=True)
        prompts = 2 * max(self.pool.size, 2)
        write_prompts(folder / "prompts.jsonl", ((f"Prompt number {index}", "") for index in range(STEPS * prompts)))
        (folder / "reward.py").write_text(REWARD)
        task = {
            "algorithm.adv_estimator": "grpo",
            "data.train_files": str(folder / "prompts.jsonl"),
            "data.train_batch_size": prompts,
            "data.max_prompt_length": 32,
            "data.max_response_length": 24,
            "reward.custom_reward_function.path": str(folder / "reward.py"),
            "reward.num_workers": 1,
            f"{A}.model.path": str(self.model),
            f"{A}.actor.optim.lr": LEARNING_RATE,
            f"{A}.actor.ppo_mini_batch_size": prompts // 2,
            f"{A}.rollout.n": 4,
            f"{A}.rollout.max_num_seqs": 16,
            f"{A}.rollout.calculate_log_probs": True,
            f"{A}.rollout.free_cache_engine": True,
            "trainer.total_training_steps": STEPS,
            "trainer.val_before_train": False,
            "trainer.logger": ["file"],
            "trainer.default_local_dir": str(folder),
        }
        config = load_config(task | self._layout() | settings)
        execute(config, PpoJob, BorrowedPool(self.pool), may_exit=True)
        return [json.loads(line)["data"] for line in (folder / "metrics.jsonl").read_text().splitlines()]

    def _layout(self) -> dict[str, Any]:
        actor = self.config.actor
        trainer = self.config.trainer
        return {
            f"{A}.actor.use_torch_compile": actor.use_torch_compile,
            f"{A}.actor.ulysses_sequence_parallel_size": actor.ulysses_sequence_parallel_size,
            f"{A}.actor.fsdp_config": actor.fsdp_config.model_dump(exclude_defaults=True),
            f"{A}.rollout.enforce_eager": self.config.rollout.enforce_eager,
            "trainer.device_memory_gb": trainer.device_memory_gb,
            "trainer.host_memory_gb": trainer.host_memory_gb,
        }


def _check_engine(name: str, steps: list[dict[str, float]], limit: float) -> None:
    gaps = [step["training/rollout_log_probs_diff_mean"] for step in steps]
    if not all(gap is not None and gap <= limit for gap in gaps):
        raise RunError(
            f"The self-check failed for the {name}: its log-probs differ from the trainer's by {gaps} in "
            f"{len(steps)} steps, and the limit is {limit:g}."
        )
    if any(step["actor/skipped_updates"] for step in steps):
        raise RunError(f"The self-check failed for the {name}: a gradient was not finite.")
    print(f"{name}: over {len(steps)} steps with weight sync and sleep, log-probs are within {max(gaps):.1e}")


def _check_resume(before: Path, uninterrupted: Path, resumed: Path) -> None:
    """Checkpoints from before a step, and from after it in either run."""
    expected = _weights(uninterrupted)
    update = expected - _weights(before)
    error = float((_weights(resumed) - expected).norm() / update.norm())
    if not error <= RESUME_TOLERANCE:
        raise RunError(f"The self-check failed: after a resume, the next step's update is off by {error:.0%}.")
    print(f"save and resume: the next step's update is within {error:.1e} of the uninterrupted one")


def _weights(checkpoint: Path) -> Tensor:
    folder = checkpoint / "actor/state"
    names = sorted(name for name in tensor_store.read_index(folder).state_dict_metadata if name.startswith("model."))
    return torch.cat([tensor.float().flatten() for _, tensor in tensor_store.read_each(folder, names)])
