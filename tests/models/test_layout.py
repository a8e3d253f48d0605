"""A batch's layout reaches attention on a device without being read from it.

Tensors on the meta device have no values, so any layout that they have came from the host.
"""

import pytest
import torch
from transformers import AutoModelForTokenClassification

from pretrain.api import Batch
from pretrain.models import encoder
from pretrain.models.layout import packed_layout, padded_layout
from support.model_types import tiny_model

META = torch.device("meta")


def uploaded(**inputs):
    return Batch({name: torch.tensor(rows) for name, rows in inputs.items()}, {}).to(META).inputs


@pytest.mark.parametrize(
    ("mask", "lengths", "are_whole"),
    [
        ([[1, 1, 1], [1, 1, 1]], [3, 3], True),
        ([[1, 0, 0], [0, 1, 1]], [1, 2], True),
        ([[1, 1, 1], [0, 0, 0]], [3], True),
        ([[1, 0, 1], [1, 1, 0]], [1, 1, 2], False),
        ([[0, 0, 0]], [], False),
    ],
)
def test_an_uploaded_mask_knows_its_sequences(mask, lengths, are_whole):
    layout = padded_layout(uploaded(anchor_attention_mask=mask)["anchor_attention_mask"])
    assert (layout.sequences()[1].tolist(), layout.has_whole_sequences) == (lengths, are_whole)


def test_a_document_never_spans_two_rows():
    layout = packed_layout(uploaded(document_ids=[[1, 2, 2], [2, 2, 0]])["document_ids"])
    assert layout.bounds.tolist() == [0, 1, 3, 5, 6]
    assert layout.is_padding.tolist() == [False, False, False, True]


def test_a_mask_that_changes_on_the_device_is_read_from_it():
    mask = uploaded(attention_mask=[[1, 1, 1]])["attention_mask"]
    mask[:, 1] = 0
    with pytest.raises(NotImplementedError, match="meta tensor"):
        padded_layout(mask)


def test_a_model_that_is_called_with_keywords_needs_no_mask_for_full_rows(monkeypatch):
    model = AutoModelForTokenClassification.from_config(tiny_model("bert").config).to(META)
    encoder.attach_encoder(model, encoder.EncoderOptions())
    masks = []
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda query, key, value, mask, *_, **__: masks.append(mask) or value,
    )
    for mask in ([[1, 1, 1]] * 2, [[1, 1, 0], [1, 1, 1]]):
        masks.clear()
        model(**uploaded(input_ids=[[5, 6, 7]] * 2, attention_mask=mask))
        assert {bias is None for bias in masks} == {all(mask[0])}
