"""Every row of support/families.py against stock transformers: in the trainer, in each engine, and as an export."""

import re

import pytest
import torch

from support.batches import assert_equal, plain_update, random_batch, relative_error, whole
from support.families import ROWS, docs_table
from support.family_runs import assert_trains, assert_vllm_reads, pool_for
from support.models import VOCABULARY
from support.runs import ROOT, toy_settings, train
from support.workers import start_actor
from verl_like.errors import InputError
from verl_like.models.admission import admit
from verl_like.models.plain import plain_model, plain_outputs
from verl_like.models.source import ModelSource
from verl_like.models.weights import open_weights
from verl_like.models.wrappers import encoder_names
from verl_like.rollout.native.admission import why_not_native


def marks(in_ci):
    return [] if in_ci else [pytest.mark.slow]


EVERY_ROW = [pytest.param(row, id=row.id, marks=marks(row.in_ci)) for row in ROWS]
EVERY_ENGINE = [
    pytest.param(row, engine, id=f"{row.id}-{engine}", marks=marks(row.in_ci and engine != "vllm"))
    for row in ROWS
    for engine in row.engines
    if engine != "vllm" or not row.vllm_needs_bfloat16
]


@pytest.mark.parametrize("row", EVERY_ROW)
def test_the_checks_agree_with_the_row(row):
    source = ModelSource(str(row.folder()))
    assert (admit(source) is None) == row.packed
    assert (row.packed and why_not_native(source) is None) == ("native" in row.engines)


@pytest.mark.parametrize("row", EVERY_ROW)
def test_log_probs_and_gradients_equal_transformers_and_no_sample_changes_another(pool, row):
    batch = whole(random_batch())
    outputs, _, gradients = plain_update(row.folder(), batch)
    gradients = {name: gradient for name, gradient in gradients.items() if gradient is not None}
    ulysses = {"sequence_parallel": 2} if row.packed else {}
    for ranks, plan in ((1, {}), (2, ulysses | {"recomputed_layers": 99})):
        actor = start_actor(pool(ranks), row.folder(), **plan)
        assert_equal(actor.backward(batch).tokens["log_probs"], outputs["log_probs"], 1e-4)
        assert relative_error(actor.gradients()[0], gradients) < 1e-4

    first = batch.sample_of_token == 0
    changed = batch.with_tokens(response_ids=torch.where(first, 9, batch.response_ids))
    before, after = (actor.log_probs(each).tokens["log_probs"] for each in (batch, changed))
    assert_equal(after[~first], before[~first], 2e-6)
    assert (after - before).abs().max() > 0.01


@pytest.mark.parametrize(("row", "engine"), EVERY_ENGINE)
def test_two_steps_with_each_engine_and_the_export(pool, tmp_path, row, engine):
    ranks = pool_for(pool, row.folder(), engine)
    checkpoint = assert_trains(ranks, tmp_path, row.folder(), engine)
    export = checkpoint / "huggingface"

    actor = start_actor(ranks, row.folder())
    actor.load(checkpoint, ["model"])
    batch = random_batch()
    exported = plain_model(export)
    assert_equal(plain_outputs(exported, batch, VOCABULARY), actor.log_probs(batch).tokens, 1e-4)

    published = open_weights([row.folder() / "model.safetensors"])
    written = open_weights([export / "model.safetensors"])
    assert {name for name in published.keys() - written.keys() if not re.search(r"mtp\.|layers\.2\.", name)} == set()
    assert not re.search(r'(nextn_predict|mtp)\w*_layers": [1-9]', (export / "config.json").read_text())
    if not row.images:
        original = plain_model(row.folder())
        for name in encoder_names(original):
            assert_equal(exported.get_submodule(name).state_dict(), original.get_submodule(name).state_dict(), 0)
    if engine == "vllm":
        assert_vllm_reads(ranks, export)


@pytest.mark.parametrize("row", [row for row in ROWS if row.id in ("gpt_oss", "falcon")], ids=lambda row: row.id)
def test_the_native_engine_is_refused_at_the_start(tmp_path, row):
    with pytest.raises(InputError, match=r"rollout\.name=native, but the native engine cannot serve"):
        train(None, toy_settings(tmp_path, {"A.model.path": str(row.folder()), "trainer.dry_run": True}))


def test_the_docs_table_is_current():
    table = docs_table()
    assert table in (ROOT / "docs/models.md").read_text(), f"docs/models.md should hold:\n{table}"
