"""Train on Multi30k beside JoeyNMT, timing whole processes, and score test_2016_flickr.

    python benchmarks/translator.py MULTI30K --joeynmt PYTHON --minutes 2 5 15

PYTHON is an interpreter that has joeynmt 2.3 and sentencepiece 0.2.0. With it, glassformer also
runs in a fifth and in a twentieth of JoeyNMT's time. Other arguments go to `glassformer train`.

Each model also translates the test set with three sentences on a line. Longer lines score a little
higher by themselves, so its translations of single sentences are scored again, joined in threes.
"""

import argparse
import gzip
import json
import tempfile
from pathlib import Path

import sacrebleu
import sentencepiece
from harness import GLASSFORMER, glassformer, row, table, timed

TEST = "test_2016_flickr"


def joeynmt_config(folder, languages):
    vocabulary = {"level": "bpe", "voc_file": f"{folder}/vocab.txt", "max_length": 100}
    vocabulary |= {"tokenizer_type": "sentencepiece"}
    vocabulary |= {"tokenizer_cfg": {"model_file": f"{folder}/pieces.model"}}
    stack = {"type": "transformer", "num_heads": 4, "hidden_size": 128, "ff_size": 384}
    stack |= {"dropout": 0.05, "layer_norm": "pre"}
    stack |= {"embeddings": {"embedding_dim": 128, "scale": True}}
    return {
        "name": "multi30k",
        "joeynmt_version": "2.3.0",
        "model_dir": f"{folder}/joeynmt",
        "use_cuda": False,
        "data": {
            "train": f"{folder}/train",
            "dev": f"{folder}/val",
            "dataset_type": "plain",
            "src": {"lang": languages[0], **vocabulary},
            "trg": {"lang": languages[1], **vocabulary},
        },
        "testing": {"beam_size": 4, "beam_alpha": 1.0, "max_output_length": 60, "batch_size": 64},
        "training": {
            "optimizer": "adamw",
            "adam_betas": [0.9, 0.98],
            "learning_rate": 0.005,
            "learning_rate_warmup": 200,
            "scheduling": "warmupinversesquareroot",
            "label_smoothing": 0.1,
            "normalization": "tokens",
            "batch_type": "token",
            "batch_size": 2048,
            "epochs": 100,
            "updates": 1200,
            "validation_freq": 1200,
            "early_stopping_metric": "loss",
        },
        "model": {
            "initializer": "xavier_uniform",
            "embed_initializer": "xavier_uniform",
            "tied_embeddings": True,
            "tied_softmax": True,
            "encoder": {"num_layers": 3, **stack},
            "decoder": {"num_layers": 2, **stack},
        },
    }


def run_joeynmt(python, data, folder, languages):
    """Its vocabulary is made beforehand, off the clock, and it validates once, on 50 pairs."""
    lines = {}
    for split, limit in (("train", None), ("val", 50), (TEST, None)):
        for language in languages:
            with gzip.open(data / f"{split}.{language}.gz", "rt", encoding="utf-8") as file:
                lines[split, language] = file.readlines()[:limit]
            (folder / f"{split}.{language}").write_text("".join(lines[split, language]))
    sentencepiece.SentencePieceTrainer.train(
        input=[f"{folder}/train.{language}" for language in languages],
        model_prefix=folder / "pieces",
        model_type="bpe",
        vocab_size=4000,
        character_coverage=1.0,
        minloglevel=2,
    )
    pieces = (folder / "pieces.vocab").read_text().splitlines()[3:]
    (folder / "vocab.txt").write_text("".join(line.split("\t")[0] + "\n" for line in pieces))
    config = folder / "joeynmt.yaml"
    config.write_text(json.dumps(joeynmt_config(folder, languages)))
    seconds, _ = timed([python, "-m", "joeynmt", "train", config, "--skip-test"])
    sources, references = (lines[TEST, language] for language in languages)
    _, output = timed([python, "-m", "joeynmt", "translate", config], input="".join(sources))
    scored = output.splitlines(), [[line.strip() for line in references]]
    return seconds, sacrebleu.corpus_bleu(*scored).score, sacrebleu.corpus_chrf(*scored).score


def score_in_threes(model, data, languages):
    """BLEU of sentences given alone, of three on a line, and of such lines left whole."""
    sources, references = (
        gzip.decompress((data / f"{TEST}.{language}.gz").read_bytes()).decode().splitlines()
        for language in languages
    )

    def in_threes(lines):
        return [" ".join(lines[start : start + 3]) for start in range(0, len(lines), 3)]

    def translate(lines, *flags):
        command = [*GLASSFORMER, "translate", model, *flags]
        return timed(command, input="\n".join(lines), encoding="utf-8")[1].splitlines()

    outputs = (
        in_threes(translate(sources)),
        translate(in_threes(sources)),
        translate(in_threes(sources), "--split", "line"),
    )
    return [sacrebleu.corpus_bleu(output, [in_threes(references)]).score for output in outputs]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("--joeynmt", metavar="PYTHON")
    parser.add_argument("--minutes", type=float, nargs="*", default=[2, 5, 15])
    parser.add_argument("--languages", nargs=2, default=["de", "en"])
    parser.add_argument("--keep", type=Path, help="a folder for the models")
    arguments, extra = parser.parse_known_args()
    data, languages, budgets = arguments.data, arguments.languages, arguments.minutes

    def sides(split):
        source, target = (data / f"{split}.{language}.gz" for language in languages)
        return ["--source", source, "--target", target]

    threes = {}
    table("Program", "Seconds", "BLEU", "chrF")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.joeynmt:
            seconds, bleu, chrf = run_joeynmt(arguments.joeynmt, data, Path(scratch), languages)
            row("JoeyNMT", f"{seconds:.0f}", f"{bleu:.2f}", f"{chrf:.2f}")
            budgets = [round(seconds / 60 / part, 2) for part in (20, 5)] + budgets
        for minutes in budgets:
            out = Path(arguments.keep or scratch) / f"{'-'.join(languages)}-{minutes:g}"
            train = ["train", *sides("train"), "--out", out, "--minutes", minutes, *extra]
            seconds, _ = glassformer(*train)
            _, scores = glassformer("eval", out, *sides(TEST))
            name = f"glassformer, `--minutes {minutes:g}`"
            row(name, f"{seconds:.0f}", f"{scores['bleu']:.2f}", f"{scores['chrf']:.2f}")
            threes[name] = score_in_threes(out, data, languages)
    print()
    table("BLEU", "One on a line, joined", "Three on a line", "Three, with `--split line`")
    for name, scores in threes.items():
        row(name, *(f"{bleu:.2f}" for bleu in scores))


if __name__ == "__main__":
    main()
