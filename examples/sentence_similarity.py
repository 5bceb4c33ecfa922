"""Rank sentences by how close they are in meaning to the first one.

    pip install onnx huggingface_hub "tokenizers>=1"
    python sentence_similarity.py "A man is eating." "Someone has lunch." "The train is late."

The first run downloads the model, 90 MB.
"""

import argparse

import numpy as np
from tokenizers import CompiledTokenizer, Tokenizer

import armlite

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def embed(model: armlite.Model, tokenizer: CompiledTokenizer, sentence: str) -> np.ndarray:
    """A unit vector. The mean over the tokens stands for the sentence."""
    ids = np.array([tokenizer.encode(sentence).ids], np.int64)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    mean = model.run(inputs)["last_hidden_state"][0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("query")
    parser.add_argument("sentences", nargs="+")
    arguments = parser.parse_args()

    model = armlite.optimize(armlite.load(f"hf://{REPOSITORY}/onnx/model.onnx"))
    settings = Tokenizer.from_pretrained(REPOSITORY)
    settings.padding = None  # the model takes any length
    tokenizer = settings.compile()

    query = embed(model, tokenizer, arguments.query)
    scores = [(query @ embed(model, tokenizer, sentence), sentence) for sentence in arguments.sentences]
    for score, sentence in sorted(scores, reverse=True):
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
