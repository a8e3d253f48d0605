"""Next-token prediction, a phase that changes the objective, and a mix of mask rates."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForMaskedLM, AutoTokenizer

from pretrain.errors import InputError
from pretrain.models.architectures.registry import ARCHITECTURES
from pretrain.models.encoder import EncoderOptions, attach_encoder, hidden_states
from pretrain.training.plan import plan_run
from support.model_types import tiny_model
from support.workspace import MODERNBERT, assert_refused, read_metrics, read_weights

CLM = "objective.name=clm"
THEN_MLM = "phases=[{start_step: 3, objective: {name: mlm}}]"
MIX = "objective.mask_mix=[{mask_prob: 0.1, share: 0.8}, {mask_prob: 0.5, share: 0.2}]"


def next_token_log_likelihoods(export, lines):
    """For each line and its token count. The model is called as its card says."""
    model = AutoModelForMaskedLM.from_pretrained(export)
    tokenizer, results = AutoTokenizer.from_pretrained(export), []
    blocks = re.findall(r"```python\n(.*?)```", (export / "README.md").read_text(), re.DOTALL)
    for line in lines:
        names = {"model": model, "input_ids": torch.tensor([tokenizer(line).input_ids])}
        exec(blocks[1] if blocks[1:] else "logits = model(input_ids).logits", names)
        ids = names["input_ids"][0]
        loss = F.cross_entropy(names["logits"][0, :-1], ids[1:], reduction="sum")
        results.append((-loss.item(), len(ids) - 1))
    return results


@pytest.mark.parametrize(
    "model_type", [name for name, each in ARCHITECTURES.items() if each.can_be_causal]
)
def test_each_causal_type_has_the_states_of_transformers(device, model_type):
    model = tiny_model(model_type, is_causal=True).to(device)
    ids, length = torch.arange(5, 29, device=device).view(2, 12), 3  # It fits in any window.
    expected = model.base_model(input_ids=ids[:, :length]).last_hidden_state
    attach_encoder(model, EncoderOptions())
    torch.testing.assert_close(hidden_states(model, {"input_ids": ids})[:, :length], expected)


def test_causal_attention_is_refused_where_transformers_would_ignore_it():
    model = tiny_model("bert", is_causal=True)
    attach_encoder(model, EncoderOptions())
    model.bert.encoder.layer[0].register_forward_hook(lambda *_: None)
    with pytest.raises(InputError, match="causal attention needs the fast path"):
        hidden_states(model, {"input_ids": torch.tensor([[5, 6, 7]])})


@pytest.mark.parametrize("model", [[], MODERNBERT], ids=["bert", "modernbert"])
def test_a_causal_export_has_the_logged_loss_and_probe_score_in_transformers(workspace, model):
    lines = (workspace.root / "eval.txt").read_text().splitlines()
    pairs = [(line, " ".join(reversed(line.split())) + " ba") for line in lines]
    pairs = [pair[:: 1 if n % 3 else -1] for n, pair in enumerate(pairs)]
    records = (json.dumps({"sentence_good": good, "sentence_bad": bad}) for good, bad in pairs)
    path = workspace.write("minimal.jsonl", "\n".join(records))
    probe = f"probes.grammar={{kind: minimal_pairs, test: {path}}}"
    out = workspace.train("out", CLM, workspace.with_eval, probe, *model)
    logged = read_metrics(out)[-1]

    sums, counts = zip(*next_token_log_likelihoods(out / "export", lines), strict=True)
    assert logged["eval/count/clm"] == sum(counts)
    assert logged["eval/loss"] == pytest.approx(-sum(sums) / sum(counts), rel=1e-5)
    good, bad = (next_token_log_likelihoods(out / "export", s) for s in zip(*pairs, strict=True))
    wins = sum(one > other for one, other in zip(good, bad, strict=True))
    assert logged["probe/grammar/accuracy"] == pytest.approx(wins / len(pairs))

    continued = workspace.train("continued", f"model.init_from={out / 'export'}", *model)
    assert "is_causal" not in (continued / "export/config.json").read_text()


def test_a_phase_turns_clm_into_mlm(workspace):
    options = [CLM, THEN_MLM, workspace.with_eval, "execution={eval_every: 1, keep_best: auto}"]
    out = workspace.train("out", *options, "train.steps=2")
    assert json.loads((out / "export/config.json").read_text())["is_causal"]
    # Plain SGD has no state, so a new masked run from the causal weights takes the same step 3.
    skipping = "phases=[{start_step: 1, skip_batches: 2}]"
    start = f"model.init_from={out / 'export'}"
    plain = workspace.train("plain", start, skipping, workspace.with_eval, "train.steps=1")

    workspace.train("out", *options, "train.steps=3")
    torch.testing.assert_close(read_weights(out / "export"), read_weights(plain / "export"))
    *causal, masked = read_metrics(out)
    assert masked.keys() - {"mask_prob"} == read_metrics(plain)[-1].keys()
    assert masked["eval/loss"] == pytest.approx(read_metrics(plain)[-1]["eval/loss"], rel=1e-6)
    assert not any("mlm" in name or "masked" in name for row in causal for name in row)
    for model, row in (("export", masked), ("checkpoints/step-00000002", causal[-1])):
        evaluated = json.loads(workspace.run("evaluate", *options, out / model).stdout)
        assert evaluated["eval/loss"] == pytest.approx(row["eval/loss"], rel=1e-6)
    for folder in ("export", "best"):
        assert "is_causal" not in (out / folder / "config.json").read_text()
    assert "`clm, then mlm`" in (out / "export/README.md").read_text()


def test_the_jump_at_the_switch_is_no_spike_and_ends_nothing(workspace):
    """The next token is certain, and the masked ones are new to the model."""
    text = workspace.write("same.txt", "ba be bi bo bu da de di do du\n" * 20)
    result = workspace.run(
        "train",
        *(CLM, f"data={{train: {text}, eval: {text}}}", "optimizer={name: adamw, lr: 0.03}"),
        "phases=[{start_step: 31, objective: {name: mlm}, optimizer: {lr: 1e-9}}]",
        "train={steps: 40, batch_size: 3}",
        "train.early_stopping={metric: eval/loss/mlm, every: 4, patience: 1, min_improvement: 9}",
        "execution.keep_best=auto",
    )
    rows = read_metrics(workspace.root / "out")
    assert rows[32]["eval/loss"] > 1.5 * rows[28]["eval/loss"] + 1
    assert (result.status, result.stderr, rows[-1]["step"]) == (0, "", 36)
    assert "is_causal" not in (workspace.root / "out/best/config.json").read_text()


def test_the_keys_of_a_recipe_apply_to_the_masked_phase_or_yield_to_a_mix(workspace):
    recipe = "objective={mask_prob: 0.4, eval_mask_prob: 0.2}"
    plan = plan_run(workspace.config(recipe, CLM, THEN_MLM, "train.steps=3"))
    assert plan.step(3).scheduled == {"name": "mlm", "mask_prob": 0.4}
    assert workspace.config(recipe, MIX).objective.held_out_values()["mask_prob"] == 0.2
    assert workspace.config(MIX).objective.held_out_values()["mask_prob"] == 0.1
    assert workspace.config(MIX, recipe).objective.mask_mix is None


@pytest.mark.parametrize(("batch_size", "counts"), [(10, {2}), (7, {1, 2})])
def test_each_batch_has_the_shares_and_each_row_its_rate(workspace, batch_size, counts):
    corpora = {
        name: {"files": f"{workspace.root}/{name}.txt", "weight": weight}
        for name, weight in (("train", 4), ("documents", 1))
    }
    plan = plan_run(
        workspace.config(MIX, f"data.train={corpora}", f"train.batch_size={batch_size}")
    )
    objective, heads, corpus_and_head = plan.inputs.build_objective(), [], set()
    for step in map(plan.step, range(1, 101)):
        inputs = objective.make_batch(step.rows(draws := step.draws())).inputs
        heads.append(inputs["head_id"])
        corpus_and_head |= set(zip(draws.indices < 40, heads[-1].tolist(), strict=True))
        rates = torch.tensor([0.1, 0.5], dtype=torch.float64)[heads[-1]]
        quotas = (rates * (inputs["attention_mask"].sum(dim=1) - 2)).round().clamp(min=1)
        assert (inputs["labels"] != -100).sum(dim=1).tolist() == quotas.tolist()
    assert {int(each.sum()) for each in heads} == counts
    assert torch.cat(heads).double().mean() == pytest.approx(0.2, abs=0.02)
    assert len(corpus_and_head) == 4  # The corpora have the same shares, and take other turns.


def test_a_mix_exports_and_evaluates_its_first_head_and_saves_both(workspace):
    out = workspace.train("out", MIX, workspace.with_eval)
    last = read_metrics(out)[-1]
    assert last["loss"] == pytest.approx(0.8 * last["loss/mlm"] + 0.2 * last["loss/mlm_2"])
    model, report = AutoModelForMaskedLM.from_pretrained(out / "export", output_loading_info=True)
    assert not any(report.values())
    plain = ["objective.mask_prob=0.1", workspace.with_eval, str(out / "export")]
    evaluated = json.loads(workspace.run("evaluate", *plain, name="plain").stdout)
    held_out = {name: value for name, value in last.items() if name.startswith("eval/")}
    assert evaluated == pytest.approx(held_out | {"step": 0}, rel=1e-6)

    second = load_file(next(out.glob("checkpoints/*2/objective.safetensors")))
    first = {f"mix_heads.mlm_2.cls.{name}": p for name, p in model.cls.named_parameters()}
    assert first.keys() - second.keys() == {"mix_heads.mlm_2.cls.predictions.decoder.weight"}
    assert not any(torch.equal(first[name], tensor) for name, tensor in second.items())


@pytest.mark.parametrize(
    ("options", "fragments"),
    [
        ([THEN_MLM.replace("mlm", "rtd")], ["phases.0.objective.name", "between mlm and clm"]),
        (["objective.name=rtd", THEN_MLM], ["phases.0.objective.name", "Remove this key"]),
        ([CLM, "model.architecture=deberta-v2"], ["objective.name", "causal", "modernbert"]),
        (
            [THEN_MLM.replace("mlm", "clm"), "model.architecture=albert"],
            ["phases.0.objective.name", "causal"],
        ),
        ([CLM, "objective.sentence_task=sop"], ["objective.sentence_task", "with clm"]),
        ([MIX, "objective.sentence_task=sop"], ["objective.sentence_task", "mask_mix"]),
        ([MIX, CLM], ["objective.mask_mix", "clm masks nothing"]),
        ([MIX.replace("0.8", "0.7")], ["objective.mask_mix", "add up to 0.9"]),
        ([MIX.replace("share", "rows", 1)], ["objective.mask_mix", "mask_prob, share"]),
        (
            [f"objective={{mask_prob: 0.3, mask_mix: {MIX.partition('=')[2]}}}"],
            ["objective.mask_prob", "Remove one"],
        ),
        (
            [MIX, "phases=[{start_step: 2, objective: {mask_prob: 0.3}}]"],
            ["phases.0.objective.mask_prob", "Remove one"],
        ),
    ],
)
def test_what_cannot_work_is_refused(workspace, options, fragments):
    assert_refused(workspace.run("train", *options), *fragments)
    assert not (workspace.root / "out/checkpoints").exists()
