"""glibc's vector versions of libm's functions. Where they exist, loops that call those functions vectorise.

They are good to 4 units in the last place, as NumPy's are, and may round differently from the scalar ones.
"""

from collections.abc import Iterator, Sequence

from llvmlite import ir

from jitgrad.backends.cpu.foreign import vector_function
from jitgrad.backends.cpu.lanes import part_of
from jitgrad.processor import cpu

# Not cbrt, from which people expect whole numbers.
_OFFERED = "sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh pow erf erfc".split()
# The letter in a symbol's name, the width in bits, and the features of the CPU that it needs.
_INSTRUCTION_SETS = (("d", 256, {"+avx2", "+fma"}), ("e", 512, {"+avx512f"}))


def declare_pure(module: ir.Module, signature: ir.FunctionType, symbol: str) -> ir.Function:
    function = ir.Function(module, signature, symbol)
    function.attributes.add("readnone")
    function.attributes.add("nounwind")
    return function


def _versions(module: ir.Module, name: str, element: ir.Type, arity: int) -> Iterator[ir.Function]:
    """Narrowest first."""
    bits = 64 if isinstance(element, ir.DoubleType) else 32
    if (name if bits == 64 else name.removesuffix("f")) not in _OFFERED:
        return
    for letter, width, features in _INSTRUCTION_SETS:
        symbol, vector = f"_ZGV{letter}N{width // bits}{'v' * arity}_{name}", ir.VectorType(element, width // bits)
        if features <= set(cpu()[2].split(",")) and vector_function(symbol):
            if f"jitgrad_{symbol}" not in module.globals:
                declare_pure(module, ir.FunctionType(vector, [vector] * arity), f"jitgrad_{symbol}")
            yield module.globals[f"jitgrad_{symbol}"]


def offer_vector_versions(function: ir.Function) -> None:
    """Tell LLVM's vectoriser what it may call in place of a function that has just been declared."""
    variants = []
    for version in _versions(function.module, function.name, function.return_value.type, len(function.args)):
        variants.append(f"_ZGV_LLVM_{version.name.removeprefix('jitgrad__ZGV')[1:]}({version.name})")
        # Something must refer to the declaration, or it is gone before the vectoriser runs.
        keeper = ir.GlobalVariable(function.module, version.type, f"keep_{version.name}")
        keeper.initializer, keeper.linkage = version, "weak"
    if variants:
        set.add(function.attributes, f'"vector-function-abi-variant"="{",".join(variants)}"')


def call_vector_version(builder: ir.IRBuilder, name: str, operands: Sequence[ir.Value]) -> ir.Value | None:
    """The function of vectors, if they are vectors and it has a version that fits."""
    if not isinstance(kind := operands[0].type, ir.VectorType):
        return None
    versions = {f.return_value.type.count: f for f in _versions(builder.module, name, kind.element, len(operands))}
    if kind.count in versions:
        return builder.call(versions[kind.count], operands)
    if not versions:
        return None
    if wider := [width for width in versions if width > kind.count]:
        result = builder.call(versions[wider[0]], [part_of(builder, x, 0, wider[0]) for x in operands])
        return part_of(builder, result, 0, kind.count)
    half = 1 << ((kind.count - 1).bit_length() - 1)  # The largest power of two below the count.
    low, high = (
        call_vector_version(builder, name, [part_of(builder, x, k, half) for x in operands]) for k in (0, half)
    )
    return part_of(builder, low, 0, kind.count, high)
