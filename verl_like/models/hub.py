"""A model's files from the Hugging Face hub, by way of its local cache."""

from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info, snapshot_download

SIDE_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py"]
# What transformers' trainer leaves beside a model, and the second copy of the weights in Mistral's own format.
UNWANTED = ["*_results.json", "trainer_state.json", "consolidated*.safetensors"]
WEIGHT_FORMATS = ["*.safetensors", "pytorch_model*.bin"]  # the first that a model has is taken
PARALLEL_DOWNLOADS = 8


@cache
def downloaded(repository: str, weights: bool) -> Path:
    """The folder with the model's config and tokenizer, and with its weights if they are asked for."""
    folder = download_files(repository, patterns=SIDE_FILES)
    if not weights:
        return folder
    for pattern in WEIGHT_FORMATS:
        download_files(repository, patterns=[pattern])
        if any(folder.glob(pattern)):
            break
    return folder


def download_files(repository: str, patterns: list[str]) -> Path:
    """The matching files of the top folder, one by one as transformers gets them.

    `snapshot_download` asks for the tree of one commit, which mirrors of the hub may lack.
    """
    try:
        listing = model_info(repository).siblings or []
    except Exception:  # the hub is out of reach, or refuses; this call serves the local cache, or says why not
        ignored = ["*/*", *UNWANTED]
        return Path(snapshot_download(repository, allow_patterns=patterns, ignore_patterns=ignored))
    top_files = [entry.rfilename for entry in listing if "/" not in entry.rfilename]
    wanted = [name for name in top_files if _matches(name, patterns) and not _matches(name, UNWANTED)]
    config = hf_hub_download(repository, "config.json")
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as threads:
        list(threads.map(partial(hf_hub_download, repository), wanted))
    return Path(config).parent


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
