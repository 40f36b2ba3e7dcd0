"""A tiny static program that hides the image's `LD_` variables from the runner's loader.

An image may set LD_PRELOAD to a library for its own C library, such as jemalloc on Alpine. The runner's loader would
fail on that before any Python ran, and it has no switch to ignore it. The launcher changes the underscore of each such
name to the byte 1, and executes its arguments. The runner changes it back for the app. Tenure's image has no compiler,
so the twenty instructions stand here assembled.
"""

import struct

_HIDDEN = b"LD\x01"

_X86_64 = (
    "488b0c24"  # mov rcx, [rsp]                argc
    "488d742410"  # lea rsi, [rsp+16]           argv + 1
    "488d14ce"  # lea rdx, [rsi+rcx*8]          envp
    "4889d3"  # mov rbx, rdx
    "488b03"  # next: mov rax, [rbx]
    "4883c308"  # add rbx, 8
    "4885c0"  # test rax, rax
    "7416"  # jz done
    "8b08"  # mov ecx, [rax]
    "81e1ffffff00"  # and ecx, 0xffffff
    "81f94c445f00"  # cmp ecx, "LD_"
    "75e4"  # jne next
    "c6400201"  # mov byte [rax+2], 1
    "ebde"  # jmp next
    "488b3e"  # done: mov rdi, [rsi]
    "b83b000000"  # mov eax, execve
    "0f05"  # syscall
    "bf7e000000"  # mov edi, 126
    "b83c000000"  # mov eax, exit
    "0f05"  # syscall
)
_AARCH64 = (
    0xF94003E0,  # ldr x0, [sp]                 argc
    0x910043E1,  # add x1, sp, 16               argv + 1
    0x8B000C22,  # add x2, x1, x0, lsl 3        envp
    0xAA0203E3,  # mov x3, x2
    0xF8408464,  # next: ldr x4, [x3], 8
    0xB4000124,  # cbz x4, done
    0xB9400085,  # ldr w5, [x4]
    0x12005CA5,  # and w5, w5, 0xffffff
    0x5157D0A5,  # sub w5, w5, 0x5f4, lsl 12
    0x711130BF,  # cmp w5, 0x44c                together: with "LD_"
    0x54FFFF41,  # b.ne next
    0x52800025,  # mov w5, 1
    0x39000885,  # strb w5, [x4, 2]
    0x17FFFFF7,  # b next
    0xF9400020,  # done: ldr x0, [x1]
    0xD2801BA8,  # mov x8, execve
    0xD4000001,  # svc 0
    0xD2800FC0,  # mov x0, 126
    0xD2800BA8,  # mov x8, exit
    0xD4000001,  # svc 0
)
# By `uname -m`: ELF's number for the machine, and the code.
_MACHINES = {"x86_64": (62, bytes.fromhex(_X86_64)), "aarch64": (183, struct.pack(f"<{len(_AARCH64)}I", *_AARCH64))}
_FILE_HEADER, _SEGMENT_HEADER = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_EXECUTABLE, _LOAD, _READ_EXECUTE = 2, 1, 5
_ADDRESS, _ALIGNMENT = 0x400000, 0x10000


def program(machine: str) -> bytes:
    """The launcher as an ELF file of one segment. Raises ValueError."""
    if machine not in _MACHINES:
        raise ValueError(f"the runner works on {' and '.join(_MACHINES)}, and this node is {machine}")
    number, code = _MACHINES[machine]
    first, second = _FILE_HEADER.size, _SEGMENT_HEADER.size
    entry, size = _ADDRESS + first + second, first + second + len(code)
    header = _FILE_HEADER.pack(b"\x7fELF\2\1\1", _EXECUTABLE, number, 1, entry, first, 0, 0, first, second, 1, 0, 0, 0)
    return header + _SEGMENT_HEADER.pack(_LOAD, _READ_EXECUTE, 0, _ADDRESS, _ADDRESS, size, size, _ALIGNMENT) + code


def restored(entry: bytes) -> bytes:
    """A `NAME=value` as it was before the launcher."""
    return b"LD_" + entry.removeprefix(_HIDDEN) if entry.startswith(_HIDDEN) else entry
