"""One device's step, from stock transformers and plain torch. It imports nothing of the product."""

import torch
import transformers


def relative_error(actual, expected):
    """Over all tensors as one vector."""
    assert actual.keys() == expected.keys()
    difference = sum(((actual[n].double() - expected[n].double()) ** 2).sum() for n in expected)
    return (difference / sum((tensor.double() ** 2).sum() for tensor in expected.values())) ** 0.5


def stock_networks(configs, weights):
    """The stock models in float64, holding `weights`."""
    configs = [transformers.AutoConfig.for_model(**config) for config in configs]
    if len(configs) == 1:
        networks = {"model": transformers.AutoModelForMaskedLM.from_config(configs[0])}
    else:
        discriminator = transformers.ElectraForPreTraining(configs[0])
        generator = transformers.ElectraForMaskedLM(configs[1])
        generator.electra.embeddings = discriminator.electra.embeddings
        generator.generator_lm_head.weight = discriminator.electra.embeddings.word_embeddings.weight
        networks = {"discriminator": discriminator, "generator": generator}
    networks = torch.nn.ModuleDict(networks).double().eval()
    assert dict(networks.named_parameters()).keys() == weights.keys()
    for name, parameter in networks.named_parameters():
        parameter.data.copy_(weights[name])
    return networks


def _mean(values):
    return values.mean() if len(values) else values.sum()


def token_means(networks, batch):
    attention_mask, labels = batch["attention_mask"], batch["labels"]
    masked = labels != -100
    language_model = networks["model" if "model" in networks else "generator"]
    logits = language_model(input_ids=batch["input_ids"], attention_mask=attention_mask).logits
    right = logits.gather(2, labels.clamp(min=0)[..., None])[..., 0]
    means = {"mlm": _mean((logits.logsumexp(dim=2) - right)[masked])}
    if "discriminator" in networks:
        corrupted = batch["corrupted_ids"]
        assert torch.equal(corrupted[~masked], batch["input_ids"][~masked])
        scores = networks["discriminator"](
            input_ids=corrupted, attention_mask=attention_mask
        ).logits
        signed = torch.where(masked & (corrupted != labels), -scores, scores)
        means["rtd"] = _mean(torch.log1p(signed.exp())[attention_mask == 1])
    return means


def single_device_step(networks, batch, rate, max_norm, rows_per_mean=None):
    """With `rows_per_mean`, the loss is a mean of means over that many consecutive rows."""
    row_count = len(batch["input_ids"])
    size = rows_per_mean or row_count
    parts = [
        token_means(networks, {name: rows[start : start + size] for name, rows in batch.items()})
        for start in range(0, row_count, size)
    ]
    terms = {term: torch.stack([part[term] for part in parts]).mean() for term in parts[0]}
    loss = terms["mlm"] + 50 * terms.get("rtd", 0)
    loss.backward()
    gradient = {name: parameter.grad for name, parameter in networks.named_parameters()}
    norm = torch.cat([tensor.flatten() for tensor in gradient.values()]).norm().item()
    shrink = max_norm / norm if norm > max_norm else 1
    return {
        "loss": loss.item(),
        "terms": {term: value.item() for term, value in terms.items()},
        "norm": norm,
        "gradient": gradient,
        "change": {name: -rate * shrink * tensor for name, tensor in gradient.items()},
    }


def contrastive_gradients(config, weights, batch, pooling, symmetric):
    """The loss, and its gradient by each embedding and each parameter, in one graph."""
    model = torch.nn.Module()
    model.encoder = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config))
    model.log_temperature = torch.nn.Parameter(torch.zeros(()))
    model.double().eval().load_state_dict(weights)
    texts, embeddings = {}, {}
    for view in ("anchor", "candidate"):
        rows = zip(batch[f"{view}_input_ids"], batch[f"{view}_attention_mask"], strict=True)
        texts[view] = [tuple(ids[real == 1].tolist()) for ids, real in rows]
        hidden = [model.encoder(torch.tensor([text])).last_hidden_state[0] for text in texts[view]]
        pooled = torch.stack([h[0] if pooling == "cls" else h.mean(dim=0) for h in hidden])
        embeddings[view] = pooled / pooled.norm(dim=1, keepdim=True)
        embeddings[view].retain_grad()
    weight = torch.exp(
        embeddings["anchor"] @ embeddings["candidate"].T / model.log_temperature.exp()
    )
    losses = []
    for anchor, positive in enumerate(batch["labels"]):
        losses.append(-torch.log(weight[anchor, positive] / weight[anchor].sum()))
        if symmetric:
            losses.append(-torch.log(weight[anchor, positive] / weight[:, positive].sum()))
    loss = torch.stack(losses).mean()
    loss.backward()
    by_text = {view: dict(zip(texts[view], embeddings[view].grad, strict=True)) for view in texts}
    gradient = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss.item(), "gradient": gradient, **by_text}
