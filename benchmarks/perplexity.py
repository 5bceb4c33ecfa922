"""The perplexity of language models on a text, and how far their predictions are from those of the first one."""

import argparse
from pathlib import Path

import numpy as np

import armlite
from armlite.text.folder import Folder
from armlite.text.tokenizer import Tokenizer


def log_probabilities(model, ids, empty):
    """For each token but the first."""
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(len(ids))}
    logits = model.run({name: feed[name][None] if name in feed else empty[name] for name in model.inputs})["logits"]
    logits = logits[0, :-1] - logits[0, :-1].max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("models", nargs="+", type=Path, help="decoders; the first has tokenizer.json beside it")
    parser.add_argument("--pieces", type=int, default=4, help="how many pieces of 256 tokens to read (4)")
    options = parser.parse_args()
    text = " ".join(options.text.read_text(encoding="utf-8").split())
    ids = np.array(Tokenizer(Folder(options.models[0]).document("tokenizer.json")).encode(text, False))
    pieces = [ids[start : start + 256] for start in range(0, min(len(ids) - 1, 256 * options.pieces), 256)]
    following, first = np.concatenate([piece[1:] for piece in pieces]), None
    inputs = armlite.load(options.models[0]).inputs  # genai's files leave the size of a head open
    empty = {name: np.zeros([1, *(size or 0 for size in x.shape[1:])], x.dtype) for name, x in inputs.items()}
    for path in options.models:
        with armlite.optimize(armlite.load(path)) as model:
            found = np.concatenate([log_probabilities(model, piece, empty) for piece in pieces])
        first = found if first is None else first
        perplexity = np.exp(-found[np.arange(len(found)), following].mean())
        divergence = (np.exp(first) * (first - found)).sum(axis=1).mean()
        megabytes = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6
        print(f"{path}: {megabytes:.1f} MB, perplexity {perplexity:.2f}, KL divergence {divergence:.3f}", flush=True)


if __name__ == "__main__":
    main()
