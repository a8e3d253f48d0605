import shutil

import pytest
import torch
import transformers

from pretrain.data.sampler.order import evaluation_draws
from pretrain.distributed.group import SingleWorker
from pretrain.training.inputs import load_inputs
from pretrain.training.run import train
from support.reference import relative_error
from support.workspace import ELECTRA, assert_refused, read_weights

TABLE = "electra.embeddings.word_embeddings.weight"


def model_and_batch(workspace, *options):
    run_inputs = load_inputs(workspace.config(*ELECTRA, *options))
    model, examples = run_inputs.build_objective(), run_inputs.examples("train")
    return model, model.make_batch(examples.rows(evaluation_draws(0, len(examples), None)))


@pytest.mark.parametrize(
    ("embeddings", "reaches_generator", "starts_equal"),
    [("tied", True, True), ("untied", False, False), ("disentangled", False, True)],
)
def test_detection_gradient_reaches_the_generator_only_if_tied(
    workspace, embeddings, reaches_generator, starts_equal
):
    model, batch = model_and_batch(workspace, f"objective.embeddings={embeddings}")
    tables = [network.get_input_embeddings() for network in (model.discriminator, model.generator)]
    assert torch.equal(*(table(torch.arange(9)) for table in tables)) == starts_equal
    model(batch).summed_losses["rtd"].backward()
    assert tables[0].weight.grad.any()
    assert any(p.grad is not None for p in model.generator.parameters()) == reaches_generator


def test_disentangled_discriminator_follows_the_generator_and_exports_the_sum(workspace):
    options = [*ELECTRA, "objective.embeddings=disentangled"]
    model = train(workspace.source(*options), SingleWorker()).objective.eval()
    stock = transformers.AutoModelForPreTraining.from_pretrained(workspace.root / "out/export")
    input_ids = torch.arange(5, 25)[None]
    before = model.discriminator(input_ids).logits
    torch.testing.assert_close(stock(input_ids).logits, before)
    model.generator.get_input_embeddings().weight.data.neg_()
    assert not torch.allclose(model.discriminator(input_ids).logits, before)


def test_disallow_correct_never_samples_the_original(workspace):
    workspace.write("a.txt", "ba " * 400)
    for disallow, ratio in [("false", 0), ("true", 1)]:
        options = [workspace.data("a.txt"), f"objective.disallow_correct={disallow}"]
        model, batch = model_and_batch(workspace, *options)
        model.generator.generator_lm_head.bias.data[5] = 1e4
        assert model(batch).outputs["replaced"].sum() == ratio * batch.counts["mlm"]


def test_temperature_changes_the_samples_and_not_the_generators_loss(workspace):
    greedy_ratios, losses = [], []
    for temperature in (1e-4, 1):
        model, batch = model_and_batch(workspace, f"objective.temperature={temperature}")
        with torch.no_grad():
            outcome = model(batch)
        samples = outcome.outputs["corrupted_ids"][batch.inputs["labels"] != -100]
        greedy_ratios.append((samples == outcome.outputs["guesses"]).double().mean())
        losses.append(outcome.summed_losses["mlm"].item())
    assert greedy_ratios[0] == 1 > 0.2 > greedy_ratios[1]
    assert losses[0] == losses[1]


def test_generator_depth_scales_the_number_of_layers(workspace):
    model, _ = model_and_batch(
        workspace, "model.config.num_hidden_layers=6", "objective.generator_depth=0.5"
    )
    assert len(model.generator.electra.encoder.layer) == 3


def test_continues_from_a_generator_and_discriminator_published_separately(workspace):
    export = workspace.train("first", *ELECTRA) / "export"
    expected = read_weights(export)
    generator = shutil.move(export / "generator", workspace.root / "generator")
    options = [*ELECTRA, f"model.init_from={export}", "optimizer.lr=0"]
    assert "The generator is new" in workspace.run("train", *options, name="alone").stdout
    options.append(f"objective.generator_init_from={generator}")
    assert relative_error(read_weights(workspace.train("out", *options) / "export"), expected) == 0
    other = workspace.train("other", *ELECTRA, "model.config.embedding_size=4") / "export/generator"
    result = workspace.run(
        "prepare", "objective.embeddings=tied", *options, f"objective.generator_init_from={other}"
    )
    assert_refused(result, "the generator's embedding_size is 4")


def test_collapse_to_always_original_gives_a_warning(workspace):
    export = workspace.train("first", *ELECTRA) / "export"
    options = [*ELECTRA, workspace.with_eval, f"model.init_from={export}", "optimizer.lr=0"]
    for bias in (-9.0, 9.0):
        stock = transformers.AutoModelForPreTraining.from_pretrained(export)
        stock.discriminator_predictions.dense_prediction.weight.data = torch.zeros(1, 16)
        stock.discriminator_predictions.dense_prediction.bias.data = torch.tensor([bias])
        stock.save_pretrained(export)
        for command in ("train", "evaluate"):
            result = workspace.run(command, *options, name=str(bias))
            assert ('collapsed to "always original"' in result.stderr) == (bias < 0)
