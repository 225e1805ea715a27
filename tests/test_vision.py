"""Images in rows, in packed sequences and in both engines, against one sequence at a time."""

import base64
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from PIL import Image

from support.batches import assert_equal, assert_plain
from support.engines import generate
from support.marks import slow_except
from support.models import VOCABULARY, tiny
from support.runs import column, read_rows, toy_rows, toy_settings, train, write_rows
from support.vision import FAMILIES, batch_of, loaded_prompts, mini_batch, pictured_rows, png, prompts_of, tiny_vlm
from support.workers import inside, start_actor, start_rollout
from verl_like.config.data import DataConfig
from verl_like.data.files import Record
from verl_like.data.images import take_images
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError
from verl_like.models.plain import plain_model, plain_outputs
from verl_like.planning.plan import Limits
from verl_like.rollout.engine import Request, Sampling

LAYOUTS = {
    "one rank": (1, {"keep_gathered": True}),
    "two ranks": (2, {"training": Limits(40)}),
    "Ulysses": (2, {"sequence_parallel": 2, "recomputed_layers": 2, "training": Limits(30), "keep_gathered": True}),
}


@pytest.mark.parametrize("layout", slow_except(LAYOUTS, "Ulysses"))
@pytest.mark.parametrize("family", FAMILIES)
def test_mixed_batches_give_the_plain_gradient(pool, tmp_path, family, layout):
    (ranks, plan), model = LAYOUTS[layout], tiny_vlm(family)
    actor = start_actor(pool(ranks), model, **plan)
    assert_plain(actor, model, mini_batch(loaded_prompts(model, tmp_path, (1, 0, 2))), tolerance=2e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_image_may_lie_across_the_cut_of_an_odd_sequence(pool, tmp_path, family):
    model = tiny_vlm(family)
    rows = [{"prompt": [{"role": "user", "content": "abcde<image>"}], "images": ["a.png"]}]
    (tmp_path / "a.png").write_bytes(png(0, 32, 32))
    prompt = prompts_of(model, tmp_path, rows)[0]
    length = 2 + len(prompt.ids) % 2
    places = (prompt.ids == transformers.AutoConfig.from_pretrained(model).image_token_id).nonzero()[0]
    total = len(prompt.ids) + length - 1
    assert total % 2 == 1
    assert places[0] < (total + 1) // 2 <= places[-1]
    actor = start_actor(pool(2), model, sequence_parallel=2)
    assert_plain(actor, model, mini_batch([prompt], [length]), tolerance=2e-5)


def test_a_rank_with_only_text_keeps_step_and_an_image_is_encoded_once_for_its_group(pool, tmp_path):
    model, ranks = tiny_vlm(), pool(2)
    batch, actor = mini_batch(loaded_prompts(model, tmp_path, (1, 0)), (2, 2, 2)), start_actor(ranks, model)
    assert_plain(actor, model, batch, tolerance=2e-5)

    def count(rank):
        rank.calls = []
        rank.roles["actor"].model.model.model.visual.register_forward_hook(lambda *_: rank.calls.append(1))

    inside(ranks, count)
    actor.log_probs(batch)
    assert sorted(inside(ranks, lambda rank: len(rank.calls))) == [0, 1]


@pytest.mark.parametrize(
    ("engine", "family"),
    [
        *(("native", family) for family in FAMILIES),
        *(pytest.param("vllm", f, marks=pytest.mark.slow) for f in FAMILIES),
    ],
)
def test_the_engines_see_what_the_trainer_sees_after_each_sync(pool, tmp_path, engine, family):
    prompts = loaded_prompts(tiny_vlm(family), tmp_path, (1, 0, 2, 1))
    prompts.append(
        prompts_of(tiny_vlm(family), tmp_path, [pictured_rows(tmp_path, (1, 0, 2, 1))[3] | {"images": ["0-0.png"]}])[0]
    )
    assert np.array_equal(prompts[3].ids, prompts[4].ids)  # with another image
    requests = [Request(i, prompts[i // 2].ids, 20, Sampling(), i, True, prompts[i // 2].images) for i in range(10)]
    with pool(2, vllm=int(engine == "vllm")).borrowed() as ranks:
        actor = start_actor(ranks, tiny_vlm(family))
        rollout = start_rollout(ranks, name=engine, most_images=2, sleep=True, max_length=128, cache_tokens=256)
        for seed in (0, 1):
            actor.become(tiny_vlm(family, seed))
            ended = generate(rollout, requests)
            batch = batch_of(prompts, [i // 2 for i in range(10)], [completion.token_ids for completion in ended])
            expected = plain_outputs(plain_model(tiny_vlm(family, seed)), batch, VOCABULARY)["log_probs"]
            assert_equal(torch.from_numpy(np.concatenate([c.log_probs for c in ended])), expected, 1e-4)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_sampled_placeholder_breaks_nothing_and_the_tower_can_be_frozen(pool, tmp_path, frozen):
    model = tiny_vlm(favoured="placeholder")
    changes = {
        "A.model.path": str(model),
        "A.actor": {"freeze_vision_tower": frozen, "checkpoint": {"save_contents": ["hf_model"]}},
        "data": {"train_files": write_rows(tmp_path / "rows.jsonl", pictured_rows(tmp_path)), "max_prompt_length": 64},
        "reward.skip_special_tokens": False,
        "trainer": {"save_freq": 2, "rollout_data_dir": str(tmp_path)},
    }
    steps = train(pool(2), toy_settings(tmp_path, changes))
    assert any("<|image_pad|>" in row["output"] for row in read_rows(tmp_path / "1.jsonl"))
    assert max(column(steps, "training/rollout_probs_diff_max")) < 1e-4
    exported = tmp_path / "run/global_step_2/actor/huggingface"
    before, after = (plain_model(folder).model.visual.merger.mlp[0].weight for folder in (model, exported))
    assert torch.equal(before, after) == frozen
    assert transformers.AutoProcessor.from_pretrained(exported).image_processor.patch_size == 4


def test_an_image_reads_the_same_in_every_form(tmp_path):
    data, tokenizer = png(0), Tokenizer(tiny_vlm(), images=True)
    (tmp_path / "a.png").write_bytes(data)
    uri = "data:image/png;base64," + base64.b64encode(data).decode()
    forms = [
        "a.png",
        f"file://{tmp_path}/a.png",
        {"bytes": data, "path": "x"},
        {"image": "a.png"},
        data,
        uri,
        Image.open(io.BytesIO(data)),
    ]
    chats = [([{"role": "user", "content": "<image>"}], {"images": [form]}) for form in forms]
    chats.append(([{"role": "user", "content": [{"type": "image", "image": "a.png"}]}], {}))
    for chat, columns in chats:
        (image,) = take_images(
            Record(str(tmp_path / "rows.jsonl"), "row 1", columns), chat, DataConfig(), tokenizer
        ).images
        assert image.loaded().open().tobytes() == Image.open(io.BytesIO(data)).tobytes()


def test_prompts_from_parquet_equal_the_processors(tmp_path):
    for family in FAMILIES:
        row = {"prompt": [{"role": "user", "content": "Look: <image>!"}], "images": [{"bytes": png(0), "path": None}]}
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
        found = prompts_of(tiny_vlm(family), tmp_path, [], train_files=str(tmp_path / "rows.parquet"))[0]
        processor = transformers.AutoProcessor.from_pretrained(tiny_vlm(family))
        parts = [{"type": "text", "text": "Look: "}, {"type": "image"}, {"type": "text", "text": "!"}]
        text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        expected = processor(text=[text], images=[[Image.open(io.BytesIO(png(0)))]], add_special_tokens=False)
        assert found.ids.tolist() == list(expected["input_ids"][0])


def test_the_length_limit_counts_an_images_tokens_and_never_cuts_it(tmp_path):
    model, rows = tiny_vlm(), pictured_rows(tmp_path, (1, 0))
    ids = prompts_of(model, tmp_path, rows)[0].ids
    length = len(ids)
    kept = [
        len(prompts_of(model, tmp_path, rows, max_prompt_length=n, filter_overlong_prompts=True))
        for n in (length, length - 1)
    ]
    assert kept == [2, 1]
    cut = prompts_of(model, tmp_path, rows, max_prompt_length=length - 3, truncation="right")[0]
    assert cut.ids.tolist() == ids[:-3].tolist()
    with pytest.raises(InputError, match=r"line 1: .*truncation would cut an image"):
        prompts_of(model, tmp_path, rows, max_prompt_length=length - 6, truncation="left")


@pytest.mark.parametrize(
    ("content", "images", "message"),
    [
        ("<image><image>", ["0-0.png"], r"has 2 <image>, and the column 'images' 1 image"),
        ("no marker", ["0-0.png"], "has 0 <image>"),
        ("<image>", ["missing.png"], "there is no image missing.png"),
        ("<image>", ["pictured.jsonl"], "image 1 cannot be used"),
        ("<image>", ["https://example.com/a.png"], "images are not downloaded"),
    ],
)
def test_a_bad_row_is_refused_at_load(tmp_path, content, images, message):
    rows = [*pictured_rows(tmp_path, (1,)), {"prompt": [{"role": "user", "content": content}], "images": images}]
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        prompts_of(tiny_vlm(), tmp_path, rows)


def test_a_text_model_refuses_images(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [toy_rows(1)[0] | {"images": ["a.png"]}])
    with pytest.raises(InputError, match="the model takes only text"):
        train(None, toy_settings(tmp_path, {"A.model.path": str(tiny()), "data.train_files": rows}))
