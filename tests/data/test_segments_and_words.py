"""Two-segment rows, the sentence tasks, and masking by word."""

import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from pretrain.data.sampler.order import evaluation_draws, training_draws
from pretrain.data.split import RunData
from pretrain.objectives.masking import choose_positions
from pretrain.objectives.mlm.objective import MaskedLanguageModel
from pretrain.training.inputs import load_inputs
from support.workspace import ELECTRA, SEP, SPECIALS, assert_refused

LINE_COUNT, DOCUMENT_COUNT = 6, 40


@pytest.fixture
def numbered(workspace):
    """Line l of document d repeats the word dDlL, so every token shows where it came from."""
    rng = random.Random(0)
    documents = [[f"d{d}l{n}" for n in range(LINE_COUNT)] for d in range(DOCUMENT_COUNT)]
    workspace.write("vocab.txt", "\n".join([*SPECIALS, *itertools.chain(*documents)]))
    for number in range(2):
        texts = (
            "".join(f"{w} " * rng.randint(2, 6) + "\n" for w in d) for d in documents[number::2]
        )
        workspace.write(f"corpus/{number}.txt", "\n".join(texts))

    def draw(*options, steps=range(1, 11)):
        config = workspace.config(
            workspace.data("corpus"), "data={layout: documents, max_length: 20}", *options
        )
        examples = load_inputs(config).examples("train")
        for step in steps:
            draws = training_draws(0, step, len(examples), len(examples))
            rows = examples.rows(draws)
            assert np.array_equal(examples.lengths(draws), rows.attention_mask.sum(axis=1))
            assert rows.input_ids.shape[1] <= 20
            yield from ((rows, row) for row in range(len(draws)))

    return draw


def origins(rows, row):
    """For each segment, the (document, line) of each of its tokens."""
    tokens = rows.input_ids[row, 1 : rows.attention_mask[row].sum()].tolist()
    runs = itertools.groupby(tokens, key=lambda token: token == SEP)
    return [
        [divmod(t - len(SPECIALS), LINE_COUNT) for t in run] for is_sep, run in runs if not is_sep
    ]


def test_documents_layout_packs_whole_lines_of_one_document(workspace, numbered):
    segments = [origins(*example)[0] for example in numbered(steps=[1])]
    assert all(len({document for document, _ in segment}) == 1 for segment in segments)
    assert set(Counter(line for segment in segments for line in set(segment)).values()) == {1}
    text = "".join(path.read_text() for path in (workspace.root / "corpus").iterdir())
    assert sum(map(len, segments)) == len(text.split())
    assert len(segments) <= 2.2 * DOCUMENT_COUNT


@pytest.mark.parametrize("task", ["nsp", "sop"])
def test_label_says_what_was_done_to_the_second_segment(numbered, task):
    labels = []
    for rows, row in numbered("data.segments=2", f"objective.sentence_task={task}"):
        first, second = origins(rows, row)
        types = rows.token_type_ids[row, : len(first) + len(second) + 3].tolist()
        assert types == [0] * (len(first) + 2) + [1] * (len(second) + 1)
        labels.append(rows.sentence_labels[row])
        if labels[-1] and task == "nsp":
            assert not {d for d, _ in first} & {d for d, _ in second}
            continue
        earlier, later = (second, first) if labels[-1] else (first, second)
        (document, line), is_one_line = earlier[-1], len(set(first + second)) == 1
        assert later[0] == (document, line if is_one_line else line + 1)
    assert np.mean(labels) == pytest.approx(0.5, abs=0.06)


def test_row_of_one_word_is_not_counted_for_the_sentence_task(workspace):
    workspace.write("a.txt", "bas\n\nbe bi\n\nbo\nbu\n")
    options = [
        workspace.data("a.txt"),
        "data={layout: documents, segments: 2}",
        "train.batch_size=3",
    ]
    result = workspace.run("inspect", *options, "objective.sentence_task=sop")
    assert "3 for mlm, 2 for sop" in result.stdout
    assert "next_sentence_label: -100" in result.stdout


def test_short_sequence_probability_shortens_that_fraction_of_training_rows(workspace):
    workspace.write("a.txt", "ba " * 100_000)
    options = [
        workspace.data("a.txt"),
        "data={layout: blocks, max_length: 52, short_sequence_prob: 0.2}",
    ]
    run_inputs = load_inputs(workspace.config(*options))
    lengths = run_inputs.examples("train").lengths(training_draws(0, 1, 2000, 2000))
    assert (lengths < 52).mean() == pytest.approx(0.2, abs=0.03)
    assert (lengths.min(), lengths.max()) == (4, 52)
    assert set(run_inputs.examples("eval").lengths(evaluation_draws(0, 2000, None))) == {52}


@pytest.mark.parametrize(
    ("option", "fragment"),
    [
        ("data.train={root}/train.txt", "needs several documents"),
        ("model.architecture=roberta", "only bert has a head"),
        ("model.config.type_vocab_size=1", "no second token type"),
    ],
)
def test_sentence_task_that_cannot_work_is_refused(workspace, option, fragment):
    options = [workspace.data("documents.txt"), "data={layout: documents, segments: 2}"]
    option = option.format(root=workspace.root)
    assert_refused(
        workspace.run("prepare", *options, "objective.sentence_task=nsp", option), fragment
    )


def save_tokenizer(kind, lines, folder):
    options = {"special_tokens": SPECIALS, "show_progress": False}
    if kind == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        trainer = trainers.WordPieceTrainer(vocab_size=40, **options)
    elif kind == "byte-level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(vocab_size=40, **options)
    else:
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(vocab_size=40, unk_token="[UNK]", **options)
    tokenizer.train_from_iterator(lines, trainer)
    if kind == "unigram, unsplit":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    roles = dict(zip(["pad", "unk", "cls", "sep", "mask"], SPECIALS, strict=True))
    tokens = {f"{role}_token": token for role, token in roles.items()}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **tokens).save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("kind", ["wordpiece", "byte-level", "unigram", "unigram, unsplit"])
def test_words_and_spans_are_masked_whole(workspace, kind):
    rng = random.Random(0)
    lines = [
        " ".join("".join(rng.choices("abcdeü", k=rng.randint(1, 5))) for _ in range(50))
        for _ in range(150)
    ]
    tokenizer = save_tokenizer(kind, lines, workspace.root / "tokenizer")
    workspace.write("a.txt", "\n".join(lines))
    mean_runs = {}
    for masking in ("word", "span"):
        options = [f"tokenizer.source={workspace.root}/tokenizer", "data.max_length=256"]
        run_inputs = load_inputs(
            workspace.config(workspace.data("a.txt"), *options, f"objective.masking={masking}")
        )
        rows = run_inputs.examples("train").rows(evaluation_draws(0, len(lines), None))
        masked = (run_inputs.build_objective().make_batch(rows).inputs["labels"] != -100).numpy()
        runs = []
        for line, row in zip(lines, masked, strict=True):
            # The word of a token is the number of spaces up to its last character.
            words = [line[:end].count(" ") for _, end in tokenizer.encode(line).offsets]
            states = [{row[1 + i] for i, w in enumerate(words) if w == word} for word in range(50)]
            assert all(len(state) == 1 for state in states)
            assert round(0.15 * len(words)) - 2 <= row.sum() <= round(0.15 * len(words))
            runs += [len(list(run)) for state, run in itertools.groupby(states) if True in state]
        assert len(words) > 75
        mean_runs[masking] = np.mean(runs)
    assert mean_runs["word"] < 1.3 < 2 < mean_runs["span"]


WORDS_OF = {
    "chinese": "山 老师 学生 火车站 天气 很 新鲜 水果 昨天 买 了 博物馆 参观 朋友",
    "japanese": "わたし は 電車 で 学校 へ いきます コンピューター を 使う 朝 ごはん",
    "thai": "ฉัน กิน ข้าว ที่ โรงเรียน วันนี้ อากาศ ดี มาก เพื่อน ชอบ หนังสือ",
    "hindi": "मैं किताब पढ़ता हूँ विद्यालय पानी मौसम अच्छा दोस्त सुबह",
    "dna": "a c g t",
}
WORDS_OF["mixed"] = WORDS_OF["chinese"] + " _linux_ wifi ，"  # An underscore is a space.
ALGORITHMS = ["wordpiece", "bpe", "unigram"]


def write_lines(workspace, script, separator, algorithm):
    rng, word_count = random.Random(0), 60 if script == "dna" else 18
    words = [word.replace("_", " ") for word in WORDS_OF[script].split()]
    lines = [separator.join(rng.choices(words, k=word_count)) for _ in range(100)]
    workspace.write("a.txt", "\n".join(lines))
    # Each vocabulary is small enough that many words are several tokens.
    size = {"wordpiece": 70, "bpe": 300, "unigram": len(set("".join(words))) + 9}[algorithm]
    options = [
        workspace.data("a.txt"),
        f"tokenizer.train={{algorithm: {algorithm}, vocab_size: {max(size, 20)}}}",
        "data.max_length=256",
    ]
    return lines, options


def chosen_tokens(workspace, options, masking):
    """The tokenizer, the rows of all lines, and which of their tokens are chosen."""
    config = workspace.config(*options, f"objective.masking={masking}")
    run_data = RunData(config.data)
    tokenizer = run_data.choose_tokenizer(config.tokenizer, None, False)
    examples = MaskedLanguageModel.examples(
        config.objective, run_data.split("eval", config.data, tokenizer)
    )
    rows = examples.rows(evaluation_draws(0, len(examples), None))
    return tokenizer, rows, choose_positions(rows, tokenizer.vocabulary, config.objective)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("script", ["chinese", "japanese", "thai", "mixed", "dna"])
def test_text_without_spaces_has_the_usual_fraction_masked(workspace, script, algorithm):
    _, options = write_lines(workspace, script, "", algorithm)
    for masking in ("word", "span"):
        _, rows, chosen = chosen_tokens(workspace, options, masking)
        token_counts = (rows.input_ids >= len(SPECIALS)).sum(axis=1)
        assert chosen.sum() / token_counts.sum() == pytest.approx(0.15, abs=0.02)
        assert (chosen.sum(axis=1) <= 0.3 * token_counts).all()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("script", ["chinese", "japanese", "thai", "hindi"])
def test_a_word_that_spaces_mark_is_masked_whole_in_any_script(workspace, script, algorithm):
    lines, options = write_lines(workspace, script, " ", algorithm)
    tokenizer, rows, chosen = chosen_tokens(workspace, options, "word")
    for line, row in zip(lines, chosen, strict=True):
        words = [tokenizer.transformers.tokenize(word) for word in line.split()]
        ends = 1 + np.cumsum([len(word) for word in words])
        assert all(len(set(part)) == 1 for part in np.split(row, [1, *ends])[1:-1])
    assert len(words) < ends[-1] - 1
    assert chosen.sum() / (rows.input_ids >= len(SPECIALS)).sum() == pytest.approx(0.15, abs=0.02)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the word 火车站 means station", "the|word|火车站|means|station"),
        ("昨天买了linux水果和书", "昨|天|买|了|linux|水|果|和|书"),
        ("使用 linux 参观这个博物馆", "使用|linux|参|观|这|个|博|物|馆"),
        ("我 在 中华人民共和国 买 t恤", "我|在|中华人民共和国|买|t恤"),
        ("你好世界", "你|好|世|界"),
    ],
)
@pytest.mark.parametrize("algorithm", ["wordpiece", "bpe"])
def test_words_of_mixed_text(workspace, algorithm, text, expected):
    """The vocabulary has only single characters or bytes, so no token hides a boundary."""
    workspace.write("letters.txt", " ".join(text) + " a" + " a".join(text))
    workspace.write("a.txt", text)
    options = [
        f"data={{train: {workspace.root}/letters.txt, eval: {workspace.root}/a.txt}}",
        f"tokenizer.train={{algorithm: {algorithm}, vocab_size: 261}}",
        "data.max_length=256",
    ]
    tokenizer, rows, _ = chosen_tokens(workspace, options, "word")
    words = np.split(rows.input_ids[0], np.flatnonzero(rows.word_starts[0]))[2:-1]
    assert "|".join(tokenizer.transformers.decode(w).replace(" ", "") for w in words) == expected


@pytest.mark.parametrize("objective", [[], ELECTRA])
def test_a_note_says_where_words_are_unknown(workspace, objective):
    def printed(separator):
        _, options = write_lines(workspace, "chinese", separator, "wordpiece")
        options += [*objective, "objective.masking=span", "train.steps=1"]
        return workspace.run("train", *options, name=f"out{len(separator)}").stdout

    assert "100% of the tokens are in text without spaces" in printed("")
    assert "without spaces" not in printed(" ")


@pytest.mark.parametrize(
    ("algorithm", "separator", "keeps_newlines"),
    [
        ("wordpiece", " ", False),
        ("unigram", "\t", False),
        ("bpe", "\n", False),
        ("bpe", "\n", True),
    ],
)
def test_long_stretches_between_a_few_spaces_are_not_words(
    workspace, algorithm, separator, keeps_newlines
):
    rng = random.Random(0)
    texts = (separator.join("".join(rng.choices("acgt", k=70)) for _ in "abc") for _ in range(50))
    workspace.write("a.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    options = [
        workspace.data("a.jsonl"),
        f"tokenizer.train={{algorithm: {algorithm}, vocab_size: 270}}",
        f"data={{max_length: 256, keep_newlines: {keeps_newlines}}}",
    ]
    _, rows, chosen = chosen_tokens(workspace, options, "word")
    assert chosen.sum() / (rows.input_ids >= len(SPECIALS)).sum() == pytest.approx(0.15, abs=0.02)


@pytest.mark.parametrize(
    ("line", "percent"),
    [("bassssssssss", 100), (f"de ba{'s' * 23} ki{'s' * 24}", 2), ("ba de ki los fu mi ta", None)],
)
def test_whole_words_that_miss_the_masked_fraction_are_refused(workspace, line, percent):
    workspace.write("train.txt", f"{line}\n" * 5)
    stderr = workspace.run("train", "objective.masking=word", "data.max_length=64").stderr
    assert f"it chooses {percent}% of the tokens" in stderr if percent else stderr == ""
