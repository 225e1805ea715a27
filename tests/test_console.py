"""What a person sees: the table, live progress, samples, warnings and the summary."""

import contextlib
import fcntl
import io
import logging
import os
import pty
import re
import resource
import shlex
import struct
import termios
import threading
import time

import pytest

from support.models import tiny
from support.runs import column, fine_tune, parse_steps, read_rows, toy_settings, train, write_rows
from verl_like.commands import model_merger, plot
from verl_like.config import load_config
from verl_like.config.sft import load_sft_config
from verl_like.tracking import table, text
from verl_like.tracking.console import Console
from verl_like.tracking.pace import Pace
from verl_like.tracking.stores import File
from verl_like.tracking.summary import Summary
from verl_like.tracking.timings import Timings
from verl_like.tracking.tracker import Ending, Generation
from verl_like.tracking.trackers import Trackers
from verl_like.trainer.ppo_job import PpoJob
from verl_like.trainer.run import run
from verl_like.trainer.sft import SftJob

HOSTILE = "\x1b[2J\x1b]0;title\x07\rover\x9b1m\u202e\nstep:99 - critic/score/mean:1"


class Terminal:
    """A real pseudo-terminal as stdout, as stderr and as the package's log."""

    def __init__(self, columns=80):
        self._reading, writing = pty.openpty()
        fcntl.ioctl(writing, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
        self._stream = os.fdopen(writing, "w", buffering=1, encoding="utf-8")
        self._received = bytearray()
        self._reader = threading.Thread(target=self._read)

    def __enter__(self):
        self._reader.start()
        log, handler = logging.getLogger("verl_like"), logging.StreamHandler(self._stream)
        self._stack = contextlib.ExitStack()
        self._stack.callback(log.setLevel, log.level)
        self._stack.callback(log.removeHandler, handler)
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        self._stack.enter_context(contextlib.redirect_stdout(self._stream))
        self._stack.enter_context(contextlib.redirect_stderr(self._stream))
        return self

    def __exit__(self, *exception):
        self._stack.close()
        self._stream.close()
        self._reader.join()
        os.close(self._reading)

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._reading, 4096):
                self._received += data

    @property
    def raw(self):
        return self._received.decode(errors="replace")

    def wait_for(self, wanted):
        deadline = time.monotonic() + 30
        while wanted not in self.raw:
            assert time.monotonic() < deadline, self.raw
            time.sleep(0.01)

    @property
    def screen(self):
        """The lines that remain once each carriage return has had its effect."""
        lines = []
        for written in self.raw.split("\n"):
            line = ""
            for stroke in written.split("\r"):
                line = stroke + line[len(stroke) :]
            lines.append(line.rstrip())
        return lines

    def table(self):
        header = next(line.split() for line in self.screen if line.startswith(" step "))
        rows = [line.split() for line in self.screen if re.match(r" {4}\d ", line)]
        return [dict(zip(header, row, strict=True)) for row in rows]


def test_a_terminal_gets_a_table_samples_and_a_summary_whose_commands_work(pool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = {
        "data.train_files": write_rows(tmp_path / "own.jsonl", [{"prompt": HOSTILE, "data_source": HOSTILE}] * 4),
        "data.val_files": str(tmp_path / "own.jsonl"),
        "data.max_prompt_length": 80,
        "trainer": {"val_before_train": True, "test_freq": 2, "save_freq": 2, "log_val_generations": 1},
        "trainer.default_local_dir": "my run",
    }
    ranks = pool(1)
    with Terminal() as terminal:
        assert run(load_config(toy_settings(tmp_path, changes)), PpoJob, ranks) == 0

    logged = [row["data"] for row in read_rows("my run/metrics.jsonl")]  # the table leaves most metrics out
    rows = terminal.table()
    assert list(rows[0]) == ["step", "reward", "val", "length", "entropy", "KL", "grad", "sec", "tok/s", "left"]
    assert [row["step"] for row in rows] == ["0", "1", "2"]
    for title, name in {"reward": "critic/score/mean", "entropy": "actor/entropy", "grad": "actor/grad_norm"}.items():
        assert float(rows[2][title]) == pytest.approx(logged[2][name], rel=0.01)
    assert [row["val"] == "-" for row in rows] == [False, True, False]
    assert rows[2]["left"] == "0s"

    assert {"A sample of step 1:", "Validation sample 1 of 1, at step 2:"} <= set(terminal.screen)
    assert "    prompt | \\x1b[2J\\x1b]0;title\\x07\\rover\\x9b1m\\u202e" in terminal.screen
    assert not re.search("[\x07\x1b\x9b\u202e]", terminal.raw)
    assert not any(line.startswith("step:") for line in terminal.screen)

    assert any(line.startswith("Finished at step 2 of 2") for line in terminal.screen)
    commands = [shlex.split(line)[2:] for line in terminal.screen if line.startswith("  python -m ")]
    assert [command[0] for command in commands] == ["trainer.model_merger", "trainer.evaluate", "trainer.plot"]
    model_merger.main(commands[0][1:])
    assert (tmp_path / "my run/model_step_2/model.safetensors").exists()
    assert commands[1][1:] == ["my run/global_step_2"]
    assert list(plot.read_curves(tmp_path / commands[2][1])["critic/score/mean"]) == [1, 2]


def test_fine_tuning_gets_its_own_table_and_the_same_lines_in_a_pipe(pool, tmp_path):
    rows = write_rows(tmp_path / "pairs.jsonl", [{"question": f"{i}+1", "answer": str(i + 1)} for i in range(4)])
    settings = {
        "model.path": str(tiny()),
        "data": {"train_files": rows, "val_files": rows, "train_batch_size": 2},
        "trainer": {"device": "cpu", "total_epochs": 1, "default_local_dir": str(tmp_path / "run")},
    }
    ranks = pool(1)
    with Terminal() as terminal:
        assert run(load_sft_config(settings), SftJob, ranks) == 0
    assert list(terminal.table()[0]) == ["step", "loss", "val", "lr", "grad", "sec", "tok/s", "left"]
    assert (
        f"The model is in {tmp_path}/run/global_step_2/actor/huggingface, in Hugging Face's format." in terminal.screen
    )
    piped = fine_tune(ranks, settings | {"trainer.resume_mode": "disable"})
    assert [float(row["loss"]) for row in terminal.table()] == pytest.approx(column(piped, "train/loss"), rel=0.01)


def test_live_progress_fits_the_terminal_and_leaves_no_trace():
    with Terminal(columns=60) as terminal:
        console = Console(0, 1000)
        terminal.wait_for("starting the workers")
        console.log(1, {"timing_s/step": 60.0})
        timed = Timings(console.show_activity)
        with timed("gen"):
            timed.report(32, 128)
            terminal.wait_for("step 2/1000  generating [####............] 32/128")
            logging.getLogger("verl_like.test").warning("Short.")
        with timed("update_actor"):
            terminal.wait_for("16h38m left")
        console.close(failed=False)
    assert terminal.screen == ["step:1 - timing_s/step:60", "Short.", ""]
    assert max(map(len, re.split("[\r\n]", terminal.raw))) < 60


def test_a_pipe_gets_the_step_lines_and_no_text_can_pass_for_one(capsys, tmp_path):
    console = Console(0, 1)
    console.offer_sample(1, Generation("not", "shown", 1.0))
    console.log(1, {"a": 0.123456789, "b/c": 2})
    assert capsys.readouterr() == ("step:1 - a:0.12345679 - b/c:2\n", "")
    console.log_generations(1, [Generation(HOSTILE, "half a pair: \ud800" + "x" * 10**6, None)])
    console.log(1, {"a": 1})
    output = capsys.readouterr().out
    assert "half a pair: \\ud800" in output
    assert len(output) < 1000
    (tmp_path / "log").write_text(output)
    assert (parse_steps(output), plot.read_curves(tmp_path / "log")) == ({1: {"a": 1}}, {"a": {1: 1}})


def test_a_console_without_unicode_still_shows_a_sample():
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as output:
        Console(0, 1).log_generations(1, [Generation("π", "3", 0.0)])
    assert b"prompt | \\u03c0" in output.buffer.getvalue()


def test_a_row_fits_eighty_columns():
    names = [pattern.replace("*", "1") for column in table.REINFORCEMENT for pattern in column.patterns]
    for value in (0, 1e-12, 0.00123, -0.5, -123.456, 1234567, 1e30, float("nan"), float("inf")):
        assert len(table.row(99999, dict.fromkeys(names, value), 10**7)) <= 80
        assert float(text.number(value)) == pytest.approx(value, rel=0.2, nan_ok=True)


def test_the_time_left_counts_only_the_steps_of_this_start():
    pace = Pace(first_step=90, total_steps=100)
    assert pace.seconds_left() is None
    pace.note_step(91, 1000)
    pace.note_step(92, 3000)
    assert pace.seconds_left() == pytest.approx(8 * 2000, rel=0.01)


def test_the_summary_compares_the_start_with_the_end_and_says_when_nothing_was_saved():
    summary = Summary(0, 10, None)
    for step in range(1, 11):
        summary.add(step, {"critic/score/mean": step / 10, "val-core/toy/acc/mean@1": {1: 0.1, 7: 0.9}.get(step, 0.5)})
    assert summary.text(Ending(10, interrupted=False, checkpoint=None)).splitlines()[1:] == [
        "  reward: 0.150 -> 0.950 (means of the first and the last 2 steps)",
        "  val-core/toy/acc/mean@1: 0.100 at step 1 -> 0.500 at step 10 (best: 0.900 at step 7)",
        "The model was not saved. To keep it next time, set trainer.save_freq.",
    ]


def test_a_full_disk_costs_a_tracker_its_logs_and_nothing_else(pool, tmp_path, messages):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").symlink_to("/dev/full")
    assert list(train(pool(1), toy_settings(tmp_path, {"trainer.logger": ["file", "console"]}))) == [1, 2]
    assert messages.text.count("trainer.logger: file failed (OSError: [Errno 28] No space left on device)") == 1


def test_any_tracker_may_fail_at_any_time(tmp_path, monkeypatch, messages):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("TENSORBOARD_DIR", str(tmp_path / "a file/board"))
    config = load_config(toy_settings(tmp_path, {"trainer.logger": ["console", "tensorboard", "file"]}))
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        trackers = Trackers.start(config, tmp_path, "id", 0, 1)
        trackers.log(1, {"a": 1})
        trackers.close(failed=False)
    assert re.findall(r"trainer.logger: (\w+) failed", messages.text) == ["tensorboard", "console"]
    assert read_rows(tmp_path / "metrics.jsonl") == [{"step": 1, "data": {"a": 1}}]


def test_a_line_that_was_half_written_does_not_spoil_the_next(tmp_path):
    file = File(tmp_path / "metrics.jsonl")
    file.log(1, {"a": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            file.log(2, {"a": 2})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    file.log(3, {"a": 3})
    assert [row["step"] for row in read_rows(tmp_path / "metrics.jsonl")] == [1, 3]
