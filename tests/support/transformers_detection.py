"""Replaced token detection with DeBERTa-v3's head, from stock transformers and plain torch."""

import torch
import torch.nn.functional as F
import transformers

from support.published import tensors_in, write_tensors

HEAD_SHAPES = {
    "LayerNorm.weight": (16,),
    "LayerNorm.bias": (16,),
    "dense.weight": (16, 16),
    "dense.bias": (16,),
    "classifier.weight": (1, 16),
    "classifier.bias": (1,),
}


def add_detection_head(folder):
    """Give a published model a random head, named as in the files of DeBERTa-v3."""
    generator = torch.Generator().manual_seed(2)
    head = {
        f"mask_predictions.{name}": 0.3 * torch.randn(shape, generator=generator)
        for name, shape in HEAD_SHAPES.items()
    }
    write_tensors(folder, tensors_in(folder) | head)


def transformers_step(folder, rows, ties_embeddings):
    """The losses and the gradient of the two networks in `folder`, each of them on its own.

    Each of `rows` has the masked ids, the labels, and the ids after the generator's replacements.
    """
    discriminator = transformers.AutoModel.from_pretrained(folder).double()
    generator = transformers.AutoModelForMaskedLM.from_pretrained(folder / "generator").double()
    if ties_embeddings:
        generator.base_model.embeddings = discriminator.embeddings
        generator.get_output_embeddings().weight = discriminator.get_input_embeddings().weight
    stored = tensors_in(folder)
    head = {n: stored[f"mask_predictions.{n}"].double().requires_grad_() for n in HEAD_SHAPES}
    epsilon = getattr(discriminator.config, "layer_norm_eps", 1e-7)
    masked_losses, detection_losses = [], []
    for masked_ids, labels, corrupted_ids in map(torch.tensor, rows):
        is_masked = labels != -100
        log_probabilities = generator(masked_ids[None]).logits[0].log_softmax(dim=1)
        masked_losses.append(-log_probabilities[is_masked, labels[is_masked]])
        hidden = discriminator(corrupted_ids[None]).last_hidden_state[0]
        summed = hidden + hidden[0]
        centered = summed - summed.mean(dim=1, keepdim=True)
        normalized = centered / (centered.square().mean(dim=1, keepdim=True) + epsilon).sqrt()
        normalized = normalized * head["LayerNorm.weight"] + head["LayerNorm.bias"]
        features = F.gelu(normalized @ head["dense.weight"].T + head["dense.bias"])
        scores = features @ head["classifier.weight"][0] + head["classifier.bias"]
        signed = torch.where(is_masked & (corrupted_ids != labels), -scores, scores)
        detection_losses.append(signed.exp().log1p())
    loss = torch.cat(masked_losses).mean() + 50 * torch.cat(detection_losses).mean()
    loss.backward()
    networks = torch.nn.ModuleDict({"discriminator": discriminator, "generator": generator})
    parameters = dict(networks.named_parameters())
    parameters |= {f"discriminator.mask_predictions.{name}": p for name, p in head.items()}
    gradient = {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in parameters.items()}
    return loss.item(), gradient
