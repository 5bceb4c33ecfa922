"""Pictures as model inputs."""

from armlite.tools.images.reading import PictureReader, Shown, read_image

__all__ = ["PictureReader", "Shown", "read_image"]
