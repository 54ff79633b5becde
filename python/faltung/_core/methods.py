"""The ops as methods and operators of a tensor."""

from faltung import _native
from faltung._core import typed_tensors
from faltung._ops import (
    arithmetic,
    assemble,
    compare,
    complex_parts,
    convert,
    factories,
    interop,
    ordering,
    picking,
    products,
    random,
    reduce,
    spectral,
    subscript,
    unary,
    views,
)
from faltung._ops.arguments import bare, factor_first, in_place, unary_in_place
from faltung._ops.operators import augmented, forward, reflected


class Methods(_native.TensorBase):
    """The base of `Tensor`. It only gives names to what `_ops` defines."""

    # Operators
    __neg__ = unary.neg
    __abs__ = unary.abs
    __invert__ = compare.bitwise_not
    __matmul__ = forward(_native.matmul)
    __rmatmul__ = reflected(_native.matmul)
    __add__ = forward("add")
    __radd__ = reflected("add")
    __iadd__ = augmented("add")
    __sub__ = forward("sub")
    __rsub__ = reflected("sub")
    __isub__ = augmented("sub")
    __mul__ = forward("mul")
    __rmul__ = reflected("mul")
    __imul__ = augmented("mul")
    __truediv__ = forward("div")
    __rtruediv__ = reflected("div")
    __itruediv__ = augmented("div")
    __floordiv__ = forward("floor_divide")
    __rfloordiv__ = reflected("floor_divide")
    __ifloordiv__ = augmented("floor_divide")
    __mod__ = forward("remainder")
    __rmod__ = reflected("remainder")
    __imod__ = augmented("remainder")
    __pow__ = forward("pow")
    __rpow__ = reflected("pow")
    __ipow__ = augmented("pow")
    __and__ = forward("bitwise_and")
    __rand__ = reflected("bitwise_and")
    __iand__ = augmented("bitwise_and")
    __or__ = forward("bitwise_or")
    __ror__ = reflected("bitwise_or")
    __ior__ = augmented("bitwise_or")
    __xor__ = forward("bitwise_xor")
    __rxor__ = reflected("bitwise_xor")
    __ixor__ = augmented("bitwise_xor")
    __hash__ = object.__hash__
    __eq__ = forward("eq")  # type: ignore[assignment]
    __ne__ = forward("ne")  # type: ignore[assignment]
    __lt__ = forward("lt")
    __le__ = forward("le")
    __gt__ = forward("gt")
    __ge__ = forward("ge")

    # Arithmetic
    add = arithmetic.add
    add_ = factor_first(arithmetic.add_, "alpha", operands=1)
    sub = subtract = arithmetic.sub
    sub_ = arithmetic.sub_
    mul = multiply = arithmetic.mul
    mul_ = arithmetic.mul_
    div = divide = true_divide = arithmetic.div
    div_ = arithmetic.div_
    floor_divide = arithmetic.floor_divide
    remainder = arithmetic.remainder
    remainder_ = arithmetic.remainder_
    fmod = arithmetic.fmod
    fmod_ = arithmetic.fmod_
    pow = arithmetic.pow
    pow_ = arithmetic.pow_
    addcmul = arithmetic.addcmul
    addcmul_ = factor_first(arithmetic.addcmul_, "value", operands=2)
    addcdiv = arithmetic.addcdiv
    addcdiv_ = factor_first(arithmetic.addcdiv_, "value", operands=2)
    lerp = arithmetic.lerp
    lerp_ = arithmetic.lerp_
    maximum = arithmetic.maximum
    minimum = arithmetic.minimum
    clamp = clip = arithmetic.clamp
    clamp_ = clip_ = arithmetic.clamp_
    clamp_min = arithmetic.clamp_min
    clamp_min_ = arithmetic.clamp_min_
    clamp_max = arithmetic.clamp_max
    clamp_max_ = arithmetic.clamp_max_
    atan2 = arithmetic.atan2
    logaddexp = arithmetic.logaddexp
    xlogy = arithmetic.xlogy

    # Elementwise functions
    abs = unary.abs
    abs_ = unary_in_place("abs")
    neg = unary.neg
    neg_ = unary_in_place("neg")
    sign = unary.sign
    sign_ = unary_in_place("sign")
    square = unary.square
    square_ = unary_in_place("square")
    reciprocal = unary.reciprocal
    reciprocal_ = unary_in_place("reciprocal")
    sqrt = unary.sqrt
    sqrt_ = unary_in_place("sqrt")
    rsqrt = unary.rsqrt
    rsqrt_ = unary_in_place("rsqrt")
    exp = unary.exp
    exp_ = unary_in_place("exp")
    expm1 = unary.expm1
    expm1_ = unary_in_place("expm1")
    log = unary.log
    log_ = unary_in_place("log")
    log1p = unary.log1p
    log1p_ = unary_in_place("log1p")
    log2 = unary.log2
    log2_ = unary_in_place("log2")
    log10 = unary.log10
    log10_ = unary_in_place("log10")
    sin = unary.sin
    sin_ = unary_in_place("sin")
    cos = unary.cos
    cos_ = unary_in_place("cos")
    tan = unary.tan
    tan_ = unary_in_place("tan")
    asin = unary.asin
    asin_ = unary_in_place("asin")
    acos = unary.acos
    acos_ = unary_in_place("acos")
    atan = unary.atan
    atan_ = unary_in_place("atan")
    sinh = unary.sinh
    sinh_ = unary_in_place("sinh")
    cosh = unary.cosh
    cosh_ = unary_in_place("cosh")
    tanh = unary.tanh
    tanh_ = unary.tanh_
    erf = unary.erf
    erf_ = unary_in_place("erf")
    sigmoid = unary.sigmoid
    sigmoid_ = unary.sigmoid_
    relu = unary.relu
    relu_ = unary.relu_
    floor = unary.floor
    floor_ = unary_in_place("floor")
    ceil = unary.ceil
    ceil_ = unary_in_place("ceil")
    trunc = unary.trunc
    trunc_ = unary_in_place("trunc")
    round = unary.round
    round_ = in_place(unary.round)
    frac = unary.frac
    frac_ = in_place(unary.frac)
    nan_to_num = unary.nan_to_num
    nan_to_num_ = in_place(unary.nan_to_num)
    exp2 = unary.exp2
    sinc = unary.sinc
    logit = unary.logit
    atanh = unary.atanh
    deg2rad = unary.deg2rad
    rad2deg = unary.rad2deg

    # Comparisons and logic
    eq = compare.eq
    eq_ = in_place(compare.eq)
    ne = compare.ne
    ne_ = in_place(compare.ne)
    lt = compare.lt
    lt_ = in_place(compare.lt)
    le = compare.le
    le_ = in_place(compare.le)
    gt = compare.gt
    gt_ = in_place(compare.gt)
    ge = compare.ge
    ge_ = in_place(compare.ge)
    logical_and = compare.logical_and
    logical_and_ = in_place(compare.logical_and)
    logical_or = compare.logical_or
    logical_or_ = in_place(compare.logical_or)
    logical_xor = compare.logical_xor
    logical_xor_ = in_place(compare.logical_xor)
    logical_not = compare.logical_not
    logical_not_ = in_place(compare.logical_not)
    bitwise_and = compare.bitwise_and
    bitwise_or = compare.bitwise_or
    bitwise_xor = compare.bitwise_xor
    bitwise_not = compare.bitwise_not
    isnan = compare.isnan
    isinf = compare.isinf
    isfinite = compare.isfinite
    isclose = compare.isclose
    allclose = compare.allclose
    equal = compare.equal

    # Reductions
    sum = reduce.sum
    mean = reduce.mean
    prod = reduce.prod
    nansum = reduce.nansum
    nanmean = reduce.nanmean
    amax = reduce.amax
    amin = reduce.amin
    any = reduce.any
    all = reduce.all
    count_nonzero = reduce.count_nonzero
    var = reduce.var
    std = reduce.std
    norm = reduce.norm
    dist = reduce.dist
    renorm = reduce.renorm
    renorm_ = reduce.renorm_
    logsumexp = reduce.logsumexp
    softmax = reduce.softmax
    log_softmax = reduce.log_softmax
    cumsum = reduce.cumsum
    cumprod = reduce.cumprod

    # Order
    max = ordering.max
    min = ordering.min
    argmax = ordering.argmax
    argmin = ordering.argmin
    sort = ordering.sort
    argsort = ordering.argsort
    topk = ordering.topk
    kthvalue = ordering.kthvalue
    median = ordering.median
    quantile = ordering.quantile
    bincount = ordering.bincount
    histc = ordering.histc
    unique = ordering.unique

    # Products and transforms
    matmul = products.matmul
    mm = products.mm
    bmm = products.bmm
    mv = products.mv
    dot = products.dot
    outer = products.outer
    addmm = products.addmm
    baddbmm = products.baddbmm
    trace = products.trace
    stft = spectral.stft
    angle = complex_parts.angle
    conj = complex_parts.conj

    # Views
    view = views.view
    view_as = views.view_as
    reshape = bare(views.reshape)
    reshape_as = views.reshape_as
    flatten = bare(views.flatten)
    ravel = views.ravel
    unflatten = views.unflatten
    squeeze = views.squeeze
    squeeze_ = views.squeeze_
    unsqueeze = views.unsqueeze
    unsqueeze_ = views.unsqueeze_
    permute = bare(views.permute)
    transpose = swapaxes = bare(views.transpose)
    transpose_ = views.transpose_
    t = views.t
    t_ = views.t_
    movedim = moveaxis = views.movedim
    expand = views.expand
    expand_as = views.expand_as
    broadcast_to = bare(views.broadcast_to)
    narrow = bare(views.narrow)
    select = bare(views.select)
    split = views.split_method
    chunk = views.chunk
    tensor_split = views.tensor_split
    unbind = views.unbind
    unfold = views.unfold
    as_strided = views.as_strided
    diagonal = views.diagonal

    # Rearranged copies
    repeat = assemble.repeat
    tile = assemble.tile
    repeat_interleave = assemble.repeat_interleave
    flip = assemble.flip
    fliplr = assemble.fliplr
    flipud = assemble.flipud
    rot90 = assemble.rot90
    roll = assemble.roll
    diff = assemble.diff
    tril = assemble.tril
    tril_ = in_place(assemble.tril)
    triu = assemble.triu
    triu_ = in_place(assemble.triu)
    diag = assemble.diag
    diag_embed = assemble.diag_embed
    fill_diagonal_ = assemble.fill_diagonal_

    # Masks and indices
    where = picking.where_else
    masked_fill = picking.masked_fill
    masked_fill_ = in_place(picking.masked_fill)
    masked_select = picking.masked_select
    nonzero = picking.nonzero
    argwhere = picking.argwhere
    gather = picking.gather
    take = picking.take
    take_along_dim = picking.take_along_dim
    index_select = picking.index_select
    scatter = picking.scatter
    scatter_ = picking.scatter_
    scatter_add = picking.scatter_add
    scatter_add_ = picking.scatter_add_
    index_add = picking.index_add
    index_add_ = picking.index_add_
    index_copy = picking.index_copy
    index_copy_ = picking.index_copy_
    index_fill = picking.index_fill
    index_fill_ = picking.index_fill_
    index_put_ = subscript.index_put_

    # Random numbers
    uniform_ = random.uniform_
    normal_ = random.normal_
    random_ = random.random_
    exponential_ = random.exponential_
    bernoulli = random.bernoulli
    bernoulli_ = random.bernoulli_
    multinomial = random.multinomial

    # New tensors like this one
    new = factories.new
    new_empty = factories.new_empty
    new_zeros = factories.new_zeros
    new_ones = factories.new_ones
    new_full = factories.new_full
    new_tensor = factories.new_tensor

    # Copies and conversions. They come last because some hide the names of Python's types.
    numpy = interop.numpy
    tolist = interop.tolist
    clone = bare(convert.clone)
    detach = bare(convert.detach)
    detach_ = convert.detach_
    pin_memory = convert.pin_memory
    copy_ = convert.copy_
    fill_ = convert.fill_
    zero_ = convert.zero_
    contiguous = convert.contiguous
    is_contiguous = convert.is_contiguous
    is_floating_point = convert.is_floating_point
    to = convert.to
    type_as = convert.type_as
    cpu = convert.cpu
    cuda = convert.cuda
    float = convert.to_float
    double = convert.to_double
    char = convert.to_char
    half = convert.to_half
    bfloat16 = convert.to_bfloat16
    long = int = convert.to_long
    short = convert.to_short
    byte = convert.to_byte
    bool = convert.to_bool
    type = typed_tensors.tensor_type
