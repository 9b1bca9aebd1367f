"""Each row is an instruction, C++ that makes nvcc emit it, and the result that CUDA documents for that C++."""

import math

import pytest
import torch
from torch.testing import assert_close

from tests.cuda.probing import Probe, words


def ptx(instruction):
    """An expression for one PTX instruction, whose %1, %2 and %3 are a, b and c."""
    sources = ", ".join(f'"r"(as<uint32_t>({name}))' for name in "abc")
    return f'[&] {{ T d; asm("{instruction};" : "=r"(reinterpret_cast<uint32_t&>(d)) : {sources}); return d; }}()'


def saturated(x):
    return x.nan_to_num(0).clamp(0, 1)


def whole(x, low=-(2**31), high=2**31 - 1):
    return x.nan_to_num(0).clamp(low, high)


def with_digits(x, digits, rounding):
    fraction, exponent = x.frexp()
    return rounding(fraction * 2**digits) * 2.0 ** (exponent.double() - digits)


def signed(x, bits=32):
    return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def unsigned(x, bits=32):
    return x % 2**bits


def bits_of(x):
    return int(torch.tensor(float(x)).view(torch.int32))


def dot(a, b, extend, width=8):
    return sum(extend(a >> width * i, width) * extend(b >> 8 * i, 8) for i in range(32 // width))


def reversed_bits(x):
    return int(f"{unsigned(x):032b}"[::-1], 2)


def flags(x, b, c):
    on = [x >> i & 1 for i in range(6)]
    pick = [(c, b), (c, b * 3), (7, b), (b, c * c), (9, b), (3, c)]
    first, second, third, fourth, fifth, sixth = (pair[bit] for pair, bit in zip(pick, on, strict=True))
    return first + second * third + fourth * fifth + sixth


def flags_in_cpp(shift):
    on = [f"a & {1 << shift + i}" for i in range(6)]
    return "({} ? b : c) + ({} ? b * 3 : c) * ({} ? b : 7) + ({} ? c * c : b) * ({} ? b : 9) + ({} ? c : 3)".format(*on)


# These get float64 tensors, and their results are rounded to the type.
FLOATS = [
    ("FMNMX R", "fmaxf(a, b)", lambda a, b, c: a.fmax(b)),
    ("FMNMX.NAN", ptx("max.NaN.f32 %0, %1, %2"), lambda a, b, c: a.maximum(b)),
    ("FMNMX.FTZ.NAN", ptx("min.ftz.NaN.f32 %0, %1, %2"), lambda a, b, c: a.minimum(b)),
    ("FADD.SAT", "__saturatef(a + b)", lambda a, b, c: saturated(a + b)),
    ("FMUL.SAT", "__saturatef(a * b)", lambda a, b, c: saturated(a * b)),
    ("FFMA.FTZ.SAT", ptx("fma.rn.ftz.sat.f32 %0, %1, %2, %3"), lambda a, b, c: saturated(a * b + c)),
    ("FADD.RZ", "__fadd_rz(a, b)", lambda a, b, c: with_digits(a + b, 24, torch.trunc)),
    ("FMUL.RM", "__fmul_rd(a, b)", lambda a, b, c: with_digits(a * b, 24, torch.floor)),
    ("FMUL.FTZ.D2", ptx("mul.ftz.f32 %0, %1, %2; mul.ftz.f32 %0, %0, 0.5"), lambda a, b, c: a * b / 2),
    ("FMUL.M4", "a * b * 4", lambda a, b, c: a * b * 4),
    ("FSETP.GT.XOR", "(a > b) != (b > c)", lambda a, b, c: (a > b) != (b > c)),
    ("FRND R", "rintf(a)", lambda a, b, c: a.round()),
    ("FRND.FLOOR", "floorf(a)", lambda a, b, c: a.floor()),
    ("FRND.CEIL", "ceilf(a)", lambda a, b, c: a.ceil()),
    ("FRND.TRUNC", "truncf(a)", lambda a, b, c: a.trunc()),
    ("FRND.F64.FLOOR", "floor(double(a) * b)", lambda a, b, c: (a * b).floor()),
    ("F2I.NTZ", "__float2int_rn(a)", lambda a, b, c: whole(a.round())),
    ("F2I.FLOOR.NTZ", "__float2int_rd(a)", lambda a, b, c: whole(a.floor())),
    ("F2I.U32.CEIL.NTZ", "__float2uint_ru(a)", lambda a, b, c: whole(a.ceil(), 0, 2**32 - 1)),
    ("F2I.S64 R", "__float2ll_rn(c * 1024)", lambda a, b, c: (c * 1024).round()),
    ("F2I.F64.TRUNC", "int(double(c) * c)", lambda a, b, c: (c * c).trunc()),
    ("F2F.F32.F64", "float(double(a) * b + c)", lambda a, b, c: a * b + c),
    ("F2F.BF16.F32", "__bfloat162float(__float2bfloat16(a))", lambda a, b, c: a.bfloat16()),
    ("F2F.F16.F64", "__half2float(__double2half(double(a) * b))", lambda a, b, c: (a * b).half()),
    ("F2FP.TF32", ptx("cvt.rn.tf32.f32 %0, %1"), lambda a, b, c: with_digits(a, 11, torch.round)),
    ("MUFU.TANH", ptx("tanh.approx.f32 %0, %1"), lambda a, b, c: a.tanh()),
    ("MUFU.LG2", ptx("lg2.approx.ftz.f32 %0, %1"), lambda a, b, c: a.log2()),
    ("MUFU.SQRT", ptx("sqrt.approx.ftz.f32 %0, %1"), lambda a, b, c: a.sqrt()),
]
PAIRS = [
    ("HMNMX2", "__hmin2(a, b)", lambda a, b, c: a.fmin(b)),
    ("HMNMX2", "__hmax2_nan(a, b)", lambda a, b, c: a.maximum(b)),
    ("HSET2", "__hgt2(a, b)", lambda a, b, c: a > b),
    ("HSET2", "as<T>(__hleu2_mask(a, b) & as<uint32_t>(c))", lambda a, b, c: c * ~(a > b)),
    ("HSETP2", "T(a.x > b.x ? a.x : c.x, a.y > b.y ? a.y : c.y)", lambda a, b, c: a.where(a > b, c)),
    ("HFMA2", "__hfma2_sat(a, b, c)", lambda a, b, c: saturated(a * b + c)),
    ("MUFU.TANH", "h2tanh_approx(a)", lambda a, b, c: a.tanh()),
    ("F2I", "T(int(a.x) / 2, int(a.y) / 2)", lambda a, b, c: (whole(a.trunc()) / 2).trunc()),
]
# These get one lane's signed words.
INTEGERS = [
    ("VIMNMX.RELU", "__vimin_s32_relu(a, b)", lambda a, b, c: max(min(a, b), 0)),
    ("VIADDMNMX.RELU", "__viaddmax_s32_relu(a, b, c)", lambda a, b, c: max(signed(a + b), c, 0)),
    ("VIMNMX3.RELU", "__vimin3_s32_relu(a, b, c)", lambda a, b, c: max(min(a, b, c), 0)),
    ("VIMNMX3.U32", "__vimax3_u32(a, b, c)", lambda a, b, c: max(a, b, c, key=unsigned)),
    ("ISETP.GT.XOR", "(a > 0) != (b > 0) ? c : a", lambda a, b, c: c if (a > 0) != (b > 0) else a),
    ("SHF.L.W", "__funnelshift_l(a, b, c)", lambda a, b, c: (b << 32 | unsigned(a)) << c % 32 >> 32),
    ("SHF.R.W", "__funnelshift_r(a, b, c)", lambda a, b, c: (b << 32 | unsigned(a)) >> c % 32),
    ("SHF.R.S64", "int64_t{a} * b >> (c & 63)", lambda a, b, c: a * b >> c % 64),
    ("SGXT.W", ptx("szext.wrap.s32 %0, %1, %3"), lambda a, b, c: signed(a, c % 32) if c % 32 else 0),
    ("SGXT.U32", ptx("szext.clamp.u32 %0, %1, %3"), lambda a, b, c: unsigned(a, min(c, 32))),
    ("BMSK.W", ptx("bmsk.wrap.b32 %0, %1, %3"), lambda a, b, c: 2 ** (c % 32) - 1 << a % 32),
    ("BMSK R", ptx("bmsk.clamp.b32 %0, 3, %3"), lambda a, b, c: 2**c - 1 << 3),
    ("BREV", "__brev(a)", lambda a, b, c: reversed_bits(a)),
    ("FLO.U32 R", "__clz(c)", lambda a, b, c: 32 - c.bit_length()),
    ("FLO.U32.SH", "__ffs(c)", lambda a, b, c: (c & -c).bit_length()),
    ("FLO R", ptx("bfind.s32 %0, %1"), lambda a, b, c: max(a, ~a).bit_length() - 1),
    ("POPC", "__popc(a)", lambda a, b, c: unsigned(a).bit_count()),
    ("IDP.4A.S8.S8", "__dp4a(a, b, c)", lambda a, b, c: dot(a, b, signed) + c),
    ("IDP.4A.U8.U8", "__dp4a(unsigned(a), unsigned(b), 1u)", lambda a, b, c: dot(a, b, unsigned) + 1),
    ("IDP.2A.LO.S16", "__dp2a_lo(a, b, c)", lambda a, b, c: dot(a, b, signed, 16) + c),
    ("IDP.2A.HI.U16", "__dp2a_hi(unsigned(a), unsigned(b), 0u)", lambda a, b, c: dot(a, b >> 16, unsigned, 16)),
    ("R2P", flags_in_cpp(0), flags),
    (".B1", flags_in_cpp(8), lambda a, b, c: flags(a >> 8, b, c)),
    ("I2F.S8", "as<int>(float(int8_t(a >> 24)))", lambda a, b, c: bits_of(a >> 24)),
    ("I2F.S16", "as<int>(float(int16_t(a)))", lambda a, b, c: bits_of(signed(a, 16))),
    ("I2F.U16", "as<int>(float(uint8_t(a)))", lambda a, b, c: bits_of(unsigned(a, 8))),
    ("I2F.F64.U32", "as<int>(float(double(unsigned(a)) * c))", lambda a, b, c: bits_of(unsigned(a) * c)),
    ("I2F.F64.S64", "as<int>(float(double(int64_t{a} * c) * 3))", lambda a, b, c: bits_of(a * c * 3)),
]
TYPES = {"float": torch.float32, "__half2": torch.float16, "__nv_bfloat162": torch.bfloat16, "int": torch.int32}
CASES = [(kind, *row) for kind, rows in zip(TYPES, (FLOATS, PAIRS, PAIRS, INTEGERS), strict=True) for row in rows]


@pytest.fixture(scope="module")
def probe():
    return Probe(
        "".join(
            f"PROBE(case{index}) {{ using T = {kind}; [[maybe_unused]] const T a = as<T>(IN(0)), b = as<T>(IN(1)),"
            f" c = as<T>(IN(2)); OUT(0) = as<uint32_t>(T({expression})); }}\n"
            for index, (kind, _, expression, _) in enumerate(CASES)
        )
    )


@pytest.mark.parametrize("index", range(len(CASES)), ids=[f"{kind}-{opcode}" for kind, opcode, *_ in CASES])
def test_an_instruction_gives_what_its_source_means(probe, index):
    (kind, opcode, _, function), name = CASES[index], f"case{index}"
    assert opcode in probe.kernels[name].code
    if kind == "int":
        given = torch.cat([words(2), torch.arange(32, dtype=torch.int32)[None] * 3])
        assert probe(name, given)[0].tolist() == [signed(function(*lane)) for lane in given.T.tolist()]
    else:
        dtype = TYPES[kind]
        given = (2 * torch.randn(3, 128 // dtype.itemsize)).to(dtype)
        given[:2, :6] = torch.tensor([[math.nan, 1, math.inf, 2.5, -0.5, 3], [1, math.nan, 2, 2.5, 1.5, -math.inf]])
        tolerance = 2 * torch.finfo(dtype).eps if "MUFU" in opcode else 0
        want = function(*given.double()).to(dtype)
        assert_close(probe(name, given, dtype=dtype)[0], want, rtol=tolerance, atol=0, equal_nan=True)
