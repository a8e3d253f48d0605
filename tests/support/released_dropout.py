"""Gives each token the dropout that release 0.3.0 drew for it, so that its logs can be compared.

That release drew masks for whole rows, padding included, which took memory in the square of their
length. Only the places of the random bits have changed since.
"""

import numpy as np
import torch

from pretrain.models import attention, encoder, layer
from pretrain.models.dropout import draw_mask

CPU = torch.device("cpu")


def draw_as_released(patch, is_contrastive):
    current = {}
    encode, attend = encoder.Encoder.encode, attention.Attention.__call__

    def encode_and_count(self, inputs, positions=None):
        layer_count = len(self.base.get_submodule(self.layers.stack))
        current.update(layers_left=layer_count, has_positions=positions is not None)
        return encode(self, inputs, positions)

    def attend_with_masks_of_rows(self, heads, scale, rate, *others):
        current.update(attention=self, layers_left=current["layers_left"] - 1)
        length = self.layout.length
        whole = draw_mask((self.layout.row_count, heads[0].shape[1], length, length), rate, CPU)
        sources = torch.from_numpy(self._sources)
        groups = iter(sources.split([g.count * g.length for g in self.groups] + [self.spare_count]))

        def of_next_group(shape, *_):
            if whole.kept is None:
                return whole
            tokens = next(groups).view(shape[1:3])
            rows, columns = tokens[:, :, None] // length, tokens % length
            kept = whole.kept.transpose(0, 1)[:, rows, columns[:, :, None], columns[:, None]]
            return whole._replace(kept=kept)

        patch.setattr(attention, "draw_mask", of_next_group)
        return attend(self, heads, scale, rate, *others)

    def draw_for_tokens(shape, rate, device):
        if not rate or (current["has_positions"] and not current["layers_left"]):
            return draw_mask(shape, rate, device)
        is_drawn = np.ones(current["attention"].layout.marks.size, bool)
        if is_contrastive:  # It skipped the padding, except for what rounded the count.
            is_drawn = current["attention"].layout.marks.flatten()
            count = int(is_drawn.sum())
            multiple = 1 << max(0, count.bit_length() - 5)
            is_drawn[np.flatnonzero(~is_drawn)[: -count % multiple]] = True
        mask = draw_mask((len(is_drawn), shape[1]), rate, device)
        return mask._replace(kept=mask.kept[is_drawn.cumsum()[current["attention"]._sources] - 1])

    patch.setattr(encoder.Encoder, "encode", encode_and_count)
    patch.setattr(attention.Attention, "__call__", attend_with_masks_of_rows)
    patch.setattr(layer, "draw_mask", draw_for_tokens)
