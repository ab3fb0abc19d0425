"""Finding where each row's trunk ends.

A tree's *crown*, the splits that most tiles reach, is applied to all lanes at once; the trunks go on from there.
"""

from typing import Any, Final

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from credalpc.engine.kernel import inline
from credalpc.engine.simd import LANES
from credalpc.engine.structs import Reals, SmallIntegers
from credalpc.model.leaves.forest.record import Forest, position
from credalpc.model.leaves.locating import as_small, codes_of

# A split is where its feature's codes start, its threshold, and the two targets. A target is the start of
# another split, or minus two minus the number of a cell's outcome.
SPLIT_FIELDS: Final = 4
# In a crown the split's own start follows, then bits: a code also goes right if those, rotated left by it,
# begin with a 1.
CROWN_FIELDS: Final = 6
MOST_IN_GROUP: Final = 8
# With fewer rows than this, a crown costs more than it saves.
_FEW = 8
_CODES = ir.VectorType(ir.IntType(32), LANES)


def _lower_crown(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    splits, count, codes, at, rotating = arguments
    zero, at = ir.Constant(_CODES, None), builder.bitcast(at, _CODES.as_pointer())
    rotate = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_CODES, [_CODES] * 3), f"llvm.fshl.v{LANES}i32"
    )
    current = cgutils.alloca_once_value(builder, builder.load(at, align=4))
    with cgutils.for_range(builder, count) as loop:
        split = builder.gep(splits, [builder.mul(loop.index, count.type(CROWN_FIELDS))])
        fields = [builder.load(builder.gep(split, [count.type(field)])) for field in range(CROWN_FIELDS)]
        _, threshold, left, right, node, bits = (
            builder.shuffle_vector(builder.insert_element(zero, field, field.type(0)), zero, zero)
            for field in fields
        )
        code = builder.load(builder.bitcast(builder.gep(codes, [fields[0]]), _CODES.as_pointer()), align=4)
        marked = builder.icmp_signed("<", builder.call(rotate, [bits, bits, code]), zero)
        past = builder.or_(
            builder.icmp_signed(">", code, threshold), builder.select(rotating, marked, marked.type(None))
        )
        here = builder.load(current)
        moves = builder.and_(builder.icmp_signed(">=", code, zero), builder.icmp_signed("==", here, node))
        builder.store(builder.select(moves, builder.select(past, right, left), here), current)
    builder.store(builder.load(current), at, align=4)
    return context.get_dummy_value()


def _type_crown(context: Any, splits: Any, count: Any, codes: Any, at: Any, rotating: Any) -> Any:
    """Move each lane's node in ``at`` through a crown. The bits are read only if ``rotating``."""
    return types.void(splits, types.int64, codes, at, types.boolean), _lower_crown


_crown: Any = intrinsic(_type_crown)


@inline
def descend(forest: Forest, memory: Reals, tile: Reals, live: int, first: int, trees: int) -> SmallIntegers:
    """Each lane's last target in each tree of a group: a cell, or the split at which its fork starts.

    Below the crowns, all wait in one queue, so that their cache misses overlap and nothing branches.
    """
    at, queue = as_small(memory + forest.at_targets), as_small(memory + forest.at_queue)
    codes, splits, categories, size = codes_of(tile), forest.splits, forest.categories, 0
    for member in range(trees):
        own, start = at + member * LANES, forest.crown_starts[first + member]
        crown, count = forest.crowns + CROWN_FIELDS * start, forest.crown_starts[first + member + 1] - start
        root = forest.roots[first + member]
        for lane in range(LANES):
            own[lane] = root
        if live >= _FEW and categories:
            _crown(crown, count, codes, own, True)
        elif live >= _FEW:
            _crown(crown, count, codes, own, False)
        for place in range(member * LANES, member * LANES + live):
            queue[size] = place
            size += at[place] >= 0
    positions, index = forest.positions + first * categories, 0
    while index < size:
        place = queue[index]
        here = at[place]
        split, order = splits + here, positions + place // LANES * categories
        code = position(int(codes[split[0] + place % LANES]), order, categories)
        target = split[2 + (code > split[1])]
        at[place], queue[size] = target if code >= 0 else here, place
        index, size = index + 1, size + ((target | code) >= 0)
    return at
