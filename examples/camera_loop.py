"""Run a detector, a segmenter or a classifier on each frame of a video file or a camera.

    pip install opencv-python-headless
    python examples/camera_loop.py MODEL VIDEO [--labels FILE]

VIDEO is a file, or a camera's number. A second thread decodes and resizes the next frame while the model runs on this
one; OpenCV, Pillow and armlite all let go of the GIL for that. The model takes the frames' bytes as OpenCV gives them,
so no floats are made in Python.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import cv2

import armlite
from armlite.tools.answers import Answer, AnswerReader
from armlite.tools.frames import with_frames
from armlite.tools.images import PictureReader, Shown


def frames(video: cv2.VideoCapture, pictures: PictureReader) -> Iterator[Shown]:
    """Always one frame ahead of the caller."""

    def decode() -> Shown | None:
        arrived, frame = video.read()
        return pictures.read(frame) if arrived else None

    with ThreadPoolExecutor(1) as decoder:
        coming = decoder.submit(decode)
        while shown := coming.result():
            coming = decoder.submit(decode)
            yield shown


def in_words(answer: Answer) -> str:
    if answer.detections is not None:
        found = [f"{d.label or d.index} {d.score:.2f} at {[round(edge) for edge in d.box]}" for d in answer.detections]
    elif answer.segments is not None:
        found = [f"{segment.label or segment.index} {segment.share:.0%}" for segment in answer.segments]
    else:
        found = [f"{best.label or best.index} {best.score:.2f}" for out in answer.outputs for best in out.top[:1]]
    return ", ".join(found) or "nothing"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("video", help="a file, or a camera's number")
    parser.add_argument("--labels", help="the names of the classes, if the model lacks them")
    parser.add_argument("--threads", type=int, help="for the model; leave a core for decoding")
    arguments = parser.parse_args()

    network = with_frames(armlite.load(arguments.model), "bgr")
    model = armlite.optimize(network, threads=arguments.threads)
    pictures, answers = PictureReader(network), AnswerReader(network, arguments.labels)
    video = cv2.VideoCapture(int(arguments.video) if arguments.video.isdecimal() else arguments.video)
    if not video.isOpened():
        sys.exit(f"cannot open the video {arguments.video}")

    count, start = 0, time.perf_counter()
    for count, shown in enumerate(frames(video, pictures), 1):
        print(f"{count}: {in_words(answers.read(model.run(shown.array), shown.fit))}")
    print(f"{count} frames, {count / (time.perf_counter() - start):.1f} a second", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except armlite.ArmliteError as error:
        sys.exit(str(error))
