"""A batch's layout reaches attention on a device without being read from it.

Tensors on the meta device have no values, so any layout that they have came from the host.
"""

import pytest
import torch
from transformers import AutoModelForTokenClassification

from pretrain.api import Batch
from pretrain.models import encoder
from pretrain.models.layout import packed_layout, padded_layout, repeat_last_row
from support.model_types import tiny_model

META = torch.device("meta")


def uploaded(**inputs):
    return Batch({name: torch.tensor(rows) for name, rows in inputs.items()}, {}).to(META).inputs


@pytest.mark.parametrize(
    ("mask", "has_padding", "is_at_the_end"),
    [
        ([[1, 1, 1], [1, 1, 1]], False, True),
        ([[1, 0, 0], [1, 1, 1]], True, True),
        ([[1, 1, 1], [0, 0, 0]], True, True),
        ([[1, 1, 1], [0, 1, 1]], True, False),
        ([[1, 0, 1], [1, 1, 0]], True, False),
    ],
)
def test_an_uploaded_mask_knows_its_padding(mask, has_padding, is_at_the_end):
    on_device = uploaded(anchor_attention_mask=mask)["anchor_attention_mask"]
    for extra in (0, 2):
        layout = padded_layout(repeat_last_row(on_device, extra))
        assert (layout.has_padding, layout.pads_only_at_the_end) == (has_padding, is_at_the_end)
        assert layout.row_count == 2 + extra


def test_a_document_never_spans_two_rows():
    layout = packed_layout(uploaded(document_ids=[[1, 2, 2], [2, 2, 0]])["document_ids"])
    assert layout.bounds.tolist() == [0, 1, 3, 5, 6]
    assert layout.is_padding.tolist() == [False, False, False, True]


def test_a_mask_that_changes_on_the_device_has_no_layout():
    mask = uploaded(attention_mask=[[1, 1, 1]])["attention_mask"]
    assert padded_layout(1 - mask) is None
    mask[:, 1] = 0
    assert padded_layout(mask) is None


def test_a_model_that_is_called_with_keywords_needs_no_mask_for_full_rows(monkeypatch):
    model = AutoModelForTokenClassification.from_config(tiny_model("bert").config).to(META)
    encoder.attach_encoder(model, encoder.EncoderOptions())
    masks = []
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda query, key, value, mask, *_, **__: masks.append(mask) or value,
    )
    for mask in ([[1, 1, 1]], [[1, 1, 0]]):
        masks.clear()
        model(**uploaded(input_ids=[[5, 6, 7]], attention_mask=mask))
        assert {bias is None for bias in masks} == {all(mask[0])}
