"""What is written in LLVM's own terms: pointers, register tiles and atomic counters."""

import platform
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

# A `float32 *` inside compiled code. Indexing one has no bounds check and no negative wrap.
Pointer = Any


class Registers(NamedTuple):
    """The vector unit, and the block of a matrix product that fills its registers."""

    lanes: int  # floats in a vector
    tile_rows: int
    tile_vectors: int


def registers_for(features: str) -> Registers:
    """Choose a tile whose sums, one row of B and one element of A all stay in registers."""
    enabled = set(features.split(","))
    if "+avx512f" in enabled:
        return Registers(lanes=16, tile_rows=6, tile_vectors=4)  # 29 of 32 registers
    if "+avx" in enabled:
        return Registers(lanes=8, tile_rows=6, tile_vectors=2)  # 15 of 16
    if "+sse2" in enabled:
        return Registers(lanes=4, tile_rows=4, tile_vectors=2)  # 12 of 16, with the product
    return Registers(lanes=4, tile_rows=4, tile_vectors=4)  # NEON: 24 of 32


def _target_features() -> str:
    if config.CPU_FEATURES is not None:
        return str(config.CPU_FEATURES)
    features = binding.get_host_cpu_features().flatten()
    return str(features if config.ENABLE_AVX else features.replace("+avx", "-avx"))


REGISTERS = registers_for(_target_features())
SQUARE = min(REGISTERS.lanes, 8)


@intrinsic  # type: ignore[untyped-decorator]
def at(typing_context: Any, base: Any, offset: Any) -> Any:
    """A pointer to `offset` floats past `base`, which is a pointer or a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = arguments[0]
        if isinstance(base, types.Array):
            start = context.make_array(base)(context, builder, start).data
        return builder.gep(start, [arguments[1]])

    return types.CPointer(types.float32)(base, types.intp), emit


@intrinsic  # type: ignore[untyped-decorator]
def multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """a b + c in float32. In a b + x y, LLVM would choose which product is not rounded."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.fmuladd.f32")
        return builder.call(function, arguments)

    return types.float32(types.float32, types.float32, types.float32), emit


def product_tile(rows: int, vectors: int, lanes: int) -> Any:
    """A compiled `tile(c, start, a, b, depth)`: C = start + A B for one block held in registers.

    The block is `rows` by `vectors * lanes`. Each operand is (pointer, row step, column step); only
    A may have a column step other than 1.
    """

    @intrinsic  # type: ignore[untyped-decorator]
    def tile(typing_context: Any, c: Any, start: Any, a: Any, b: Any, depth: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            _TileEmitter(builder, lanes).emit(rows, vectors, *arguments)
            return context.get_dummy_value()

        return types.none(c, start, a, b, types.intp), emit

    return tile


@intrinsic  # type: ignore[untyped-decorator]
def dot(typing_context: Any, a: Any, b: Any, count: Any) -> Any:
    """a · b over a whole number of vectors. Every caller gets the same order of additions."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _TileEmitter(builder, REGISTERS.lanes).emit_dot(*arguments)

    return types.float32(a, b, types.intp), emit


@intrinsic  # type: ignore[untyped-decorator]
def transpose_square(typing_context: Any, target: Any, source: Any) -> Any:
    """Store the transpose of a block of `SQUARE` by `SQUARE`. Operands are as for a tile."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _TileEmitter(builder, SQUARE).emit_transpose(*arguments)
        return context.get_dummy_value()

    return types.none(target, source), emit


class _TileEmitter:
    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder, self.lanes = builder, lanes
        self.vector = ir.VectorType(ir.FloatType(), lanes)
        self.multiply_add = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(self.vector, [self.vector] * 3),
            f"llvm.fmuladd.v{lanes}f32",
        )

    def emit(self, rows: int, vectors: int, c: Any, start: Any, a: Any, b: Any, depth: Any) -> None:
        builder = self.builder
        cells = [(i, j) for i in range(rows) for j in range(vectors)]
        sums = {cell: cgutils.alloca_once(builder, self.vector) for cell in cells}
        for cell in cells:
            builder.store(builder.load(self.vector_at(start, *cell), align=4), sums[cell])
        with cgutils.for_range(builder, depth) as loop:
            k = loop.index
            right = [builder.load(self.vector_at(b, k, j), align=4) for j in range(vectors)]
            for i in range(rows):
                left = self.broadcast(builder.load(self.element_at(a, i, k)))
                for j in range(vectors):
                    operands = [left, right[j], builder.load(sums[i, j])]
                    builder.store(builder.call(self.multiply_add, operands), sums[i, j])
        for cell in cells:
            builder.store(builder.load(sums[cell]), self.vector_at(c, *cell), align=4)

    def emit_dot(self, a: Any, b: Any, count: Any) -> Any:
        builder, lanes = self.builder, self.lanes
        sums = cgutils.alloca_once_value(builder, ir.Constant(self.vector, [0.0] * lanes))
        zero, step = cgutils.intp_t(0), cgutils.intp_t(lanes)
        with cgutils.for_range_slice(builder, zero, count, step) as (k, _):
            factors = [builder.load(self.vector_from(p, k), align=4) for p in (a, b)]
            builder.store(builder.call(self.multiply_add, [*factors, builder.load(sums)]), sums)
        total = builder.load(sums)
        while (half := total.type.count // 2) > 0:
            low, high = (self.pick(total, total, range(i, i + half)) for i in (0, half))
            total = builder.fadd(low, high)
        return builder.extract_element(total, ir.IntType(32)(0))

    def emit_transpose(self, target: Any, source: Any) -> None:
        """Interleaving the first half of the rows with the second, log₂ n times, transposes."""
        builder, n = self.builder, self.lanes
        rows = [builder.load(self.vector_at(source, i, 0), align=4) for i in range(n)]
        interleaved = [i // 2 + i % 2 * n for i in range(2 * n)]
        for _ in range(n.bit_length() - 1):
            pairs = zip(rows[: n // 2], rows[n // 2 :], strict=True)
            rows = [self.pick(*pair, interleaved[i : i + n]) for pair in pairs for i in (0, n)]
        for i, row in enumerate(rows):
            builder.store(row, self.vector_at(target, i, 0), align=4)

    def pick(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        indices = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(lanes))
        return self.builder.shuffle_vector(first, second, indices)

    def row_at(self, matrix: Any, row: Any) -> Any:
        pointer, row_step, _ = cgutils.unpack_tuple(self.builder, matrix)
        index = cgutils.intp_t(row) if isinstance(row, int) else row
        return self.builder.gep(pointer, [self.builder.mul(index, row_step)])

    def element_at(self, matrix: Any, row: Any, column: Any) -> Any:
        offset = self.builder.mul(column, self.builder.extract_value(matrix, 2))
        return self.builder.gep(self.row_at(matrix, row), [offset])

    def vector_at(self, matrix: Any, row: Any, vector: int) -> Any:
        return self.vector_from(self.row_at(matrix, row), cgutils.intp_t(vector * self.lanes))

    def vector_from(self, pointer: Any, offset: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(pointer, [offset]), self.vector.as_pointer())

    def broadcast(self, scalar: Any) -> Any:
        empty = ir.Constant(self.vector, ir.Undefined)
        single = self.builder.insert_element(empty, scalar, ir.IntType(32)(0))
        return self.pick(single, empty, [0] * self.lanes)


# A counter is one entry of an int64 array that threads share. A write also publishes all that
# its thread wrote before, to whichever thread reads the new value.
_X86 = platform.machine().lower() in ("x86_64", "amd64")


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    counters = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(counters.data, [arguments[1]])


@intrinsic  # type: ignore[untyped-decorator]
def read(typing_context: Any, counters: Any, index: Any) -> Any:
    """`counters[index]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        return builder.load_atomic(address, "acquire", 8, typ=ir.IntType(64))

    return types.int64(counters, types.intp), emit


@intrinsic  # type: ignore[untyped-decorator]
def raise_to(typing_context: Any, counters: Any, index: Any, value: Any) -> Any:
    """Raise `counters[index]` to `value`. Of all who try that, one alone gets True."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        before = builder.atomic_rmw("max", address, arguments[2], "acq_rel")
        return builder.icmp_signed("<", before, arguments[2])

    return types.boolean(counters, types.intp, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def relax(typing_context: Any) -> Any:
    """Tell the CPU that this loop only waits, so that it favours the core's other thread."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if _X86:
            kind = ir.FunctionType(ir.VoidType(), [])
            pause = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause")
            builder.call(pause, [])
        return context.get_dummy_value()

    return types.none(), emit


@intrinsic  # type: ignore[untyped-decorator]
def yield_core(typing_context: Any) -> Any:
    """Let the system run another thread on this core, if one is waiting."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
        kind = ir.FunctionType(ir.IntType(32), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])
        return context.get_dummy_value()

    return types.none(), emit
