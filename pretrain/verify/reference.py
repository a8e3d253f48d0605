"""The single-device step, written plainly: transformers' forward,  a token mean, and a clip.

It shares no counting, normalizing, reducing or clipping code with the trainer, and runs in float64.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pretrain.objectives.sentence_model import Dense, LayerNorm

Chunk = Any  # Some rows of the global batch: a `Batch`, whose `inputs` are transformers'.


class Term(NamedTuple):
    weight: float
    count: Callable[[Chunk], int]
    summed_loss: Callable[[Chunk], Tensor]


def reference_terms(
    options: Any, objective: Any, rows_at_once: int, tokenizer: Any = None
) -> dict[str, Term]:
    """The built-in losses are written again here. A custom objective supplies its sums."""
    networks = objective.networks()
    if options.name == "clm":
        return {"clm": _next_tokens(networks[""])}
    if options.name == "mlm":
        vars(networks[""].config).pop("is_causal", None)  # The run may have begun with clm.
        if options.mask_mix:
            models = {"mlm": networks[""], **objective.mix_heads}
            return {
                name: _masked_tokens(models[name], rate.weight or rate.share, head_id)
                for head_id, (name, rate) in enumerate(zip(models, options.mask_mix, strict=True))
            }
        terms = {"mlm": _masked_tokens(networks[""], 1.0)}
        if options.sentence_task:
            terms[options.sentence_task] = _sentences(networks[""], options.sentence_weight)
        return terms
    if options.name == "distill_mlm":
        return _masked_tokens_with_teacher(options, objective, tokenizer)
    if options.name == "distill_embeddings":
        return {"distill": _teachers_embeddings(options, objective)}
    if options.name == "rtd":
        return {
            "mlm": _masked_tokens(networks["generator"], options.mlm_weight),
            "rtd": _replaced_tokens(networks[""], options.rtd_weight),
        }
    if options.name == "contrastive":
        return _pair_terms(objective, options, rows_at_once)
    if options.name in ("classification", "regression", "tagging"):
        return {options.name: _labels(networks[""], options.name == "regression")}
    return {name: _custom_term(objective, name) for name in objective.term_weights}


def _custom_term(objective: Any, name: str) -> Term:
    return Term(
        objective.term_weights[name],
        lambda chunk: chunk.counts[name],
        lambda chunk: objective.forward(chunk).summed_losses[name],
    )


def _run(model: Any, chunk: Chunk, **replaced: Tensor) -> Any:
    names = {"input_ids", "attention_mask", "token_type_ids"} & chunk.inputs.keys()
    return model(**{name: chunk.inputs[name] for name in names} | replaced)


def _token_logits(model: Any, chunk: Chunk, input_ids: Tensor) -> Tensor:
    """The logits of the flattened chunk. Each piece of a packed row is run alone."""
    if "document_ids" not in chunk.inputs:
        logits: Tensor = _run(model, chunk, input_ids=input_ids)[0]
        return logits.flatten(0, 1)
    parts: list[Tensor] = []
    for row, document_ids in zip(input_ids, chunk.inputs["document_ids"], strict=True):
        for number in range(1, int(document_ids.max()) + 1):
            parts.append(model(input_ids=row[document_ids == number][None])[0][0])
        padding_count = int((document_ids == 0).sum())
        parts.append(parts[-1].new_zeros(padding_count, *parts[-1].shape[1:]))
    return torch.cat(parts)


def _labelled(name: str) -> Callable[[Chunk], int]:
    return lambda chunk: int((chunk.inputs[name] != -100).sum())


def _masked_tokens(model: Any, weight: float, head_id: int | None = None) -> Term:
    """With a `head_id`, only the rows of that mask rate count."""

    def labels(chunk: Chunk) -> Tensor:
        found: Tensor = chunk.inputs["labels"]
        if head_id is None:
            return found
        return found.masked_fill(chunk.inputs["head_id"][:, None] != head_id, -100)

    def summed_loss(chunk: Chunk) -> Tensor:
        logits = _token_logits(model, chunk, chunk.inputs["input_ids"])
        return F.cross_entropy(logits, labels(chunk).flatten(), reduction="sum")

    return Term(weight, lambda chunk: int((labels(chunk) != -100).sum()), summed_loss)


def _masked_tokens_with_teacher(options: Any, objective: Any, tokenizer: Any) -> dict[str, Term]:
    models, teacher = {"mlm": objective.model, **objective.mix_heads}, objective.teacher.model
    rates, temperature = options.mask_mix or [], options.temperature
    weights = [rate.weight or rate.share for rate in rates] or [1.0]
    taught = list(range(len(models)))
    if rates and options.distill_rates == "lowest":
        taught = [min(taught, key=lambda head_id: rates[head_id].mask_prob)]
    theirs = objective.teacher_tokenizer.token_ids
    tokens = map(tokenizer.encoder.id_to_token, range(tokenizer.vocabulary.size))
    ids = [theirs.get(token, objective.teacher.vocabulary.pad_id) for token in tokens]
    if (
        tokenizer.token_ids == theirs
        and teacher.config.vocab_size == models["mlm"].config.vocab_size
    ):
        ids = list(range(teacher.config.vocab_size))

    def chosen(chunk: Chunk, head_id: int) -> Tensor:
        is_masked: Tensor = chunk.inputs["labels"] != -100
        return is_masked & (chunk.inputs["head_id"][:, None] == head_id) if rates else is_masked

    def divergence(chunk: Chunk) -> Tensor:
        inputs, sums = chunk.inputs["input_ids"], []
        wanted = _token_logits(teacher, chunk, inputs.new_tensor(ids)[inputs])[:, ids]
        for head_id in taught:
            found = _token_logits([*models.values()][head_id], chunk, inputs)[:, : len(ids)]
            logits = (each[chosen(chunk, head_id).flatten()] for each in (found, wanted))
            student, target = (F.log_softmax(each.double() / temperature, 1) for each in logits)
            sums.append(F.kl_div(student, target, reduction="sum", log_target=True))
        return torch.stack(sums).sum().mul(temperature**2)

    return {
        name: _masked_tokens(model, options.mlm_weight * weights[n], n if rates else None)
        for n, (name, model) in enumerate(models.items())
    } | {
        "distill": Term(
            options.distill_weight * sum(weights[head_id] for head_id in taught),
            lambda chunk: sum(int(chosen(chunk, head_id).sum()) for head_id in taught),
            divergence,
        )
    }


def _teachers_embeddings(options: Any, objective: Any) -> Term:
    """Each text is run alone, and both of its embeddings are computed anew."""
    teacher, tokenizer = objective.teacher, objective.teacher_tokenizer

    def embed(model: Any, ids: Tensor, role: str) -> Tensor:
        states = model.encoder(input_ids=ids[None]).last_hidden_state[0]
        with torch.autocast(states.device.type, enabled=False):
            return embed_text(model.head, states, role)

    def distance(chunk: Chunk, row: int) -> Tensor:
        (_, text, role), real = chunk.texts[row], chunk.inputs["attention_mask"][row] == 1
        prompted = getattr(options.prompts, role, "") + text
        most = min(chunk.text_set.max_length, teacher.head.model.max_length)
        ids = tokenizer.encoder.encode(prompted, add_special_tokens=False).ids[: most - 2]
        ids = [tokenizer.vocabulary.cls_id, *ids, tokenizer.vocabulary.sep_id]
        found = embed(objective, chunk.inputs["input_ids"][row, real], role)
        wanted = embed(teacher, torch.tensor(ids, device=found.device), role)
        if options.distance == "l2":
            return (found - wanted).square().sum().sqrt()
        return (found * wanted).sum().div(found.norm() * wanted.norm()).neg() + 1

    return Term(
        1.0,
        lambda chunk: len(chunk.texts),
        lambda chunk: torch.stack([distance(chunk, row) for row in range(len(chunk.texts))]).sum(),
    )


def _next_tokens(model: Any) -> Term:
    """Each sequence is run alone, because transformers ignores `is_causal` if it builds a mask."""

    def sequences(chunk: Chunk) -> list[dict[str, Tensor]]:
        names = {"input_ids", "token_type_ids"} & chunk.inputs.keys()
        return [
            {name: chunk.inputs[name][row][marks == number][None] for name in names}
            for row, marks in enumerate(
                chunk.inputs.get("document_ids", chunk.inputs["attention_mask"])
            )
            for number in range(1, int(marks.max()) + 1)
        ]

    def loss(inputs: dict[str, Any]) -> Tensor:
        ids = inputs["input_ids"][0]
        if model.config.model_type == "modernbert":  # It would build one for its local layers.
            earlier = ids.new_ones(1, 1, len(ids), len(ids)).tril().bool()
            near = earlier.triu(-(model.config.local_attention // 2))
            inputs["attention_mask"] = {"full_attention": earlier, "sliding_attention": near}
        logits = model(**inputs, is_causal=True).logits[0]
        return F.cross_entropy(logits[:-1], ids[1:], reduction="sum")

    return Term(
        1.0,
        lambda chunk: sum(each["input_ids"].numel() - 1 for each in sequences(chunk)),
        lambda chunk: torch.stack(list(map(loss, sequences(chunk)))).sum(),
    )


def _sentences(model: Any, weight: float) -> Term:
    def summed_loss(chunk: Chunk) -> Tensor:
        logits = _run(model, chunk).seq_relationship_logits
        return F.cross_entropy(logits, chunk.inputs["next_sentence_label"], reduction="sum")

    return Term(weight, _labelled("next_sentence_label"), summed_loss)


def _labels(model: Any, are_numbers: bool) -> Term:
    """A label is that of a text, or that of a word's first piece."""

    def summed_loss(chunk: Chunk) -> Tensor:
        logits, labels = _run(model, chunk).logits.flatten(0, -2), chunk.inputs["labels"].flatten()
        if are_numbers:
            errors: Tensor = logits[:, 0] - labels
            return errors.square().sum()
        return F.cross_entropy(logits, labels, reduction="sum")

    return Term(
        1.0,
        (lambda c: len(c.inputs["labels"])) if are_numbers else _labelled("labels"),
        summed_loss,
    )


def _replaced_tokens(discriminator: Any, weight: float) -> Term:
    """The trainer's samples are used, because rounding may flip a sample that is drawn here."""
    if discriminator.config.model_type != "electra":
        discriminator = _with_detection_head(discriminator)

    def summed_loss(chunk: Chunk) -> Tensor:
        labels = chunk.inputs["labels"]
        input_ids = torch.where(labels != -100, chunk.inputs["samples"], chunk.inputs["input_ids"])
        logits = _token_logits(discriminator, chunk, input_ids).view_as(input_ids)
        replaced = (labels != -100) & (input_ids != labels)
        log_likelihoods = F.logsigmoid(torch.where(replaced, logits, -logits))
        return -log_likelihoods[chunk.inputs["attention_mask"] == 1].sum()

    return Term(weight, lambda chunk: int(chunk.inputs["attention_mask"].sum()), summed_loss)


def _with_detection_head(encoder: Any) -> Callable[..., tuple[Tensor]]:
    """DeBERTa-v3's head, which judges each token together with the first one of its sequence."""
    head = encoder.mask_predictions

    def run(**inputs: Tensor) -> tuple[Tensor]:
        hidden = encoder(**inputs).last_hidden_state
        features = head.activation(head.dense(head.LayerNorm(hidden + hidden[:, :1])))
        return (head.classifier(features)[..., 0],)

    return run


def _pair_terms(objective: Any, options: Any, rows_at_once: int) -> dict[str, Term]:
    """The whole batch is one chunk and one graph. Activation checkpointing keeps that small."""
    encoder, temperature = objective.encoder, objective.temperature

    def pool(input_ids: Tensor, real: Tensor, view: str) -> Tensor:
        hidden: Tensor = encoder(input_ids=input_ids, attention_mask=real).last_hidden_state
        texts = zip(hidden, real.sum(dim=1).tolist(), strict=True)
        with torch.autocast(hidden.device.type, enabled=False):
            return torch.stack([embed_text(objective.head, h[:count], view) for h, count in texts])

    def embed(chunk: Chunk, view: str) -> Tensor:
        ids, real = (
            chunk.inputs[f"{view}_{n}"].split(rows_at_once) for n in ("input_ids", "attention_mask")
        )
        parts = zip(ids, real, strict=True)
        return torch.cat([checkpoint(pool, *rows, view, use_reentrant=False) for rows in parts])

    def scores_by_size(chunk: Chunk) -> Iterator[Tensor]:
        anchors, candidates = embed(chunk, "anchor"), embed(chunk, "candidate")
        for size in options.matryoshka_dims or [anchors.shape[1]]:
            left, right = anchors[:, :size], candidates[:, :size]
            with torch.autocast(anchors.device.type, enabled=False):
                cosines = left @ right.T / torch.outer(left.norm(dim=1), right.norm(dim=1))
                scores = cosines / temperature()
            yield scores

    def info_nce(chunk: Chunk) -> Tensor:
        positives, terms = chunk.inputs["labels"], []
        # The two directions leave out the same entries of the table of scores.
        left_out = _repeated_pairs(chunk) if options.mask_duplicates else []
        for scores in scores_by_size(chunk):
            scores[[row for row, _ in left_out], [column for _, column in left_out]] = -torch.inf
            term = -scores.log_softmax(dim=1)[:, positives].trace()
            if options.symmetric:
                term = (term - scores[:, positives].log_softmax(dim=0).trace()) / 2
            terms.append(term)
        return torch.stack(terms).sum()

    def divergence(chunk: Chunk) -> Tensor:
        softening, terms = options.distill_temperature, []
        for scores in scores_by_size(chunk):
            for row, columns in _scored_candidates(chunk):
                teacher = (chunk.inputs["candidate_scores"][columns] / softening).log_softmax(dim=0)
                student = (scores[row, columns] / softening).log_softmax(dim=0)
                terms.append(softening**2 * (teacher.exp() * (teacher - student)).sum())
        return torch.stack(terms).sum()

    terms = {"contrastive": Term(options.contrastive_weight, _labelled("labels"), info_nce)}
    if weight := options.distill_weight:
        terms["distill"] = Term(weight, lambda chunk: len(_scored_candidates(chunk)), divergence)
    return terms


def _scored_candidates(chunk: Chunk) -> list[tuple[int, slice]]:
    """Each anchor that has scores for at least two candidates, with the rows of those."""
    scores = chunk.inputs["candidate_scores"].tolist()
    bounds = pairwise([*chunk.inputs["labels"].tolist(), len(scores)])
    return [
        (row, slice(first, end))
        for row, (first, end) in enumerate(bounds)
        if end - first >= 2 and not math.isnan(scores[first])
    ]


def _repeated_pairs(chunk: Chunk) -> list[tuple[int, int]]:
    """The rows of each anchor and negative that have the tokens of an anchor and its positive."""

    def texts(view: str) -> list[tuple[int, ...]]:
        ids, real = chunk.inputs[f"{view}_input_ids"], chunk.inputs[f"{view}_attention_mask"]
        return [tuple(row[mask == 1].tolist()) for row, mask in zip(ids, real, strict=True)]

    anchors, candidates = texts("anchor"), texts("candidate")
    positives = chunk.inputs["labels"].tolist()
    pairs = {
        (anchor, candidates[column]) for anchor, column in zip(anchors, positives, strict=True)
    }
    if "positive_anchor_rows" in chunk.inputs:  # Some records have positives that were not drawn.
        listed = zip(chunk.inputs["positive_anchor_rows"].tolist(), texts("positive"), strict=True)
        pairs |= {(anchors[row], text) for row, text in listed}
    return [
        (row, column)
        for row, anchor in enumerate(anchors)
        for column, candidate in enumerate(candidates)
        if column != positives[row] and (anchor, candidate) in pairs
    ]


def backward_token_mean(terms: Mapping[str, Term], chunks: Sequence[Chunk]) -> dict[str, float]:
    """Add the gradient of the whole batch's loss to `.grad`, and return the losses."""
    losses = {"loss": 0.0}
    for name, term in terms.items():
        count = sum(term.count(chunk) for chunk in chunks)
        mean = 0.0
        for chunk in chunks if count else ():
            part = term.summed_loss(chunk) / count
            if part.requires_grad:
                (term.weight * part).backward()
            mean += part.item()
        losses[f"loss/{name}"] = mean
        losses["loss"] += term.weight * mean
    return losses


def freeze_all_but_embeddings(objective: Any) -> None:
    """A parameter trains if it would be larger in a model with twice as many tokens."""
    trained = set()
    for network in objective.networks().values():
        config = copy.deepcopy(network.config)
        config.vocab_size *= 2
        with torch.device("meta"):
            larger = type(network)(config).state_dict()
        for name, weights in network.named_parameters():
            if larger.get(name, weights).numel() > weights.numel():
                trained.add(weights)
    for weights in objective.parameters():
        weights.requires_grad = weights.requires_grad and weights in trained


def clip(module: torch.nn.Module, max_norm: float | None) -> float:
    """Clip `.grad` in place, and return its norm from before."""
    gradients = [p.grad for p in module.parameters() if p.grad is not None]
    norm = float(sum(gradient.square().sum().item() for gradient in gradients) ** 0.5)
    if max_norm is not None and norm > max_norm:
        for gradient in gradients:
            gradient *= max_norm / norm
    return norm


def embed_text(head: Any, states: Tensor, view: str) -> Tensor:
    """`states` has no padding. Only the settings and the weights of `head` are used."""
    model = head.model
    states = states.to(torch.promote_types(states.dtype, torch.float32))
    first = min(head.skipped_tokens.get(view, 0), len(states) - 1)
    vector = torch.cat([_pool(states, first, mode) for mode in model.pooling])
    for config, layer in zip(model.layers.values(), head.layers, strict=True):
        weights = dict(layer.named_parameters())
        if isinstance(config, Dense):
            vector = _dense(vector, config, weights)
        elif isinstance(config, LayerNorm):
            centred = vector - vector.mean()
            scaled = centred / (centred.square().mean() + 1e-5).sqrt()
            vector = scaled * weights["norm.weight"] + weights["norm.bias"]
        else:
            vector = vector / vector.norm()
    return vector[: model.settings.truncate_dim]


def _pool(states: Tensor, first: int, mode: str) -> Tensor:
    """The tokens before `first` belong to a prompt that is left out."""
    kept = states[first:]
    if mode in ("cls", "lasttoken"):
        return kept[0 if mode == "cls" else -1]
    if mode == "max":
        return kept.max(dim=0).values
    if mode == "weightedmean":
        positions = torch.arange(first + 1, len(states) + 1).to(kept)
        return positions @ kept / positions.sum()
    return kept.sum(dim=0) / (len(kept) if mode == "mean" else math.sqrt(len(kept)))


def _dense(vector: Tensor, config: Dense, weights: dict[str, Tensor]) -> Tensor:
    activation = getattr(torch.nn, config.activation)()
    output: Tensor = activation(weights["linear.weight"] @ vector + weights.get("linear.bias", 0))
    if not config.use_residual:
        return output
    return output + (
        weights["residual.weight"] @ vector if "residual.weight" in weights else vector
    )
