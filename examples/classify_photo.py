"""Name what is in a photo, with an ImageNet classifier in either format.

    python classify_photo.py resnet18.onnx labels.txt parrot.jpg

The labels are one class name a line.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import armlite

IMAGENET_MEAN, IMAGENET_SPREAD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
USUAL_SIZE = 224


def as_input(photo: Path, info: armlite.TensorInfo) -> np.ndarray:
    """A batch of one. Files do not say how to scale pixels, so this follows the custom of each kind of model."""
    planar = info.shape[1] == 3
    height, width = (size or USUAL_SIZE for size in (info.shape[2:] if planar else info.shape[1:3]))
    pixels = np.asarray(Image.open(photo).convert("RGB").resize((width, height), Image.Resampling.BILINEAR), np.float32)
    if info.dtype.kind != "f":
        pixels += np.iinfo(info.dtype).min
    elif planar:  # PyTorch's
        pixels = (pixels / 255 - IMAGENET_MEAN) / IMAGENET_SPREAD
    else:  # TensorFlow's
        pixels = pixels / 127.5 - 1
    return (pixels.transpose(2, 0, 1) if planar else pixels)[None].astype(info.dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a path, or hf://owner/repository/file")
    parser.add_argument("labels", type=Path)
    parser.add_argument("photo", type=Path)
    arguments = parser.parse_args()

    model = armlite.optimize(armlite.load(arguments.model))
    (source,), (result,) = model.inputs.values(), model.outputs.values()
    (stored,) = model.run(as_input(arguments.photo, source)).values()
    scores = (stored.ravel().astype(np.float32) - result.zero_point) * result.scale

    # Some lists of labels start with a background class that the model does not have.
    labels = arguments.labels.read_text().splitlines()[-len(scores) :]
    for index in np.argsort(-scores)[:5]:
        print(f"{scores[index]:7.3f}  {labels[index]}")


if __name__ == "__main__":
    main()
