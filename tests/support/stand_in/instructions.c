/* PTX's instructions, a function for each: `setp.lt.s32` is `ptx_setp_lt_s32`. See `ptx.py`. */
#include <math.h>

#include "machine.h"

typedef _Float16 f16;
typedef float f32;
typedef double f64;
typedef bool pred;

/* A register holds 64 bits, and each instruction says how to read and write them. */
#define INTEGER_BITS(T) \
    static T as_##T(u64 bits) { return bits; } \
    static u64 bits_of_##T(T value) { return value; }
#define FLOAT_BITS(T) \
    static T as_##T(u64 bits) { T value; memcpy(&value, &bits, sizeof(T)); return value; } \
    static u64 bits_of_##T(T value) { u64 bits = 0; memcpy(&bits, &value, sizeof(T)); return bits; }
INTEGER_BITS(pred) INTEGER_BITS(u8) INTEGER_BITS(u16) INTEGER_BITS(u32) INTEGER_BITS(u64)
INTEGER_BITS(s16) INTEGER_BITS(s32) INTEGER_BITS(s64)
FLOAT_BITS(f16) FLOAT_BITS(f32) FLOAT_BITS(f64)

#define INSTRUCTION(name) void ptx_##name(Thread *thread, const Instruction *in)
#define OPERAND(k) thread->registers[in->operands[k]]
#define WIDTH(T) (8 * sizeof(T))

/* Operand 0, of type Result, is a formula of the others: a, b and c, of type T. */
#define FORMULA(name, Result, T, formula) \
    INSTRUCTION(name##_##T) { \
        T a = as_##T(OPERAND(1)), b = as_##T(OPERAND(2)), c = as_##T(OPERAND(3)); \
        OPERAND(0) = bits_of_##Result(formula); \
    }

/* Control. */

INSTRUCTION(bra) { thread->next = OPERAND(0); }
INSTRUCTION(ret) { thread->state = DONE; }
INSTRUCTION(bar) { thread->state = AT_BARRIER; }
INSTRUCTION(shfl_bfly_u32) { thread->state = AT_SHUFFLE; }

/* Memory. The operands are a base, an offset, and one, two or four values. */

#define ACCESS(space, T, address) \
    INSTRUCTION(ld_##space##T) { \
        u32 count = in->operand_count - 2; \
        T *memory = reach(thread, address, count * sizeof(T), false); \
        for (u32 k = 0; k < count; k++) OPERAND(2 + k) = memory[k]; \
    } \
    INSTRUCTION(st_##space##T) { \
        u32 count = in->operand_count - 2; \
        T *memory = reach(thread, address, count * sizeof(T), true); \
        for (u32 k = 0; k < count; k++) memory[k] = OPERAND(2 + k); \
    }
#define ACCESSES(T) \
    ACCESS(, T, OPERAND(0) + OPERAND(1)) \
    ACCESS(shared_, T, shared_memory.start + (u32)(OPERAND(0) + OPERAND(1)))
ACCESSES(u16) ACCESSES(u32) ACCESSES(u64)

FORMULA(cvta_to, u64, u64, a)
FORMULA(cvta_shared, u64, u64, shared_memory.start + a)

/* Bits. */

#define LOGIC(T) \
    FORMULA(mov, T, T, a) \
    FORMULA(and, T, T, a & b) \
    FORMULA(or, T, T, a | b) \
    FORMULA(xor, T, T, a ^ b)
#define BITS(T) \
    LOGIC(T) \
    FORMULA(not, T, T, ~a) \
    FORMULA(shl, T, T, (u32)OPERAND(2) < WIDTH(T) ? a << b : 0) \
    FORMULA(shr, T, T, (u32)OPERAND(2) < WIDTH(T) ? a >> b : 0) \
    FORMULA(bfe, T, T, a >> b & ((1ULL << c) - 1))
LOGIC(pred) BITS(u16) BITS(u32) BITS(u64)
FORMULA(not, pred, pred, !a)
FORMULA(mov, u8, u8, a)

#define HALVES(T, Half) \
    FORMULA(join, T, T, (Half)a | b << WIDTH(Half)) \
    INSTRUCTION(split_##T) { \
        T whole = OPERAND(2); \
        OPERAND(0) = (Half)whole; \
        OPERAND(1) = whole >> WIDTH(Half); \
    }
HALVES(u32, u16) HALVES(u64, u32)

/* Each four bits of the selector choose one of the bytes, or its sign. */
static u32 permute(u64 bytes, u32 selector) {
    u32 result = 0;
    for (int k = 0; k < 4; k++, selector >>= 4) {
        int8_t byte = bytes >> 8 * (selector & 7);
        result |= (u32)(u8)(selector & 8 ? byte >> 7 : byte) << 8 * k;
    }
    return result;
}
FORMULA(prmt, u32, u32, permute((u64)b << 32 | a, c))

static u64 insert_field(u64 field, u64 into, u8 position, u8 length) {
    u64 mask = ((1ULL << length) - 1) << position;
    return (into & ~mask) | (field << position & mask);
}
FORMULA(bfi, u32, u32, insert_field(a, b, c, OPERAND(4)))
FORMULA(bfi, u64, u64, insert_field(a, b, c, OPERAND(4)))

/* Arithmetic. */

#define NUMBER(T) \
    FORMULA(add, T, T, a + b) \
    FORMULA(sub, T, T, a - b) \
    FORMULA(mul, T, T, a * b) \
    FORMULA(neg, T, T, -a) \
    FORMULA(selp, T, T, OPERAND(3) ? a : b) \
    FORMULA(setp_eq, pred, T, a == b) \
    FORMULA(setp_ne, pred, T, a < b || a > b) \
    FORMULA(setp_lt, pred, T, a < b) \
    FORMULA(setp_le, pred, T, a <= b) \
    FORMULA(setp_gt, pred, T, a > b) \
    FORMULA(setp_ge, pred, T, a >= b)

#define INTEGER(T) \
    NUMBER(T) \
    FORMULA(mad, T, T, a * b + c) \
    FORMULA(div, T, T, b ? a / b : -1) \
    FORMULA(rem, T, T, b ? a % b : -1) \
    FORMULA(min, T, T, a < b ? a : b) \
    FORMULA(max, T, T, a > b ? a : b) \
    FORMULA(mul_hi, T, T, (unsigned __int128)a * b >> WIDTH(T))
#define SIGNED(T) \
    INTEGER(T) \
    FORMULA(shr, T, T, a >> ((u32)OPERAND(2) < WIDTH(T) ? b : WIDTH(T) - 1))
INTEGER(u16) INTEGER(u32) INTEGER(u64) SIGNED(s16) SIGNED(s32) SIGNED(s64)
FORMULA(mul_wide, u32, u16, (u32)a * b)
FORMULA(mul_wide, u64, u32, (u64)a * b)
FORMULA(mul_wide, s64, s32, (s64)a * b)

/* `f` ends the names of C's functions for the type. Comparisons that end in u are true for NaN. */
#define FLOAT(T, f) \
    NUMBER(T) \
    FORMULA(mov, T, T, a) \
    FORMULA(div, T, T, a / b) \
    FORMULA(rcp, T, T, 1 / a) \
    FORMULA(fma, T, T, fma##f(a, b, c)) \
    FORMULA(sqrt, T, T, sqrt##f(a)) \
    FORMULA(abs, T, T, fabs##f(a)) \
    FORMULA(min, T, T, fmin##f(a, b)) \
    FORMULA(max, T, T, fmax##f(a, b)) \
    FORMULA(setp_nan, pred, T, isunordered(a, b)) \
    FORMULA(setp_num, pred, T, !isunordered(a, b)) \
    FORMULA(setp_equ, pred, T, !(a < b || a > b)) \
    FORMULA(setp_neu, pred, T, a != b) \
    FORMULA(setp_ltu, pred, T, !(a >= b)) \
    FORMULA(setp_leu, pred, T, !(a > b)) \
    FORMULA(setp_gtu, pred, T, !(a <= b)) \
    FORMULA(setp_geu, pred, T, !(a < b))
FLOAT(f32, f) FLOAT(f64, )

/* Conversions. C rounds these as PTX does. */

#define CONVERT(Result, T) FORMULA(cvt_##Result, Result, T, a)
#define FROM_INTEGER(T) \
    CONVERT(u16, T) CONVERT(u32, T) CONVERT(u64, T) CONVERT(s32, T) CONVERT(s64, T) \
    CONVERT(f32, T) CONVERT(f64, T)
FROM_INTEGER(u16) FROM_INTEGER(u32) FROM_INTEGER(u64) FROM_INTEGER(s32) FROM_INTEGER(s64)
CONVERT(f16, f32) CONVERT(f32, f16) CONVERT(f32, f64) CONVERT(f64, f32)
