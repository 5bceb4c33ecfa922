"""What a model's outputs mean: the top classes, the objects found, or the regions of a picture."""

from armlite.tools.answers.detections import Detection
from armlite.tools.answers.reading import Answer, AnswerReader, Output
from armlite.tools.answers.scores import Score
from armlite.tools.answers.segments import Segment

__all__ = ["Answer", "AnswerReader", "Detection", "Output", "Score", "Segment"]
