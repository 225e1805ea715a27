"""Export a checkpoint's actor or critic, ours or verl's, as a Hugging Face folder."""

import argparse
import tempfile
from pathlib import Path

from verl_like.checkpoints.merging import compare, merge, role_folder, write_model
from verl_like.commands.cli import run_command
from verl_like.errors import InputError, RunError

WITHOUT_EFFECT = ("tie-word-embedding", "is-value-model", "use_cpu_initialization")


def main(arguments: list[str]) -> int:
    if arguments and arguments[0] not in ("merge", "test", "-h", "--help"):  # verl's early script has no operations
        arguments = ["merge", *arguments]
    options = _parser().parse_args(arguments)
    if options.backend != "fsdp":
        raise InputError("--backend: Megatron's checkpoints cannot be read. Export them with verl's own model_merger.")
    folder = role_folder(options.local_dir)
    if options.operation == "merge":
        target = options.target_dir.expanduser()
        write_model(folder, target, options.dtype, options.lora, options.trust_remote_code, options.hf_model_path)
        print(f"Wrote {options.target_dir}.")
        if options.hf_upload_path:
            _upload(target, options.hf_upload_path, options.private)
    else:
        with tempfile.TemporaryDirectory() as merged:
            merge(folder, Path(merged), None, options.trust_remote_code, options.hf_model_path)
            compare(folder, Path(merged), options.test_hf_dir.expanduser())
        print(f"{options.test_hf_dir} holds the checkpoint's weights.")
    return 0


def _upload(folder: Path, repository: str, private: bool) -> None:
    from huggingface_hub import HfApi

    try:
        HfApi().create_repo(repository, private=private, exist_ok=True)
        HfApi().upload_folder(repo_id=repository, folder_path=folder)
    except Exception as error:
        raise RunError(f"--hf_upload_path: the upload failed, and {folder} is kept: {error}") from None


def _flag(name: str) -> list[str]:
    """verl writes some with hyphens and some with underscores. Each works with either."""
    return list(dict.fromkeys(f"--{spelling}" for spelling in (name, name.replace("_", "-"), name.replace("-", "_"))))


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--backend", choices=["fsdp", "megatron"], default="fsdp", help="only fsdp is supported")
    shared.add_argument(
        *_flag("local_dir"), type=Path, required=True, help="global_step_N/actor, global_step_N or a run's folder"
    )
    shared.add_argument(*_flag("hf_model_path"), help="the starting model, if the checkpoint has no config")
    shared.add_argument(*_flag("trust-remote-code"), action="store_true")
    for name in WITHOUT_EFFECT:
        shared.add_argument(*_flag(name), action="store_true", help="no effect: the checkpoint's config decides")

    parser = argparse.ArgumentParser(prog="python -m trainer.model_merger", description=__doc__)
    operations = parser.add_subparsers(dest="operation", required=True)
    merging = operations.add_parser("merge", parents=[shared], help="write the folder")
    merging.add_argument(*_flag("target_dir"), type=Path, default=Path("tmp"), help="default: tmp, as in verl")
    merging.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: as stored")
    merging.add_argument("--lora", choices=["merged", "adapter"], default="merged", help="the form of a LoRA model")
    merging.add_argument(*_flag("hf_upload_path"), help="also upload to this repository of the hub")
    merging.add_argument("--private", action="store_true")
    testing = operations.add_parser("test", parents=[shared], help="compare with an existing folder")
    testing.add_argument(*_flag("test_hf_dir"), type=Path, required=True)
    return parser


if __name__ == "__main__":
    run_command(main)
