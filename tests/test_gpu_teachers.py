"""Distillation on a GPU: the head's readout beside its Triton kernels, compiled and not, and whole runs."""

from types import SimpleNamespace

import pytest
import torch

from support.batches import relative_error
from support.distillation import LOSS, METRICS, WatchedRun, plain_step, settings_of, three_teachers
from verl_like.config.distillation import DistillationLossConfig
from verl_like.controller import ResourcePool
from verl_like.models.heads import LanguageHead, LogitRule
from verl_like.models.teacher_kl import OutputLayer, Run, TeacherKl

pytestmark = pytest.mark.gpu
VOCABULARY = 151_669
LOGITS = 151_936
GIB = 2**30


def random_layer(hidden):
    return (torch.randn(LOGITS, hidden, device="cuda") * 2 / hidden**0.5).bfloat16()


class Heads:
    """A student's and a teacher's of Qwen3's vocabulary."""

    def __init__(self, rows, mode, compiled):
        torch.manual_seed(0)
        self.hidden = torch.randn(rows, 1024, device="cuda").bfloat16().requires_grad_()
        self.weight = random_layer(1024).requires_grad_()
        self.labels = torch.randint(VOCABULARY, (rows,), device="cuda")
        self.states = torch.randn(rows, 4096, device="cuda").bfloat16()
        self.teacher = OutputLayer(random_layer(4096), None, LogitRule(VOCABULARY))
        config = DistillationLossConfig(loss_mode=mode, topk=64)
        self.readout = TeacherKl(self.states, [Run(0, rows, self.teacher)], config, compiled)

    def chunked(self, keep_logits=False):
        model = SimpleNamespace(get_output_embeddings=lambda: SimpleNamespace(weight=self.weight, bias=None))
        outputs = LanguageHead(LogitRule(VOCABULARY), 0.8, keep_logits)(model, self.hidden, self.labels, self.readout)
        return self._with_gradients(outputs["teacher_kl"], outputs["log_probs"])

    def whole(self, mode):
        student = ((self.hidden @ self.weight.T)[:, :VOCABULARY].float() / 0.8).log_softmax(1)
        teacher = (self.states @ self.teacher.weight.T)[:, :VOCABULARY].float().log_softmax(1)
        log_p, log_q = (student, teacher) if mode == "reverse_kl" else (teacher, student)
        if mode == "forward_kl_topk":
            log_p, ids = teacher.topk(64)
            log_q = student.gather(1, ids)
        kl = (log_p.exp() * (log_p - log_q)).sum(1)
        return self._with_gradients(kl, student.gather(1, self.labels[:, None])[:, 0])

    def _with_gradients(self, kl, log_probs):
        hidden, weight = torch.autograd.grad(kl.sum() + 0.01 * log_probs.sum(), (self.hidden, self.weight))
        return {"kl": kl.detach(), "hidden": hidden.float(), "weight": weight.float()}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("mode", ["forward_kl", "reverse_kl", "forward_kl_topk"])
def test_the_kl_in_chunks_equals_that_of_all_logits_and_takes_little_memory(mode, compiled):
    small = Heads(2000, mode, compiled)
    expected = small.whole(mode)
    for keep_logits in (False, True):
        found = small.chunked(keep_logits)
        errors = {name: relative_error(found, {name: expected[name]}) for name in expected}
        assert max(errors.values()) < 0.02, errors
    del small, expected, found

    rows = 16_384
    large = Heads(rows, mode, compiled)
    large.chunked()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    large.chunked()
    torch.cuda.synchronize()
    peak = (torch.cuda.max_memory_allocated() - before) / GIB
    print(f"{mode}, compiled={compiled}: {peak:.2f} GiB, errors {errors}")
    assert peak < rows * LOGITS * 2 / GIB  # the student's logits alone, in bfloat16


def test_runs_with_three_offloaded_teachers_are_near_the_plain_loop(cluster, tmp_path):
    on_gpu = {
        "trainer.device": "cuda",
        "A.actor.fsdp_config": {"dtype": "bfloat16", "param_offload": True},
        "A.actor.use_torch_compile": False,
        "A.rollout.enforce_eager": True,
        "distillation.fsdp_config.param_offload": True,
    }
    with ResourcePool("cuda", 1, 1) as pool:
        for mode in ("k2", "reverse_kl"):
            changes = on_gpu | three_teachers() | {f"{LOSS}.loss_mode": mode}
            run = WatchedRun(pool, settings_of(tmp_path / mode, changes))
            metrics, gradients = plain_step(run)
            error = relative_error(run.gradients, gradients)
            print(
                f"{mode}: loss {run.metrics[METRICS + 'loss']:.4f}, plain {metrics[METRICS + 'loss']:.4f}, {error=:.4f}"
            )
            assert run.metrics[METRICS + "loss"] == pytest.approx(metrics[METRICS + "loss"], rel=0.05)
            assert error < 0.05
