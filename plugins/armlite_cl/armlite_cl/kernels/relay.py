"""A relay: one kernel that runs many small launches in turn, as the host takes longer to enqueue each than it runs.

Each launch is a leg, and a ticket stands for a few of its work groups. The relay's own groups draw tickets in order.
Before they start on one they wait until all those of earlier legs are done. Whoever holds a ticket is running, so no
group waits for one that the device has yet to start, however few of them fit on it.

`running/relays.py` writes the tables from which it reads the legs. Compiled files hold this text, so any change to
their layout, to `SIZES` or to `MOST_BUFFERS` needs a new name for each kind of relay.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from armlite_cl.kernels.code import Constant, Kernel, ceil_div
from armlite_cl.kernels.target import Target

SIZES = {"ptx": 512, "plain": 128}
"""The work items of a group, for each kind of relay. On NVIDIA 512 fill a compute unit, at 128 registers each."""
MOST_BUFFERS, MOST_LEGS, MOST_ADDRESSES = 32, 64, 320
_WARP = 32
_MOST_TEAMS = 8
"""Each needs a barrier of its own, and a group has 16."""
_ALIGNMENT = 64
_OWN_BYTES = 16 * MOST_LEGS + 8 * MOST_ADDRESSES + 256
_SCALAR_BYTES = {"char": 1, "short": 2, "half": 2, "int": 4, "float": 4, "long": 8, "double": 8}

# OpenCL C 1.2 promises nothing between work groups. "plain" is for tests, on CPUs, whose caches are coherent.
_SPELLINGS = {
    "ptx": r"""
#define barrier(flags) asm volatile("bar.sync %0, %1;" :: "r"(1 + leg_team), "r"(leg_size) : "memory")
static inline uint look_at(__global uint* done) {
  uint count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(done) : "memory");
  return count;
}
static inline void hand_in(__global uint* done, uint last) {
  asm volatile("red.release.gpu.global.inc.u32 [%0], %1;" :: "l"(done), "r"(last) : "memory");
}
""",
    "plain": """
static inline uint look_at(__global uint* done) { return atomic_or(done, 0); }
static inline void hand_in(__global uint* done, uint last) { count_round(done, last); }
""",
}
_OPENING = """
static inline uint count_round(__global uint* counter, uint last) {
  uint before = atomic_inc(counter);
  if (before == last) atomic_xchg(counter, 0);
  return before;
}
#define get_local_id(axis) leg_item
#define get_group_id(axis) leg_group
#define get_global_id(axis) (leg_group * leg_size + leg_item)
"""
# Inlined, the legs' arithmetic would be hoisted out of the relay's loop, and crowd its registers.
_LEG = """
__attribute__((noinline)) void leg{number}(uint leg_group, uint leg_team, uint leg_item, __local uchar* room,
{parameters}) {{
  const uint leg_size = {size};
{arrays}{body}
}}
"""
_CASE = """\
      case {number}:
        if (item / {size} < teams && group + item / {size} < groups)
          leg{number}(group + item / {size}, item / {size}, item % {size}, room + item / {size} * {bytes}, {arguments});
        break;
"""
# Both counters end where they began, at 0. Each group draws one ticket too many, which sends it home.
_RELAY = """
#undef barrier
#undef get_local_id
__kernel __attribute__((reqd_work_group_size({size}, 1, 1)))
void relay({buffers}, __global uint* counters, __global const uint4* rows, __global const ulong* places,
           uint first_row, uint count, uint first_place, uint length) {{
  __local uint16 rooms[{rooms}];
  __local uint4 legs[{most_legs}];
  __global uchar* __local addresses[{most_addresses}];
  __local uint drawn;
  __global uint* done = counters + 64;
  __local uchar* room = (__local uchar*)rooms;
  const uint item = get_local_id(0), tickets = rows[first_row + count - 1].x, last = tickets + get_num_groups(0) - 1;
  if (item == {size} - 1) drawn = count_round(counters, last);
  for (uint n = item; n < count; n += {size}) legs[n] = rows[first_row + n];
  for (uint n = item; n < length; n += {size}) {{
    const ulong place = places[first_place + n];
    const uint buffer = place % {most_buffers};
    addresses[n] = ({chosen}) + place / {most_buffers};
  }}
  barrier(CLK_LOCAL_MEM_FENCE);
  for (uint leg = 0, first = 0, awaited = 0; drawn < tickets;) {{
    while (drawn >= legs[leg].x) first = legs[leg++].x;
    const uint teams = legs[leg].y >> 16, groups = legs[leg].z, group = (drawn - first) * teams;
    __global uchar* __local* at = addresses + legs[leg].w;
    if (item == 0 && awaited < first) while (look_at(done) < first) continue;
    awaited = first;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    switch (legs[leg].y & 0xffff) {{
{cases}    }}
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (item == 0) hand_in(done, tickets - 1);
    if (item == {size} - 1) drawn = count_round(counters, last);
    barrier(CLK_LOCAL_MEM_FENCE);
  }}
}}
"""


def most_teams(kernel: Kernel, target: Target) -> int:
    """How many of its work groups fit side by side in one of the relay's. With none it cannot be a leg."""
    assert target.relay
    size, text = SIZES[target.relay], kernel.text
    if kernel.group_size % _WARP or any(isinstance(each, Constant) and each.image for each in kernel.arguments):
        return 0
    if target.relay == "plain" and "barrier(" in text.body and kernel.group_size != size:
        return 0  # only PTX has barriers for a part of a group
    return teams_that_fit(kernel.group_size, _layout(kernel)[-1], target)


def teams_that_fit(group_size: int, local_bytes: int, target: Target) -> int:
    assert target.relay
    room = (target.local_bytes - _OWN_BYTES) // max(local_bytes, 1)
    return max(min(SIZES[target.relay] // group_size, room, _MOST_TEAMS), 0)


def source(legs: Sequence[Kernel], target: Target) -> str:
    """A program with the kernel `relay`, which knows each of these by its place among them."""
    assert target.relay
    room = max(most_teams(kernel, target) * _layout(kernel)[-1] for kernel in legs)
    relay = _RELAY.format(
        size=SIZES[target.relay],
        rooms=max(room // _ALIGNMENT, 1),
        buffers=", ".join(f"__global uchar* b{n}" for n in range(MOST_BUFFERS)),
        chosen="".join(f"buffer == {n} ? b{n} : " for n in range(1, MOST_BUFFERS)) + "b0",
        cases="".join(map(_case, range(len(legs)), legs)),
        most_legs=MOST_LEGS,
        most_addresses=MOST_ADDRESSES,
        most_buffers=MOST_BUFFERS,
    )
    needs = dict.fromkeys(kernel.text.before for kernel in legs)
    return "".join([*needs, _OPENING, _SPELLINGS[target.relay], *map(_leg, range(len(legs)), legs), relay])


def _leg(number: int, kernel: Kernel) -> str:
    arrays = (
        f"  __local {ctype}* {name} = (__local {ctype}*)(room + {offset});\n"
        for (name, (ctype, _)), offset in zip(kernel.text.arrays.items(), _layout(kernel))
    )
    parameters = ",\n".join(f"    {p.type} restrict {p.name}" for p in kernel.arguments.values())
    return _LEG.format(
        number=number, parameters=parameters, size=kernel.group_size, arrays="".join(arrays), body=kernel.text.body
    )


def _case(number: int, kernel: Kernel) -> str:
    arguments = ", ".join(f"({p.type})at[{n}]" for n, p in enumerate(kernel.arguments.values()))
    return _CASE.format(number=number, size=kernel.group_size, bytes=_layout(kernel)[-1], arguments=arguments)


def _layout(kernel: Kernel) -> list[int]:
    """Where each of its local arrays starts, and where the last ends."""
    edges = [0]
    for ctype, count in kernel.text.arrays.values():
        scalar, width = re.findall(r"u?([a-z]+)(\d*)", ctype)[0]
        edges.append(edges[-1] + ceil_div(_SCALAR_BYTES[scalar] * int(width or 1) * count, _ALIGNMENT) * _ALIGNMENT)
    return edges
