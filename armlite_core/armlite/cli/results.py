"""Where the answers of `armlite run` go: to the terminal, to an archive, and onto pictures."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from armlite import _text
from armlite.cli import console
from armlite.errors import ArmliteError, printable, require
from armlite.tensor import Array, Shape
from armlite.tools.answers import Answer
from armlite.tools.input_files import PICTURE_SUFFIXES, Sample

if TYPE_CHECKING:
    from armlite.tools.images import Shown

_DRAWN_AS = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".gif")
_MOST_ROWS, _MOST_COLUMNS = 5, 8


def describe(
    title: str, seconds: float, sizes: Mapping[str, Shape], answer: Answer, arrays: Mapping[str, Array]
) -> str:
    """`sizes` are those of the inputs that could have had others."""
    run_at = "".join(f", {name!r} at {_text.dimensions(shape)}" for name, shape in sizes.items())
    lines = [f"{title}  ({_text.duration(seconds)}{run_at})"]
    for output in answer.outputs:
        figures = ", ".join(f"{key} {value:.4g}" for key, value in output.statistics.items())
        lines.append(f"  {output.name}: {output.dtype} {_text.dimensions(output.shape)}; {figures}".rstrip("; "))
        lines += [f"    {s.score:9.4f}  {s.index:5}  {s.label or ''}".rstrip() for s in output.top]
        if answer.detections is None and answer.segments is None and not output.top:
            lines += _first_rows(arrays[output.name])
    lines += [f"    {line}" for line in _findings(answer).splitlines()]
    return "\n".join(map(printable, lines)) + "\n"


def _findings(answer: Answer) -> str:
    if answer.segments is not None:
        shares = [(f"{each.share:.2%}", each.index, each.label or "") for each in answer.segments]
        return _text.table((">share", ">class", "name"), shares)
    if answer.detections is None:
        return ""
    rows = [(f"{d.score:.4f}", d.index, d.label or "", *(f"{edge:.0f}" for edge in d.box)) for d in answer.detections]
    headings = (">score", ">class", "name", ">left", ">top", ">right", ">bottom")
    return _text.table(headings, rows) or "No objects; --threshold sets the least score."


def _first_rows(array: Array) -> Iterator[str]:
    """Of a narrow table of floats, such as one of boxes or key points."""
    table = array.reshape(array.shape[-2:]) if array.ndim > 1 and set(array.shape[:-2]) <= {1} else array
    if table.ndim == 2 and table.dtype.kind == "f" and 1 < table.shape[1] <= _MOST_COLUMNS:
        yield from ("    " + " ".join(f"{value:9.4g}" for value in row) for row in table[:_MOST_ROWS])
        yield from [f"    and {_text.plural(len(table) - _MOST_ROWS, 'more row')}"] * (len(table) > _MOST_ROWS)


def check_archive(path: Path | None, samples: Sequence[Sample]) -> None:
    """Before any work is done."""
    if path is None:
        return
    suffix, archive = path.suffix.lower(), f"--output writes a .npz archive of arrays, and {path} would not be one"
    require(suffix not in PICTURE_SUFFIXES, f"{archive}; for a picture of the boxes or the mask use --draw {path}")
    require(suffix not in (".json", ".csv", ".txt", ".npy"), f"{archive}; end its name in .npz, or print with --json")
    _check_target(path, _sources(samples))


class Drawings:
    """The file for each run: the one that is named, or one in the folder that is."""

    def __init__(self, target: str, samples: Sequence[Sample]) -> None:
        require(samples, "--draw needs a picture to draw on; give one after the model")
        path, sources = Path(target), _sources(samples)
        self._files: dict[str, Path] = {}
        if path.is_dir() or target.endswith(("/", os.sep)) or (len(samples) > 1 and not path.suffix):
            folders = {source.parent for sample in samples for source in sample.files.values()}
            is_theirs = path.exists() and any(folder.exists() and path.samefile(folder) for folder in folders)
            require(not is_theirs, f"{path} holds the inputs; give --draw another folder")
            self._name_each(path, samples)
            return
        require(len(samples) == 1, f"--draw {path} is one file for {len(samples)} runs; name a folder instead")
        require(path.suffix.lower() in _DRAWN_AS, f"--draw writes a picture; end {path} in .png or .jpg")
        _check_target(path, sources)
        self._files[samples[0].title] = path

    def write(self, sample: Sample, pictures: Sequence[Shown], answer: Answer) -> None:
        from armlite.tools.answers.drawing import draw

        require(len(pictures) == 1, f"--draw needs one picture among a run's inputs, and this has {len(pictures)}")
        drawn, path = draw(pictures[0].picture, answer), self._files[sample.title]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            drawn.save(path, quality=92)
        except (OSError, ValueError) as error:
            raise ArmliteError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None
        console.remark(f"Wrote {path}")

    def _name_each(self, folder: Path, samples: Sequence[Sample]) -> None:
        taken = set()
        for sample in samples:
            stem = next(iter(sample.files.values())).stem
            names = (f"{stem}-{count}.png" if count > 1 else f"{stem}.png" for count in range(1, len(samples) + 1))
            name = next(name for name in names if name.casefold() not in taken)
            taken.add(name.casefold())
            self._files[sample.title] = folder / name


def _sources(samples: Sequence[Sample]) -> list[Path]:
    return [path for sample in samples for path in sample.files.values() if path.exists()]


def _check_target(path: Path, sources: Sequence[Path]) -> None:
    require(path.parent.is_dir(), f"cannot write {path}: there is no folder {path.parent}")
    require(not (path.exists() and any(map(path.samefile, sources))), f"{path} is an input; name another file to write")
