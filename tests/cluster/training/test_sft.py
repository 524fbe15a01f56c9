"""An end-to-end supervised run on Ray, side by side with TRL's SFTTrainer."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file

import marl
from tests import tiny

STEPS = 3
TEMPLATE = """\
{%- for message in messages %}<|im_start|>{{ message.role + '\\n' }}
{%- if message.role == 'assistant' %}{% generation %}{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{%- endgeneration %}{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"""
"""ChatML with JSON tool calls, and the markers by which TRL finds the assistant's tokens."""


def generate_rows():
    """Return multi-turn conversations with a tool call, three for each of two prompts."""
    rng = random.Random(0)

    def make_message(role):
        return {"role": role, "content": " ".join(rng.choices(["river", "mayor", "of", "1023"], k=rng.randint(1, 9)))}

    call = {"tool_calls": [{"type": "function", "function": {"name": "search", "arguments": {"query": "Belmar"}}}]}
    return [
        {"messages": [prompt, make_message("assistant") | call, make_message("tool"), make_message("assistant")]}
        for prompt in (make_message("user"), make_message("user"))
        for _ in range(3)
    ]


def train_with_trl(model_directory, rows, output_directory):
    """Return the loss of each step, which has all of `rows`, and the final weights."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    config = SFTConfig(
        output_directory,
        max_steps=STEPS,
        per_device_train_batch_size=len(rows),
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        assistant_only_loss=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
    )
    trainer = SFTTrainer(model_directory, args=config, train_dataset=Dataset.from_list(rows))
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history[:STEPS]], trainer.model.state_dict()


def test_resumed_run_matches_the_losses_and_weights_of_trl(ray_cluster, tmp_path, monkeypatch):
    pytest.importorskip("trl")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    model_directory = tiny.save_model(tmp_path / "model", template=TEMPLATE)
    rows = generate_rows()
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"model": model_directory, "dtype": "float32", "cluster": {"gpus": 0, "threads": 1}}
    overrides = {"data.train": path, "data.eval": path, "train.questions": 2, "train.lr": 1e-3, "eval.every": 1}
    first_run = marl.sft(settings, overrides, {"run.dir": tmp_path / "run"}, epochs=1, quiet=True)
    with pytest.raises(marl.UserError, match="is a supervised run"):
        marl.train(first_run.dir)
    result = marl.sft(first_run.dir, {"train.steps": STEPS}, quiet=True)

    expected_losses, expected_weights = train_with_trl(model_directory, rows, tmp_path / "trl")
    steps = [metrics for metrics in result.metrics if "loss" in metrics]
    assert [metrics["loss"] for metrics in steps] == pytest.approx(expected_losses, abs=1e-4)
    eval_losses = [metrics["eval/loss"] for metrics in result.metrics if "eval/loss" in metrics]
    assert eval_losses[:-1] == pytest.approx(expected_losses, abs=1e-4)
    assert result.after["eval/loss"] < result.before["eval/loss"]
    assert steps[0]["tokens/saved_by_tree"] > 0
    assert {path.stem for path in result.dir.glob("logs/*")} == {"driver", "learner-0"}
    for name, weight in load_file(marl.export(result.dir, tmp_path / "export") / "model.safetensors").items():
        torch.testing.assert_close(weight, expected_weights[name], atol=2e-4, rtol=0)
