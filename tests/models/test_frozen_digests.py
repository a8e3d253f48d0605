"""A resume notices a change in any file that decides a frozen model's outputs."""

from pretrain.checkpoint.store import Checkpoints
from pretrain.files import file_digest, value_digest
from pretrain.training.inputs import load_inputs
from support.published import publish
from support.sentence_models import edit_json, publish_dense_model
from support.workspace import assert_refused

KEY = "objective.teacher"
DISTILL = "objective.name=support.distillation:Distill"


def test_digest_covers_the_tokenizer_and_the_modules(workspace):
    teacher = publish_dense_model(workspace.root / "teacher")
    config = workspace.config(DISTILL, f"{KEY}={teacher}")
    names = ["tokenizer.json", "modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors"]
    names += ["config_sentence_transformers.json", "sentence_bert_config.json"]
    digests = {load_inputs(config).model_digests[KEY]}
    for name in names:
        (teacher / name).write_bytes((teacher / name).read_bytes() + b" ")
        digests.add(load_inputs(config).model_digests[KEY])
    assert len(digests) == 1 + len(names)


def test_run_that_recorded_only_the_network_still_resumes(workspace):
    teacher = publish(workspace.root / "teacher")
    options = [DISTILL, f"{KEY}={teacher}"]
    checkpoint = Checkpoints(workspace.train("out", *options, "train.steps=1")).newest()
    edit_json(teacher / "tokenizer_config.json", do_lower_case=False)
    assert_refused(workspace.run("train", *options), KEY, "its content")
    older = value_digest([file_digest(teacher / n) for n in ("config.json", "model.safetensors")])
    stored = checkpoint.with_state(digests=checkpoint.state.digests | {KEY: older})
    assert load_inputs(workspace.config(*options), stored).model_digests[KEY] == older
