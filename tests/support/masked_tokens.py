"""The loss of each masked token, by the product's own forward pass."""

import torch.nn.functional as F

from pretrain.objectives.masked import masked_pass


def masked_token_losses(objective, batch):
    targets = batch.extras["masked_ids"]

    def losses(logits, tokens):
        return F.cross_entropy(logits, targets[tokens], reduction="none")

    return masked_pass(objective.predictor, batch, losses).token_values
