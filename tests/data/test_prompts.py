"""A prompted row has the tokens that the export's tokenizer gives the string `prompt + text`."""

import json

import pytest
from transformers import AutoTokenizer

from pretrain.data.sampler.order import evaluation_draws
from pretrain.export.model import tokenizer_for_export
from pretrain.training.inputs import load_inputs
from support.custom_tokenizers import tokenizer_setting
from support.published_tokenizers import PUBLISHED
from support.workspace import CONTRASTIVE

TEXTS = [
    "ba des fu. mi",
    "Kilo  de\tfu, 12345",
    "(mi) 'so",
    "'s ba",
    "ﬁ café ① 東京 😀",
    "東京" * 40,
    "ba\n\nde  \n fu",
    "bas " + "de fus " * 40,
]
PROMPTS = ["ba: ", "ba de.", "so mi\n", "ba  "]


def rows_and_tokenizer(workspace, *options):
    inputs = load_inputs(workspace.config(*CONTRASTIVE, "data.max_length=24", *options))
    examples, folder = inputs.examples("train"), workspace.root / "exported"
    tokenizer_for_export(inputs.tokenizer, inputs.source.config, 1).save_pretrained(folder)
    rows = examples.rows(evaluation_draws(0, len(examples), None))
    unpadded = [
        [ids[real == 1].tolist() for ids, real in zip(r.input_ids, r.attention_mask, strict=True)]
        for r in (rows.anchors, rows.candidates)
    ]
    return *unpadded, AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    "kind",
    [
        "vocab.txt",
        "roberta",
        "unlike training",
        "bpe",
        "unigram",
        "xlm-roberta",
        "deberta-v3",
        "eurobert",
    ],
)
def test_rows_have_the_tokens_of_prompt_plus_text(workspace, kind):
    if kind in PUBLISHED:
        PUBLISHED[kind](workspace.root / "custom")
        source = f"tokenizer.source={workspace.root}/custom"
    else:
        source = tokenizer_setting(workspace, kind)
    records = (json.dumps({"anchor": text, "positive": text}) + "\n" for text in TEXTS)
    workspace.write("texts.jsonl", "".join(records))
    for anchor, candidate in zip(PROMPTS[::2], PROMPTS[1::2], strict=True):
        prompts = json.dumps({"anchor": anchor, "candidate": candidate})
        options = [source, f"objective={{prompts: {prompts}, anchor_max_length: 15}}"]
        *views, reference = rows_and_tokenizer(workspace, workspace.data("texts.jsonl"), *options)
        for rows, prompt, length in zip(views, (anchor, candidate), (15, 24), strict=True):
            joined = [prompt + text for text in TEXTS]
            assert rows == reference(joined, truncation=True, max_length=length).input_ids


def test_span_from_inside_a_document_follows_its_prompt_after_one_space(workspace):
    options = [tokenizer_setting(workspace, "roberta"), workspace.data("documents.txt")]
    anchors, _, reference = rows_and_tokenizer(
        workspace, *options, "objective.prompts.anchor='ba: '"
    )
    for text in reference.batch_decode(anchors, skip_special_tokens=True):
        assert text.startswith("ba: ")
        assert "  " not in text


def test_count_of_cut_texts_considers_prompts_and_the_anchors_limit(workspace):
    texts = ["ba " * count for count in range(1, 25)]
    records = ({"anchor": text, "positive": text, "negatives": [text]} for text in texts)
    workspace.write("texts.jsonl", "".join(json.dumps(record) + "\n" for record in records))
    options = [tokenizer_setting(workspace, "vocab.txt"), workspace.data("texts.jsonl")]
    options += ["objective={prompts: {anchor: 'de ', candidate: 'de fu '}, anchor_max_length: 15}"]
    *_, reference = rows_and_tokenizer(workspace, *options)
    cut_anchors = sum(len(reference("de " + text).input_ids) > 15 for text in texts)
    cut_candidates = 2 * sum(len(reference("de fu " + text).input_ids) > 24 for text in texts)
    inputs = load_inputs(workspace.config(*CONTRASTIVE, "data.max_length=24", *options))
    notes = inputs.examples("train").notes
    assert notes["texts cut to fit their rows"] == cut_anchors + cut_candidates
