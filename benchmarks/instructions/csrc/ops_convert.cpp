// Conversions between number formats. The host's rounding mode is the instruction's.
#include <limits>

#include "halves.h"

namespace {

// Operand 1, for the opcodes whose source is float32 unless they name another.
Lanes<double> source(const Step& step) {
  if (step.has("F64")) return step.real64(1);
  const bool is_half = step.has("F16") || step.has("BF16");
  return each([](double x) { return x; }, is_half ? widen(step.part(1), 0, is_bfloat(step)) : step.real(1));
}

void set_half(Step& step, const Lanes<double>& values) {
  step.set(0, narrow(each(round_to_odd, values), is_bfloat(step)));
}

template <class Integer>
void set_integer(Step& step) {
  using Limits = std::numeric_limits<Integer>;
  const auto apply = [](double x) -> std::make_unsigned_t<decltype(+Integer())> {
    x = std::nearbyint(x);
    return x != x ? 0 : x <= Limits::min() ? Limits::min() : x >= double(Limits::max()) ? Limits::max() : Integer(x);
  };
  step.set(0, each(apply, source(step)));
}

template <class Integer>
void set_float(Step& step, const auto& bits) {
  const auto doubles = [&] { return each([](Integer x) { return double(x); }, bits); };
  if (step.has("F16") || step.has("BF16")) return set_half(step, doubles());
  step.has("F64") ? step.set(0, doubles()) : step.set(0, each([](Integer x) { return float(x); }, bits));
}

void word_to_float(Step& step) {
  step.has("U32") ? set_float<uint32_t>(step, step.bits(1)) : set_float<int32_t>(step, step.integer(1));
}

// To the nearest, and on a tie to even.
uint32_t round_to_tf32(uint32_t x) {
  return ((x & ~kSignBit) > 0x7f800000 ? ~kSignBit : x + 0xfff + (x >> 13 & 1)) & ~0x1fffu;
}

constexpr auto kRounded = [](auto x) { return std::nearbyint(x); };

}  // namespace

#define TO_FLOAT "I2F(.F64|.B?F16)?"
#define TO_WHOLE "(.TRUNC|.FLOOR|.CEIL)?"
#define FROM_FLOAT "(.F64|.B?F16)?" TO_WHOLE "(.NTZ)?"

const Forms kConversionForms = {
    {"I2FP.F32.(S32|U32)(.RZ)?", "vv", kAlu, word_to_float},
    {TO_FLOAT "(.U32)?|I2F(.U32)?" ROUNDING, "vv", kSpecial, word_to_float},
    {TO_FLOAT ".S8", "vv", kSpecial, [](Step& s) { set_float<int8_t>(s, s.part(1)); }},
    {TO_FLOAT ".U8", "vv", kSpecial, [](Step& s) { set_float<uint8_t>(s, s.part(1)); }},
    {TO_FLOAT ".S16", "vv", kSpecial, [](Step& s) { set_float<int16_t>(s, s.part(1)); }},
    {TO_FLOAT ".U16", "vv", kSpecial, [](Step& s) { set_float<uint16_t>(s, s.part(1)); }},
    {"I2F(.F64)?.S64" ROUNDING, "vv", kSpecial, [](Step& s) { set_float<int64_t>(s, s.wide(1)); }},
    {"I2F(.F64)?.U64" ROUNDING, "vv", kSpecial, [](Step& s) { set_float<uint64_t>(s, s.wide(1)); }},
    {"F2I(.FTZ)?" FROM_FLOAT, "vv", kSpecial, set_integer<int32_t>},
    {"F2I(.FTZ)?.U32" FROM_FLOAT, "vv", kSpecial, set_integer<uint32_t>},
    {"F2I.S64" FROM_FLOAT, "vv", kSpecial, set_integer<int64_t>},
    {"F2I.U64" FROM_FLOAT, "vv", kSpecial, set_integer<uint64_t>},
    {"FRND(.FTZ)?" TO_WHOLE, "vv", kSpecial, [](Step& s) { s.set(0, each(kRounded, s.real(1))); }},
    {"FRND.F64" TO_WHOLE, "vv", kSpecial, [](Step& s) { s.set(0, each(kRounded, s.real64(1))); }},
    {"F2F.F64.F32", "vv", kSpecial, [](Step& s) { s.set(0, each([](double x) { return x; }, s.real(1))); }},
    {"F2F.F32.F64" ROUNDING, "vv", kSpecial, [](Step& s) { s.set(0, each([](float x) { return x; }, s.real64(1))); }},
    {"F2F.B?F16.F32", "vv", kSpecial, [](Step& s) { s.set(0, narrow(s.real(1), is_bfloat(s))); }},
    {"F2F.B?F16.F64", "vv", kSpecial, [](Step& s) { set_half(s, s.real64(1)); }},
    {"F2FP.TF32.F32.PACK_B", "vv", kAlu, [](Step& s) { s.set(0, each(round_to_tf32, s.real_bits(1))); }},
};
