"""Text generation with a decoder that optimum or onnxruntime-genai's builder has written. Needs the extra `text`."""

from typing import TYPE_CHECKING

from armlite.text.generator import Generator, Usage

if TYPE_CHECKING:
    from armlite.text.preparing import compile
else:

    def __getattr__(name: str) -> object:
        """The compiler is imported on first use, as running a compiled file needs none of it."""
        if name != "compile":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from armlite.text.preparing import compile

        return compile


__all__ = ["Generator", "Usage", "compile"]
