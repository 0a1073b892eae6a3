"""Reads a kernel's PTX into the tables that threads.c runs.

Every operand becomes the number of a register, even a constant, a parameter or a label.
"""

import ctypes
import re
from ctypes import POINTER, c_char_p, c_uint32, c_uint64, c_void_p

# In the order of machine.h.
SPECIAL_REGISTERS = ["%tid.x", "%ntid.x"]
SPECIAL_REGISTERS += [f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"]
# These say nothing that the instructions' functions need. Any other flag is part of the name.
USUAL_FLAGS = {"rn", "lo", "uni", "sync", "global", "v2", "v4"}
UNCOUNTED = ("mov", "cvta", "ld.param")  # the assembler needs no instruction for most of them

WORD = re.compile(r"[-\w%$.]+")
NUMBER = re.compile(r"-?(0x[0-9A-Fa-f]+|\d+)U?|0[fd][0-9A-Fa-f]+")
ENTRY = re.compile(r"\.entry\s+[\w$]+\s*\((?P<parameters>.*?)\)[^{]*\{(?P<body>.*)\}", re.S)
STATEMENT = re.compile(r"(?:@(?P<negated>!?)(?P<guard>\S+) )?(?P<opcode>[\w.]+) ?(?P<operands>.*)")


class Instruction(ctypes.Structure):
    _fields_ = (
        ("run", c_void_p),
        ("text", c_char_p),
        ("guard", c_uint32),
        ("skip_if", c_uint32),
        ("is_counted", c_uint32),
        ("operand_count", c_uint32),
        ("operands", c_uint32 * 6),
    )


class Kernel(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("instructions", POINTER(Instruction)),
        ("parameter_sizes", POINTER(c_uint32)),
        ("constants", POINTER(c_uint64)),
        ("parameter_count", c_uint32),
        ("constant_count", c_uint32),
        ("register_count", c_uint32),
        ("shared_bytes", c_uint32),
    )


def read_kernel(name, ptx, driver):
    """Raises NotImplementedError for an instruction that instructions.c lacks."""
    ptx = re.sub(r"//.*", "", ptx)
    entry = ENTRY.search(ptx)
    parameters = re.findall(r"\.param \.[a-z](\d+) ([\w$]+)", entry["parameters"])
    statements, labels = _split_statements(entry["body"])
    shared_offsets, shared_bytes = _lay_out_shared_memory(ptx)
    decoded = [_decode(statement) for statement in statements]

    words = dict.fromkeys(["0", *(word for _, operands in decoded for word in operands)])
    for word in words:
        if re.fullmatch(r"%\D+", word) and word not in SPECIAL_REGISTERS:
            raise NotImplementedError(f"the stand-in has no register {word}")
    constants = {word: _bits_of(word) for word in words if NUMBER.fullmatch(word)}
    constants |= labels | shared_offsets
    in_order = [*SPECIAL_REGISTERS, *(word for _, word in parameters), *constants, *words]
    registers = {word: number for number, word in enumerate(dict.fromkeys(in_order))}

    def instruction(statement, function, operands):
        if not hasattr(driver, function):
            raise NotImplementedError(f"the stand-in has no {function}, for `{statement[0]}`")
        # One with no guard is skipped if 0 is 1.
        guard, skip_if = statement["guard"] or "0", statement["negated"] != ""
        return Instruction(
            ctypes.cast(getattr(driver, function), c_void_p),
            statement[0].encode(),
            registers[guard],
            skip_if,
            not statement["opcode"].startswith(UNCOUNTED),
            len(operands),
            tuple(registers[word] for word in operands),
        )

    instructions = [instruction(s, *pair) for s, pair in zip(statements, decoded, strict=True)]
    return Kernel(
        name.encode(),
        _array(Instruction, instructions),
        _array(c_uint32, [int(bits) // 8 for bits, _ in parameters]),
        _array(c_uint64, constants.values()),
        len(parameters),
        len(constants),
        len(registers),
        shared_bytes,
    )


def _split_statements(body):
    """The instructions, and the position among them of each label."""
    statements, labels = [], {}
    for text in re.sub(r"(\$L__\w+):", r"\1:;", body).split(";"):
        text = " ".join(text.split()).lstrip("{} ")
        if text.endswith(":"):
            labels[text[:-1]] = len(statements)
        elif text and not text.startswith("."):
            statements.append(STATEMENT.fullmatch(text))
    return statements, labels


def _lay_out_shared_memory(ptx):
    offsets, end = {}, 0
    for alignment, name, size in re.findall(r"\.shared \.align (\d+) \.b8 (\w+)\[(\d+)\]", ptx):
        offsets[name] = end + -end % int(alignment)
        end = offsets[name] + int(size)
    return offsets, end


def _decode(statement):
    """The name of the instruction's function, and its operands in the order that this expects."""
    name, *flags = statement["opcode"].split(".")
    flags = [re.sub(r"^b(?=\d)", "u", flag) for flag in flags if flag not in USUAL_FLAGS]
    text = statement["operands"]
    operands = WORD.findall(text)
    if name in ("ld", "st"):
        base, _, offset = re.search(r"\[(.*)\]", text)[1].partition("+")
        values = WORD.findall(re.sub(r"\[.*\]", "", text))
        if flags[0] == "param" and not offset:
            name, flags, operands = "mov", flags[1:], [*values, base]
        else:
            flags[-1] = flags[-1].replace("f", "u")
            operands = [base, offset or "0", *values]
    elif name == "mov" and len(operands) == 3:
        name = "split" if text.startswith("{") else "join"
    return "_".join(["ptx", name, *flags]), operands


def _bits_of(number):
    is_float = number.startswith(("0f", "0d"))
    return int(number[2:], 16) if is_float else int(number.rstrip("U"), 0) % 2**64


def _array(kind, values):
    return (kind * len(values))(*values)
