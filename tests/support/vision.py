"""Tiny vision-language models, and pictures for them."""

import io
from functools import cache

import numpy as np
import torch
import transformers
from PIL import Image

from support.batches import whole
from support.models import CALL, EOS, SIZES, VOCABULARY, favour, new_folder, vary_constants, write_tokenizer
from support.runs import toy_rows, write_rows
from verl_like.batch import Batch
from verl_like.config.load import load_part
from verl_like.data.prompts import Prompts
from verl_like.data.tokenizer import Tokenizer

FAMILIES = ("qwen2_5_vl", "qwen3_vl", "idefics3")
QWEN_TOKENS = {
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
}
SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
TOWER = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.05}


def template(placeholder):
    """Like SmolVLM's first one, it shows only content that is a list of parts."""
    return (
        "{{ bos_token }}{% if tools %}<|system|>{{ tools | tojson }}</s>\n{% endif %}{% for m in messages %}"
        "<|{{ m.role }}|>{% for part in m.content %}{% if part.type == 'image' %}" + placeholder + "{% else %}"
        "{{ part.text }}{% endif %}{% endfor %}</s>\n{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


def qwen(family, folder):
    chat = template("<|vision_start|><|image_pad|><|vision_end|>")
    tokenizer = write_tokenizer(folder, chat, QWEN_TOKENS.values(), [CALL])
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in QWEN_TOKENS.items()}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    tower = TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 128, "patch_size": 4}
    if family == "qwen3_vl":
        rope["mrope_interleaved"] = True
        tower |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        kinds = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
    else:
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
        kinds = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 2048})
    processor = kinds[0](images, tokenizer, kinds[1](patch_size=4), chat_template=chat)
    return processor, {"text_config": SIZES | {"rope_parameters": rope}, "vision_config": tower, **ids}


def smol(family, folder):
    tokenizer = write_tokenizer(folder, template("<image>"), SMOL_TOKENS, [CALL])
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template("<image>"))
    tower = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    ids = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "pad_token_id": None}
    return processor, {"text_config": SIZES | {"model_type": "llama"}, "vision_config": tower, "scale_factor": 2, **ids}


@cache
def tiny_vlm(family="qwen2_5_vl", seed=0, favoured=None):
    """It samples its image placeholder only if that is `favoured`; the other choice is `calls`."""
    folder = new_folder(family)
    processor, settings = (smol if family == "idefics3" else qwen)(family, folder)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, tie_word_embeddings=False, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    vary_constants(model)
    logits = {config.image_token_id: 6 if favoured == "placeholder" else -30}
    if favoured:
        favour(
            model,
            logits | ({processor.tokenizer.convert_tokens_to_ids(CALL): 6, EOS: 5.5} if favoured == "calls" else {}),
        )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def png(seed, width=24, height=16):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(stored := io.BytesIO(), "PNG")
    return stored.getvalue()


def pictured_rows(folder, counts=(1, 0, 2, 1, 1, 0, 1, 1), column="images"):
    """Toy rows with so many images each, which lie in `folder`."""
    rows = toy_rows(len(counts))
    folder.mkdir(parents=True, exist_ok=True)
    for index, (row, count) in enumerate(zip(rows, counts, strict=True)):
        row[column] = [f"{index}-{number}.png" for number in range(count)]
        row["prompt"][0]["content"] = "a<image>" * count + row["prompt"][0]["content"]
        for number, name in enumerate(row[column]):
            (folder / name).write_bytes(png(10 * index + number, 16 + 8 * (index % 3), 16 + 16 * number))
    return rows


def prompts_of(model, folder, rows, **settings):
    config = load_part({"data": {"train_files": write_rows(folder / "pictured.jsonl", rows)} | settings}).data
    return Prompts(config, Tokenizer(model, images=True), "train")


def loaded_prompts(model, folder, counts):
    prompts = prompts_of(model, folder, pictured_rows(folder, counts))
    return [prompts[index] for index in range(len(prompts))]


def batch_of(prompts, groups, responses):
    batch = Batch.from_lists([prompt.ids for prompt in prompts], groups, responses)
    return batch.with_pictures([prompt.images.pictures if prompt.images else () for prompt in prompts])


def mini_batch(prompts, lengths=(3, 1)):
    torch.manual_seed(0)
    responses = [torch.randint(8, VOCABULARY, (length,)).tolist() for _ in prompts for length in lengths]
    batch = batch_of(prompts, [index // len(lengths) for index in range(len(responses))], responses)
    return whole(
        batch.with_tokens(
            advantages=batch.spread(torch.randn(len(batch))), ref_log_probs=torch.full([batch.num_tokens], -5.5)
        )
    )
