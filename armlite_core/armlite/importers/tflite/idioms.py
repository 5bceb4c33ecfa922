"""Groups of operators that TensorFlow's converter writes for what is really one."""

from __future__ import annotations

from msgspec.structs import replace

from armlite.importers.tflite.file import StoredOperator, Subgraph

_PARTS = ("SPACE_TO_BATCH_ND", "CONV_2D", "DEPTHWISE_CONV_2D", "SLICE")


def condensed(subgraph: Subgraph) -> list[StoredOperator]:
    """The subgraph's operators, with each group replaced. A part stays if something else reads its output."""
    matcher = _Matcher(subgraph)
    read, released, kept = set(subgraph.outputs), set[int](), []
    for old in reversed(subgraph.operators):
        if not released.isdisjoint(old.outputs) and read.isdisjoint(old.outputs) and old.kind in _PARTS:
            released.update(old.inputs)
            continue
        kept.append(matcher.dilation(old) or matcher.list_update(old) or old)
        read.update(kept[-1].inputs)
        released.update(() if kept[-1] is old else old.inputs)
    return kept[::-1]


class _Matcher:
    def __init__(self, subgraph: Subgraph) -> None:
        self._subgraph = subgraph
        self._makers = {operator.outputs[0]: operator for operator in subgraph.operators if len(operator.outputs) == 1}

    def dilation(self, last: StoredOperator) -> StoredOperator | None:
        """SPACE_TO_BATCH_ND, a convolution and BATCH_TO_SPACE_ND are a dilated convolution."""
        middle = _is(last, 3, "BATCH_TO_SPACE_ND") and self._maker(last.inputs[0], 3, "CONV_2D", "DEPTHWISE_CONV_2D")
        if not middle or not (first := self._maker(middle.inputs[0], 3, "SPACE_TO_BATCH_ND")):
            return None
        block, pads, crops = map(self._integers, (*first.inputs[1:], last.inputs[2]))
        if (len(block), len(pads), len(crops)) != (2, 4, 4) or block != self._integers(last.inputs[1]):
            return None
        options = middle.option_values
        plain = ("padding", "stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor")  # padding 1 is VALID
        if any(options.get(name) != 1 for name in plain) or not all(0 <= crop <= pad for crop, pad in zip(crops, pads)):
            return None
        if not all(self._alike(operator.inputs[0], *operator.outputs) for operator in (first, last)):
            return None
        top, bottom, left, right = (pad - crop for pad, crop in zip(pads, crops))
        changes = {"dilation_h_factor": block[0], "dilation_w_factor": block[1], "pads": ((top, bottom), (left, right))}
        inputs = [first.inputs[0], *middle.inputs[1:]]
        return replace(middle, inputs=inputs, outputs=last.outputs, option_values=options | changes)

    def list_update(self, join: StoredOperator) -> StoredOperator | None:
        """`concat(x[:i], item, x[i + 1:])` is how a Keras loop stores a step. As an update, its shape stays known."""
        if not _is(join, 3, "CONCATENATION") or any(join.options("Concatenation").values()):
            return None
        head, tail = (self._maker(join.inputs[place], 3, "SLICE") for place in (0, 2))
        if not head or not tail or head.inputs[0] != tail.inputs[0]:
            return None
        whole, start, sizes = head.inputs
        _, resume, rest = tail.inputs
        item = join.inputs[1]
        if set(self._integers(start)) != {0} or set(self._integers(rest)) != {-1}:
            return None
        index, following = self._leading(sizes, -1), self._leading(resume, 0)
        step = following is not None and self._maker(following, 2, "ADD")
        if not step or self._origin(step.inputs[0]) != index or self._integers(step.inputs[1]) != [1]:
            return None
        if any(step.options("Add").values()) or self._subgraph.tensor(item).signature[:1] != (1,):
            return None
        if not self._alike(whole, *join.inputs, *join.outputs):
            return None
        # An update moves its start into range, so `[i, -1, ...]` serves as `[i, 0, ...]`.
        return replace(join, kind="DYNAMIC_UPDATE_SLICE", inputs=[whole, item, sizes])

    def _leading(self, vector: int, filler: int) -> int | None:
        """The tensor `i`, if the vector is `[i, filler, ...]`."""
        join = self._maker(vector, 2, "CONCATENATION")
        return self._origin(join.inputs[0]) if join and set(self._integers(join.inputs[1])) == {filler} else None

    def _origin(self, index: int) -> int:
        reshape = self._maker(index, 2, "RESHAPE", "EXPAND_DIMS")
        return reshape.inputs[0] if reshape else index

    def _maker(self, index: int, inputs: int, *kinds: str) -> StoredOperator | None:
        operator = self._makers.get(index)
        return operator if operator and _is(operator, inputs, *kinds) else None

    def _integers(self, index: int) -> list[int]:
        """The values of a small constant, and none for any other tensor."""
        value = self._subgraph.tensor(index).contents
        return value.ravel().tolist() if value is not None and value.dtype.kind == "i" and value.size <= 8 else []

    def _alike(self, *indices: int) -> bool:
        return len({self._subgraph.tensor(index).info.quantization for index in indices}) == 1


def _is(operator: StoredOperator, inputs: int, *kinds: str) -> bool:
    return (
        operator.kind in kinds
        and not operator.is_custom
        and (len(operator.inputs), len(operator.outputs)) == (inputs, 1)
    )
