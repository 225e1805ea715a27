"""Data files as people save them, and the prompts that come of them."""

import gzip
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.models import BOS, EOS, STOP, tiny
from support.runs import toy_rows, write_rows
from verl_like.config.data import DataConfig
from verl_like.config.sft import SftDataConfig
from verl_like.data import store, text_files
from verl_like.data.examples import Examples
from verl_like.data.order import Order, Position
from verl_like.data.prompts import Prompts
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError

ROWS = [{"prompt": 'Grüße, "you";\nall', "answer": "1"}, {"prompt": "[2] + 2", "answer": "4"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"Grüße, ""you"";\nall",1\n[2] + 2,4\n'
SAVED = {
    "bom and crlf.jsonl": ("\ufeff" + JSONL.replace("\n", "\r\n\r\n")).encode(),
    "joined.jsonl": ("\ufeff" + JSONL.rstrip().replace("\n", "\n\ufeff")).encode(),
    "utf16.JSONL": JSONL.encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL.encode(),
    "array.json": b"\n" + json.dumps(ROWS, indent=2).encode(),
    "clean.csv": CSV.encode(),
    "joined.csv": CSV.replace("[2] + 2,4", "\ufeffprompt,answer\n[2] + 2,4").encode(),
    "joined in another order.csv": CSV.replace("[2] + 2,4", "Answer,prompt\n4,[2] + 2").encode(),
    "array with a mark.json": json.dumps(ROWS).encode("utf-16"),
    "excel.csv": ("\ufeffMy prompts;;\n\nPROMPT; Answer;\n" + '"Grüße, ""you"";\nall";1;\n;;\n[2] + 2;4;\n')
    .replace("\n", "\r\n")
    .encode(),
    "tabs.tsv": 'prompt\tanswer\n"Grüße, ""you"";\nall"\t1\n[2] + 2\t4'.encode("utf-16"),
}
BAD = {
    "cut.jsonl": (JSONL.encode() + b'{"prompt": "a', "line 3: not valid JSON"),
    "latin.jsonl": (b'{"prompt": "a"}\n' + JSONL.encode("latin-1"), "line 2: the text is not UTF-8"),
    "column.jsonl": (b'{"question": "a"}', "line 1: the column 'prompt' is missing or null. The row has: question"),
    "role.jsonl": (b'\n{"prompt": [{"content": "a"}]}', "line 2: message 1 of the column 'prompt' has no role"),
    "number.json": (b'[{"prompt": "a"}, {"prompt": 5}]', "row 2: the column 'prompt' must be a list of messages"),
    "scalar.jsonl": (b"5", "a row must be an object"),
    "blank.jsonl": (b'{"prompt": " "}', "is empty"),
    "empty.jsonl": (b"", "has no rows"),
    "surrogate.jsonl": (rb'{"prompt": "\ud83d"}', "surrogate"),
    "deep.jsonl": (b'{"prompt": "a", "x": ' + b"[" * 40 + b"]" * 40 + b"}", "at most 32 levels"),
    "deeper.jsonl": (b'{"x": ' + b"[" * 10**6, "nested too deeply"),
    "long.jsonl": (json.dumps({"prompt": "x" * 600}).encode(), r"601 tokens, and data\.max_prompt_length=512"),
    "ragged.csv": (b"prompt,answer\na,1\nb,c,2\n", "line 3: 3 cells under a header of 2"),
    "quote.csv": (b'prompt,answer\n"a,1\nb,2\n', "line 2: .* Check the quotes"),
    "stray.tsv": (b'prompt\tanswer\nx\t0\n"a\t1\nb is 5"\t2\n', "line 3: a quote joins the lines up to 4"),
    "stray in the last.tsv": (b'prompt\tanswer\na\t"1\nb\t2\nc\t3"\n', "line 2: a quote joins the lines up to 4"),
    "nan.jsonl": (b'{"prompt": NaN}', "line 1: the column 'prompt' is missing or null"),
    "info.jsonl": (rb'{"prompt": "a", "extra_info": "{\"a\": "}', "the column 'extra_info' cannot be decoded"),
    "header.csv": (b"question,answer\na,1\n", "header with the column 'prompt'"),
    "fake.parquet": (JSONL.encode(), "cannot be read as parquet"),
    "sheet.xlsx": (b"", "must end in"),
}


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(tiny())


@pytest.fixture
def load(tokenizer):
    def prompts(*paths, **settings):
        found = Prompts(DataConfig(train_files=list(map(str, paths)), **settings), tokenizer, "train")
        return [found[index] for index in range(len(found))]

    return prompts


def ids(prompts):
    return [prompt.ids.tolist() for prompt in prompts]


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert [{"prompt": prompt.content, "answer": prompt.ground_truth} for prompt in load(tmp_path / name)] == ROWS


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_row(load, tmp_path, name):
    (tmp_path / name).write_bytes(BAD[name][0])
    with pytest.raises(InputError, match=f"{name}.*{BAD[name][1]}"):
        load(tmp_path / name)


def test_a_missing_file_is_named_with_its_key(load, tmp_path):
    with pytest.raises(InputError, match=r"data\.train_files: .*none\.parquet does not exist"):
        load(tmp_path / "none.parquet")


def test_an_oversized_row_is_refused(load, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_ROW_BYTES", 2**20)
    with pytest.raises(InputError, match="line 1: a row may have at most 1 MiB"):
        load(write_rows(tmp_path / "big.jsonl", [{"prompt": "a", "x": "y" * 2**20}]))


@pytest.mark.parametrize("name", ["big.json", "big.json.gz"])
def test_an_oversized_array_is_refused_unread(load, tmp_path, monkeypatch, name):
    monkeypatch.setattr(text_files, "MAX_JSON_BYTES", 2**22)
    data = json.dumps([{"prompt": "a" * 1000}] * 5000).encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    tracemalloc.start()
    with pytest.raises(InputError, match="is a JSON array of over"):
        load(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_of_a_huge_row_only_the_ends_are_tokenised(load, tmp_path, tokenizer, monkeypatch):
    text = "".join(f"today {number} " for number in range(20_000))
    rows = [{"prompt": text, "messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "A"}]}]
    path = write_rows(tmp_path / "p.jsonl", [*rows, {"prompt": "a", "messages": rows[0]["messages"][1:] * 2}])
    (whole,) = tokenizer.encode([text], [False])
    lengths = []
    encode = type(tokenizer.backend).__call__

    def measured(backend, texts, **options):
        lengths.extend(map(len, [texts] if isinstance(texts, str) else texts))
        return encode(backend, texts, **options)

    monkeypatch.setattr(type(tokenizer.backend), "__call__", measured)
    assert len(load(path, filter_overlong_prompts=True)) == 1
    for side, expected in {"left": whole[-512:], "right": whole[:512], "middle": whole[:256] + whole[-256:]}.items():
        assert ids(load(path, truncation=side))[0] == expected
    with pytest.raises(InputError, match=r"line 1: it has over \d+ tokens"):
        load(path)
    example = Examples(SftDataConfig(train_files=path, truncation="left"), tokenizer, "train")[0]
    assert tokenizer.decode(example.ids[example.mask].tolist(), True) == "A</s>"
    assert max(lengths) < 20_000


def test_a_missing_value_is_no_ground_truth_and_hides_none(load, tmp_path):
    nan = float("nan")
    cells = [
        ({"answer": nan}, None),
        ({"ground_truth": "", "answer": "4"}, "4"),
        ({"ground_truth": " ", "answer": nan, "solution": 0}, 0),
        ({"ground_truth": "NaN", "answer": 4}, 4),
        ({"reward_model": {"ground_truth": nan}, "answer": 4}, 4),
        ({"reward_model": {"ground_truth": []}, "answer": 4}, 4),
        ({"reward_model": '{"ground_truth": []}'}, []),
        ({"reward_model": nan, "extra_info": nan, "images": nan, "tools": nan, "data_source": nan, "answer": 4}, 4),
    ]
    prompts = load(write_rows(tmp_path / "p.jsonl", [{"prompt": "a"} | row for row, _ in cells]))
    assert [prompt.ground_truth for prompt in prompts] == [truth for _, truth in cells]
    assert {prompt.data_source for prompt in prompts} == {"default"}
    assert load(write_rows(tmp_path / "p.jsonl", [{"prompt": "a", "x": nan}]), answer_key="x")[0].ground_truth is None


def test_lines_that_a_quote_joins_are_named_only_if_each_could_be_a_row(load, tmp_path, messages):
    (tmp_path / "code.tsv").write_text('prompt\tanswer\n"def f():\n\treturn 1"\t1\n')
    (tmp_path / "prose.csv").write_text('prompt,answer\n"Well, then\nwhat?",1\n')
    assert len(load(tmp_path / "code.tsv", tmp_path / "prose.csv")) == 2
    assert "quote" not in messages.text.replace(str(tmp_path), "")
    (tmp_path / "stray.csv").write_text('prompt,answer\n"a,1\nb is 5",2\n')
    load(tmp_path / "stray.csv")
    assert "stray.csv, line 2: a quote joins the lines up to 3" in messages.text


def test_columnar_nulls_never_reach_the_prompt_and_schemas_may_differ(load, tmp_path):
    rows = [
        row | {"tools": [{"parameters": {name: {"type": "string"}}}]}
        for row, name in zip(toy_rows(2), "ab", strict=True)
    ]
    table = pa.Table.from_pylist(rows).replace_schema_metadata(
        {"huggingface": '{"info": {"features": {"_type": "New"}}}'}
    )
    pq.write_table(table, tmp_path / "a.parquet")
    other = write_rows(tmp_path / "b.jsonl", [row | {"reward_model": {"ground_truth": "x"}} for row in rows])
    found = load(tmp_path / "a.parquet", other)
    assert ids(found[:2]) == ids(found[2:])
    assert [prompt.ground_truth for prompt in found] == [0, 1, "x", "x"]


def test_chats_survive_pandas_csv_and_a_saved_dataset(load, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list(toy_rows(3))
    datasets.DatasetDict({"test": rows.select([0]), "train": rows}).save_to_disk(tmp_path / "set")
    pytest.importorskip("pandas").DataFrame(toy_rows(3)).to_csv(tmp_path / "rows.csv")
    expected = load(write_rows(tmp_path / "rows.jsonl", toy_rows(3)))
    for found in (load(tmp_path / "set"), load(tmp_path / "rows.csv")):
        assert ids(found) == ids(expected)
        assert [(p.ground_truth, p.extra_info) for p in found] == [(i, {"index": i}) for i in range(3)]


def test_every_kind_of_prompt_has_exactly_one_bos(load, tmp_path, tokenizer):
    path = write_rows(tmp_path / "p.jsonl", [toy_rows(1)[0], {"prompt": "Say 0"}, {"prompt": "<s>Say 0"}])
    chat, raw, marked = ids(load(path))
    assert [(found[0], found.count(BOS)) for found in (chat, raw, marked)] == [(BOS, 1)] * 3
    assert raw == marked
    assert ids(load(path, plain_prompts="user"))[1] == chat
    assert tokenizer.stop_ids == (EOS, STOP)


def test_long_prompts_are_dropped_or_cut_and_the_exact_fit_is_kept(load, tmp_path, tokenizer, messages):
    path = write_rows(tmp_path / "p.jsonl", [{"prompt": "1234"}, {"prompt": "12345678"}])
    assert len(load(path, max_prompt_length=5, filter_overlong_prompts=True)) == 1
    assert "dropped 1 rows" in messages.text
    cut = [load(path, max_prompt_length=5, truncation=side)[1] for side in ("left", "right", "middle")]
    assert [tokenizer.decode(found, special_tokens=True) for found in ids(cut)] == ["45678", "<s>1234", "<s>1678"]


def test_rows_are_not_held_as_python_objects(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(store, "IN_MEMORY_BYTES", 2**16)
    config = DataConfig(train_files=write_rows(tmp_path / "p.jsonl", [{"prompt": f"row {i}"} for i in range(10000)]))
    tracemalloc.start()
    prompts = Prompts(config, tokenizer, "train")
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 50 * len(prompts)
    assert prompts[9999].content == "row 9999"


def test_each_epoch_has_its_own_order_and_drops_its_tail():
    order, position, taken = Order(7, seed=1, shuffle=True), Position(), []
    for _ in range(4):
        rows, position = order.take(position, 3)
        taken += rows
    assert position == Position(1, 6)
    assert len(set(taken[:6])) == len(set(taken[6:])) == 6
    assert taken[:6] != taken[6:]


def test_spaces_after_separators_worded_headers_and_capital_roles_read_like_clean_ones(tmp_path):
    (tmp_path / "typed.csv").write_text(
        "Prompt, Data Source, Answer\n\"[{'role': 'User ', 'content': 'a'}]\", toy , \"1,5\"\n"
    )
    found = Prompts(DataConfig(train_files=str(tmp_path / "typed.csv")), Tokenizer(tiny()), "train")[0]
    assert (found.content, found.data_source, found.ground_truth) == ([{"role": "user", "content": "a"}], "toy", "1,5")
