# mypy: ignore-errors
"""The types and instructions behind ``lanes``, through Numba's extension interface."""

import operator
from inspect import Parameter, Signature

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import (
    lower_builtin,
    lower_getattr,
    make_attribute_wrapper,
    models,
    register_model,
    type_callable,
)

from tandemfit._engine import lanes

_DOUBLE, _INT = ir.DoubleType(), ir.IntType(32)
_VECTOR = ir.VectorType(_DOUBLE, lanes.WIDTH)
_ZERO = ir.Constant(_VECTOR, None)
_LINE = 64


class _LanesType(types.Type):
    pass


class _GridType(types.Type):
    pass


_LANES, _GRID = _LanesType("Lanes"), _GridType("Grid")
_NUMBER = _LANES, types.float64
_SIZES = "rows", "columns", "down", "across"


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager, kind):
        super().__init__(manager, kind, _VECTOR)


@register_model(_GridType)
class _GridModel(models.StructModel):
    def __init__(self, manager, kind):
        sizes = [(name, types.intp) for name in _SIZES]
        owner, data = types.MemInfoPointer(types.byte), types.CPointer(types.float64)
        super().__init__(manager, kind, [("owner", owner), ("data", data), *sizes])


def _define(functions, result, *signatures):
    """Give each function these argument types, and the instructions that ``emit`` makes."""

    def typer(*given):
        given = tuple(map(_plain, given))
        return result(*given) if given in signatures else None

    # Numba binds a call to the parameters that it reads here.
    only = Parameter.POSITIONAL_ONLY
    typer.__signature__ = Signature([Parameter(f"_{i}", only) for i in range(len(signatures[0]))])

    def register(emit):
        for function in functions:
            type_callable(function)(lambda _: typer)
            for signature in signatures:
                lower_builtin(function, *signature)(emit)

    return register


def _plain(kind):
    if isinstance(kind, types.BaseTuple):
        return types.BaseTuple.from_types([types.unliteral(item) for item in kind])
    return types.unliteral(kind)


def _vector(builder, value):
    if value.type == _VECTOR:
        return value
    zero = ir.Constant(ir.VectorType(value.type, lanes.WIDTH), None)
    first = builder.insert_element(zero, value, _INT(0))
    return builder.shuffle_vector(first, zero, ir.Constant(ir.VectorType(_INT, lanes.WIDTH), None))


def _lanewise(functions, signatures, emit):
    @_define(functions, _LANES, *signatures)
    def _(context, builder, signature, arguments):
        return emit(builder, *(_vector(builder, value) for value in arguments))


def _call(builder, name, result, *arguments):
    kind = ir.FunctionType(result, [value.type for value in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _builtin(name):
    return lambda builder, x: _call(builder, f"llvm.{name}.v{lanes.WIDTH}f64", _VECTOR, x)


_ONE = [(_LANES,)]
_TWO = [(_LANES, _LANES), (_LANES, types.float64), (types.float64, _LANES)]
_lanewise([operator.add, operator.iadd], _TWO, ir.IRBuilder.fadd)
_lanewise([operator.sub, operator.isub], _TWO, ir.IRBuilder.fsub)
_lanewise([operator.mul, operator.imul], _TWO, ir.IRBuilder.fmul)
_lanewise([operator.truediv], _TWO, ir.IRBuilder.fdiv)
_lanewise([operator.gt], _TWO, lambda b, x, y: b.uitofp(b.fcmp_ordered(">", x, y), _VECTOR))
_lanewise([operator.neg], _ONE, ir.IRBuilder.fneg)
_lanewise([abs], _ONE, _builtin("fabs"))
_lanewise([lanes.root], _ONE, _builtin("sqrt"))
_lanewise([lanes.spread], [(types.float64,)], lambda _, x: x)
_lanewise(
    [lanes.where],
    [(_LANES, yes, no) for yes in _NUMBER for no in _NUMBER],
    lambda b, condition, yes, no: b.select(b.fcmp_ordered("!=", condition, _ZERO), yes, no),
)


@_define([lanes.total], types.float64, *_ONE)
def _total(context, builder, signature, arguments):
    terms = [builder.extract_element(arguments[0], _INT(lane)) for lane in range(lanes.WIDTH)]
    while len(terms) > 1:
        terms = list(map(builder.fadd, terms[::2], terms[1::2]))
    return terms[0]


def _fields(context, builder, value=None):
    return cgutils.create_struct_proxy(_GRID)(context, builder, value=value)


@_define([lanes.grid], _GRID, (types.intp, types.intp))
def _grid(context, builder, signature, arguments):
    result = _fields(context, builder)
    result.rows, result.columns = rows, columns = arguments
    result.across = rows.type(lanes.WIDTH)
    result.down = builder.mul(columns, result.across)
    size = builder.mul(builder.mul(rows, columns), rows.type(_LINE))
    result.owner = context.nrt.meminfo_alloc_aligned(builder, size, _LINE)
    data = context.nrt.meminfo_data(builder, result.owner)
    cgutils.memset(builder, data, size, 0)
    result.data = builder.bitcast(data, _DOUBLE.as_pointer())
    return result._getvalue()


make_attribute_wrapper(_GridType, "rows", "rows")
make_attribute_wrapper(_GridType, "columns", "columns")


@infer_getattr
class _GridAttributes(AttributeTemplate):
    key = _GridType

    def resolve_T(self, _):
        return _GRID


@lower_getattr(_GridType, "T")
def _transposed(context, builder, kind, value):
    old, new = _fields(context, builder, value), _fields(context, builder, value)
    new.rows, new.columns, new.down, new.across = old.columns, old.rows, old.across, old.down
    context.nrt.incref(builder, _GRID, value)
    return new._getvalue()


def _address(context, builder, value, index):
    grid = _fields(context, builder, value)
    row, column, *lane = cgutils.unpack_tuple(builder, index)
    offset = builder.add(builder.mul(row, grid.down), builder.mul(column, grid.across))
    entry = builder.gep(grid.data, [offset])
    return builder.gep(entry, lane) if lane else builder.bitcast(entry, _VECTOR.as_pointer())


def _load(context, builder, signature, arguments):
    return builder.load(_address(context, builder, *arguments), align=8)


def _store(context, builder, signature, arguments):
    grid, index, value = arguments
    value = _vector(builder, value) if len(signature.args[1]) == 2 else value
    builder.store(value, _address(context, builder, grid, index), align=8)
    return context.get_dummy_value()


_ENTRY, _LANE = types.UniTuple(types.intp, 2), types.UniTuple(types.intp, 3)
_define([operator.getitem], _LANES, (_GRID, _ENTRY))(_load)
_define([operator.getitem], types.float64, (_GRID, _LANE))(_load)
_STORED = (_GRID, _ENTRY, _LANES), (_GRID, _ENTRY, types.float64), (_GRID, _LANE, types.float64)
_define([operator.setitem], types.none, *_STORED)(_store)

_STRIDED = types.Array(types.float64, 2, "A", readonly=True, aligned=False)


def _bring(context, builder, entry):
    for_reading, keep_near, as_data = _INT(0), _INT(2), _INT(1)
    entry = builder.bitcast(entry, cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), entry, for_reading, keep_near, as_data)
    return context.get_dummy_value()


@_define([lanes.prefetch], types.none, (_STRIDED, types.intp, types.intp))
def _prefetch(context, builder, signature, arguments):
    matrix = context.make_array(_STRIDED)(context, builder, arguments[0])
    entry = cgutils.get_item_pointer(context, builder, _STRIDED, matrix, arguments[1:])
    return _bring(context, builder, entry)


_FLAT = types.Array(types.float64, 1, "C", aligned=False)
_READ = [_FLAT.copy(kind, readonly=True) for kind in (types.float64, types.intp, types.uint32)]


@_define([lanes.prefetch_entry], types.none, *((kind, types.intp) for kind in _READ))
def _prefetch_entry(context, builder, signature, arguments):
    vector = context.make_array(signature.args[0])(context, builder, arguments[0])
    return _bring(context, builder, builder.gep(vector.data, arguments[1:]))


@_define([lanes.add_pair], types.none, (_FLAT, types.uint32, types.float64, types.float64))
def _add_pair(context, builder, signature, arguments):
    values, place, *terms = arguments
    pair = ir.Constant(ir.VectorType(_DOUBLE, 2), None)
    for lane, term in enumerate(terms):
        pair = builder.insert_element(pair, term, _INT(lane))
    data = context.make_array(_FLAT)(context, builder, values).data
    entry = builder.gep(data, [builder.zext(place, ir.IntType(64))])
    entry = builder.bitcast(entry, pair.type.as_pointer())
    builder.store(builder.fadd(builder.load(entry, align=1), pair), entry, align=1)
    return context.get_dummy_value()


def _entries(context, builder, kind, stack, first, i, j):
    """For each lane, whether it has a matrix, and the entry's address there or in the last."""
    stack = context.make_array(kind)(context, builder, stack)
    length, rows, columns = cgutils.unpack_tuple(builder, stack.shape)
    entry = builder.gep(stack.data, [builder.add(builder.mul(i, columns), j)])
    size, last = builder.mul(rows, columns), builder.sub(length, length.type(1))
    for lane in range(lanes.WIDTH):
        matrix = builder.add(first, first.type(lane))
        real = builder.icmp_signed("<", matrix, length)
        yield real, builder.gep(entry, [builder.mul(builder.select(real, matrix, last), size)])


_PLACE = types.intp, types.intp, types.intp
_STACK = types.Array(types.float64, 3, "C", aligned=False)


@_define([lanes.fetch], _LANES, (_STACK.copy(readonly=True), *_PLACE))
def _fetch(context, builder, signature, arguments):
    values, reals = _ZERO, ir.Constant(ir.VectorType(ir.IntType(1), lanes.WIDTH), None)
    for lane, (real, entry) in enumerate(_entries(context, builder, signature.args[0], *arguments)):
        values = builder.insert_element(values, builder.load(entry, align=1), _INT(lane))
        reals = builder.insert_element(reals, real, _INT(lane))
    return builder.select(reals, values, _ZERO)


@_define([lanes.put], types.none, (_STACK, *_PLACE, _LANES))
def _put(context, builder, signature, arguments):
    *place, values = arguments
    # Backwards, so that the last matrix's own lane overwrites the idle ones.
    for lane, (_, entry) in reversed([*enumerate(_entries(context, builder, _STACK, *place))]):
        builder.store(builder.extract_element(values, _INT(lane)), entry, align=1)
    return context.get_dummy_value()


def _piece(context, builder, kind, stack, b, i, j):
    """The address of a row's j-th eight numbers, their alignment, and which lie inside the row."""
    stack = context.make_array(kind)(context, builder, stack)
    _, rows, columns = cgutils.unpack_tuple(builder, stack.shape)
    column = builder.mul(j, j.type(lanes.WIDTH))
    offset = builder.add(builder.mul(builder.add(builder.mul(b, rows), i), columns), column)
    address = builder.bitcast(builder.gep(stack.data, [offset]), _VECTOR.as_pointer())
    places = ir.Constant(ir.VectorType(j.type, lanes.WIDTH), list(range(lanes.WIDTH)))
    inside = builder.icmp_signed("<", places, _vector(builder, builder.sub(columns, column)))
    return address, _INT(1), inside


@_define([lanes.load], _LANES, (_STACK, *_PLACE), (_STACK.copy(readonly=True), *_PLACE))
def _load_piece(context, builder, signature, arguments):
    piece = _piece(context, builder, signature.args[0], *arguments)
    return _call(builder, f"llvm.masked.load.v{lanes.WIDTH}f64.p0", _VECTOR, *piece, _ZERO)


@_define([lanes.store], types.none, (_STACK, *_PLACE, _LANES))
def _store_piece(context, builder, signature, arguments):
    *place, values = arguments
    piece = _piece(context, builder, _STACK, *place)
    stack = context.make_array(_STACK)(context, builder, place[0])
    end = builder.bitcast(builder.gep(stack.data, [stack.nitems]), piece[0].type)
    fits = builder.icmp_unsigned("<=", builder.gep(piece[0], [_INT(1)]), end)
    with builder.if_else(fits, likely=True) as (within, at_the_end):
        with within:
            builder.store(values, piece[0], align=1)
        with at_the_end:
            _call(builder, f"llvm.masked.store.v{lanes.WIDTH}f64.p0", ir.VoidType(), values, *piece)
    return context.get_dummy_value()
