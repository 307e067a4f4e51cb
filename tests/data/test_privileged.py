"""What the privileged teacher is shown, and what it is refused for."""

import re

import pytest
import torch
from helpers import DEVICE, generate, plain_policy, random_prompts, text_medium, write_jsonl, write_model
from torch.utils._python_dispatch import TorchDispatchMode

from mmcot_ds import InputError, load_config
from mmcot_ds.data.privileged import privileged_turns
from mmcot_ds.data.rows import Row
from mmcot_ds.experience.routing import route
from mmcot_ds.kernels import vocabulary
from mmcot_ds.learner.scoring import Scorer
from mmcot_ds.rewards.manager import Verdict
from mmcot_ds.run.job import prepare_job


def shown(template, prompt="1+1", **columns):
    return ["".join(turn.parts) for turn in privileged_turns(template, Row("d", prompt, columns), {})]


@pytest.mark.parametrize(
    ("template", "columns", "expected"),
    [
        (None, {"answer": 0}, "1+1 (Hint: the answer is 0.)"),
        (None, {"answer": 2, "privileged_context": "Add."}, "1+1\n\nAdd."),
        (None, {"answer": 2, "privileged_context": " "}, "1+1 (Hint: the answer is 2.)"),
        (r"\boxed{{{answer}}} {prompt}", {"answer": "{prompt}"}, r"\boxed{{prompt}} 1+1"),
        ("{prompt} {extra.steps} {Final Answer}", {"extra": {"steps": ["é"]}, "Final Answer": 2}, '1+1 ["é"] 2'),
    ],
)
def test_templates(template, columns, expected):
    assert shown(template, **columns) == [expected]


def test_the_context_joins_the_last_user_turn_and_leaves_the_row_alone():
    turns = [{"role": role, "content": str(i)} for i, role in enumerate(["user", "assistant", "user", "assistant"])]
    assert shown("{prompt}={answer}", turns, answer=9) == ["0", "1", "2=9", "3"]
    assert turns[2]["content"] == "2"


def test_feedback_that_is_missing_or_too_long_gives_no_prompt_rather_than_a_cut_one(configure, tmp_path):
    settings = {"teacher__template": "{prompt} {feedback}", "rollout__max_text_tokens": 4096 - 40}
    data = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "1+1"}])
    split = prepare_job(configure(objective="hybrid", data__train=data, **settings), DEVICE).train
    assert len(split.privileged_prompt(0, {"feedback": "1" * 32}).ids) == 40
    assert split.privileged_prompt(0, {"feedback": "1" * 33}) is None
    assert split.privileged_prompt(0, {"feedback": None}) is None


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (None, {}, "line 2: there is nothing to show the privileged teacher"),
        (None, {"answer": None}, "line 2: there is nothing to show the privileged teacher"),
        ("{prompt} {anser}", {}, "the column 'anser', which is missing. Did you mean 'answer'"),
        ("{prompt} {answer.x}", {}, "line 1: teacher.template names the column 'answer.x', which is missing"),
        ("{prompt} {answer}", {"answer": ""}, "line 2: 'answer' is empty"),
        ("{prompt} {answer}", {"answer": "1" * 5000}, "line 2, with the teacher's context: the prompt has 5006 tokens"),
        ("{prompt} {feedback}", {"feedback": "a"}, "line 2: {feedback} in teacher.template is reserved"),
        (None, {"prompt": [{"role": "system", "content": "a"}], "answer": 1}, "line 2: the prompt has no user turn"),
    ],
)  # fmt: skip
def test_a_teacher_with_nothing_to_see_is_refused_before_weights_load(configure, tmp_path, template, row, message):
    data = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "1", "answer": 1}, {"prompt": "2"} | row])
    with pytest.raises(InputError, match=re.escape(message)):
        prepare_job(configure(objective="hybrid", data__train=data, teacher__template=template), DEVICE)


def test_a_sample_whose_judge_failed_is_not_ranked_below_its_group(assets):
    """Its other rewards alone would make it look wrong. Where the first applies to none, they rank the group."""
    group = generate(plain_policy(assets / "llama")[0], random_prompts(3))
    failed = [Verdict("", {}, 1.5, "correct"), Verdict("", {}, 0.5, "no_verdict"), Verdict("", {}, 1.5, "correct")]
    other_task = [Verdict("", {}, reward, "no_verdict") for reward in (0, 1, 2)]
    config = load_config(None, {"grpo.scale_by_std": False})
    outcomes = route([group, group], [failed, other_task], config, text_medium()).outcomes
    assert [outcome.advantage for outcome in outcomes] == [0, None, 0, -1, 0, 1]


class Widest(TorchDispatchMode):
    """The most rows of any tensor that is as wide as the vocabulary."""

    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if isinstance(out, torch.Tensor) and 301 in out.shape and 40 not in out.shape:  # the head itself is 301 x 40
            self.rows = max(self.rows, out.numel() // 301)
        return out


@pytest.mark.parametrize(
    "opd", [{"divergence": name} for name in ("reverse_kl", "forward_kl", "jsd", "sampled_reverse_kl")] + [{"top_k": 9}]
)
def test_no_divergence_holds_tokens_times_vocabulary_and_chunks_change_nothing(tmp_path, monkeypatch, opd):
    (student, _), (teacher, _) = (
        plain_policy(write_model(tmp_path / f"{i}", "llama", i, vocab_size=301)) for i in (0, 1)
    )
    trajectories = generate(student, random_prompts(5, 9), samples=6, stop_tokens=[])
    scorer, found = Scorer(text_medium(301), load_config(None, {"opd": opd}), DEVICE), {}
    for rows in (32, 1024):
        monkeypatch.setitem(vocabulary.CHUNK_ROWS, DEVICE.type, rows)
        with Widest() as widest:
            losses = scorer.score(student, trajectories, scorer.teacher_outputs(teacher, trajectories[:7]))[
                "text"
            ].distillation
            found[widest] = losses, *torch.autograd.grad(losses.sum(), student.model.norm.weight)
    (small, large), (chunked, whole) = found, found.values()
    assert (small.rows, large.rows >= 12 * 14) == (32, True)
    assert (chunked[0] != 0).tolist() == [True] * 7 * 14 + [False] * 5 * 14
    torch.testing.assert_close(chunked, whole, rtol=1e-4, atol=1e-5)
