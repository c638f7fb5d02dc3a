"""Share a few long rows out: each part of the keys is streamed alone, and the parts' tuples are combined."""

from __future__ import annotations

from dataclasses import replace

from apollo_tvm.mdh.canonical import canonical
from apollo_tvm.mdh.form import Mdh, store
from apollo_tvm.mdh.streaming.form import Streamed
from relay_passes.expr.index import Axis, Index, flatten, product
from relay_passes.expr.scalar import Buffer, Fold, Scalar, apply, load


def in_parts(stream: Streamed, length: int, name: str) -> list[Mdh]:
    part = Axis("part", stream.key.extent.ceildiv(length))
    rows, decay = stream.kept[:-1], stream.decay

    def place(axes: tuple[Axis, ...]) -> Index:
        return flatten([axis.index for axis in axes], [axis.extent for axis in axes])

    def buffer(label: str, axes: tuple[Axis, ...]) -> Buffer:
        return Buffer(f"{name}.{label}", "float32", product(axis.extent for axis in axes))

    partials: dict[Fold, Scalar] = {}
    stores = []
    for n, fold in enumerate([stream.peak, *stream.sums]):
        axes = (part, *(stream.kept if fold is stream.mixture else rows))
        stores.append(store(buffer(str(n), axes), place(axes), fold))
        partials[fold] = load(stores[-1].buffer, stores[-1].offset)
    first = replace(stream, stores=tuple(stores), block=(stream.key, length))
    peak = load(peaks := buffer("peak", rows), place(rows))
    top = Mdh(rows, (part,), (store(peaks, place(rows), Fold("max", partials[stream.peak])),))
    repair = apply("exp", decay.exponent(partials[stream.peak], peak))
    sums = {fold: Fold("add", partials[fold] * repair) for fold in stream.sums}
    finished = stream.substituted({stream.peak: peak, **sums}).stores
    wide = tuple(each for each in finished if stream.column in each.offset.varies_with)
    narrow = tuple(each for each in finished if each not in wide)
    steps = [top, Mdh(stream.kept, (part,), wide), Mdh(rows, (part,), narrow)]
    return [
        first.substituted({part: stream.key.index // length}),
        *(canonical(mdh if mdh.folds else replace(mdh, reduced=())) for mdh in steps if mdh.stores),
    ]
