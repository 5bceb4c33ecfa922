"""Making a float network's weights, and as a rule its activations, small integers."""

from armlite.quantizer.pipeline import quantize
from armlite.quantizer.report import Report

__all__ = ["Report", "quantize"]
