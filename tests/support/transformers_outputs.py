"""Loads exports as a user does. As a script, it runs under another release of transformers.

python transformers_outputs.py RESULT_FILE EXPORT...
"""

import sys

import torch
import transformers

TEXTS = ["ba dos ki mu se tan fo gu le ni pa ro", "  Ka   lé, [ne]"]
# Ids from no tokenizer, so that a fault in one does not hide a fault in the model.
INPUT_IDS = 5 + torch.arange(80).view(2, 40) * 7 % 30
ATTENTION_MASK = (torch.arange(40) < torch.tensor([[40], [25]])).long()


def token_ids(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [*TEXTS, f"ba {tokenizer.mask_token} ki"]
    return [
        tokenizer(texts, padding=True)["input_ids"],
        tokenizer(*TEXTS)["input_ids"],
        tokenizer("ba ki " * 300, truncation=True)["input_ids"],
    ]


@torch.no_grad()
def model_outputs(folder):
    [class_name] = transformers.AutoConfig.from_pretrained(folder).architectures
    outputs = {}
    for name in (class_name, "AutoModel"):
        model, report = getattr(transformers, name).from_pretrained(
            folder, output_loading_info=True
        )
        output = model(INPUT_IDS, ATTENTION_MASK)
        outputs[name] = output[0][ATTENTION_MASK == 1]
        if "pooler_output" in output and not report["missing_keys"]:
            outputs["pooler"] = output.pooler_output
    return outputs


def or_error(function, folder):
    try:
        return function(folder)
    except Exception as error:
        return repr(error)


if __name__ == "__main__":
    torch.set_num_threads(1)
    results = {
        folder: {f.__name__: or_error(f, folder) for f in (token_ids, model_outputs)}
        for folder in sys.argv[2:]
    }
    activations = list(transformers.activations.ACT2FN)
    torch.save([transformers.__version__, activations, results], sys.argv[1])
