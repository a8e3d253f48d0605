"""Each objective's loss terms, written plainly for the reference on transformers' forward pass."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.verify.reference import Chunk, Term
from pretrain.verify.reference_embeddings import pair_terms, teachers_embeddings


def reference_terms(
    options: Any, objective: Any, rows_at_once: int, tokenizer: Any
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
        return {"distill": teachers_embeddings(options, objective)}
    if options.name == "rtd":
        return {
            "mlm": _masked_tokens(networks["generator"], options.mlm_weight),
            "rtd": _replaced_tokens(networks[""], options.rtd_weight),
        }
    if options.name == "contrastive":
        return pair_terms(objective, options, rows_at_once)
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
