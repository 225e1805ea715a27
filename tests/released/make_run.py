"""Makes `run.tar.gz`: a model, its task, and a checkpoint of step 2 with the metrics of the two steps that followed.

It is run with the code of the release, commit cc2873a, which also has `best_of_n.py` among its examples:

    mkdir /tmp/release && git archive cc2873a | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release:/tmp/release/tests python tests/released/make_run.py
"""

import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from support.models import tiny
from support.runs import toy_settings, train

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8, "num_attention_heads": 2}
CHANGES = {
    "algorithm": {"adv_estimator": "gae", "use_kl_in_reward": True, "kl_ctrl": {"type": "adaptive", "horizon": 20}},
    "data.train_batch_size": 2,
    "A.model.path": "model",
    "trainer": {"total_training_steps": 4, "save_freq": 2, "n_gpus_per_node": 2},
}


def main():
    archive_path = Path(__file__).resolve().with_name("run.tar.gz")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        shutil.copytree(tiny(**SIZES), "model")
        settings = toy_settings(Path(), CHANGES)
        steps = train(None, settings)
        Path("settings.json").write_text(json.dumps(settings))
        Path("metrics.json").write_text(json.dumps(steps))
        with tarfile.open(archive_path, "w:gz") as archive:
            for name in ("model", "run/global_step_2", "train.jsonl", "reward.py", "settings.json", "metrics.json"):
                archive.add(name)


if __name__ == "__main__":
    main()
