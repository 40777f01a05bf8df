"""A moment in 8 bits: a float with three bits of mantissa, counted down from the largest of its block.

A magnitude's *level* is its fp32 bits without the last 20, so there are 8 levels to each power of two. A block's scale
is its highest level, as a bf16 number, and a code says how far below that its element is. The levels do not depend on
the scale, so a new scale moves no value. With codes that are fractions of the scale, each new one would round the whole
block again, and a slow average would drown in that noise.

All of it is integer arithmetic, which is the same on any device and at any position in a vector.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.layout.flat import BLOCK

SCALE_DTYPE = torch.bfloat16

_DROPPED = 20
_FRACTION = (1 << _DROPPED) - 1
_LANE_STRIDE = 791_543
_NAN = 0x7FC00000
_FLOOR = 0x01000000  # 2**-125, which stays a normal number as it decays. CPUs are slow on subnormal ones.


@dataclass(frozen=True)
class Code:
    """Code 0 is zero if there is a sign. Otherwise it is the lowest level, so that nothing is rounded to zero."""

    dtype: torch.dtype
    stride: int
    """How far the dither moves in a step, of 2**20. Near an irrational share, it has less error than a random one."""

    @property
    def top(self) -> int:
        return torch.iinfo(self.dtype).max

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        """fp32 values for `codes`, which have a row for each block."""
        lowest = (scales.view(torch.int16).int() >> (_DROPPED - 16)).sub_(self.top)
        levels = (codes.abs() if self.dtype.is_signed else codes).int().add_(lowest.unsqueeze(1))
        values = levels.clamp_(min=0).bitwise_left_shift_(_DROPPED).view(torch.float32)
        return values.mul_(codes.sign()) if self.dtype.is_signed else values

    def encode(self, values: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Codes and scales for fp32 `values`, which are overwritten. `steps` has each row's count of updates.

        An average with beta = 0.999 moves by a hundredth of a level in a step, and rounded to nearest it would never
        move. So it is rounded up or down in proportion, by a dither from the step and the position in the block.
        """
        bits = values.view(torch.int32)
        signs = (bits >> 31).to(torch.int8).bitwise_or_(1) if self.dtype.is_signed else None
        # Some NaNs would overflow.
        bits.bitwise_and_(0x7FFFFFFF).clamp_(0 if self.dtype.is_signed else _FLOOR, _NAN)
        phases = steps.long().mul(self.stride).bitwise_and_(_FRACTION).int()
        lanes = torch.arange(0, BLOCK * _LANE_STRIDE, _LANE_STRIDE, dtype=torch.int32, device=values.device)
        levels = bits.add_(phases.unsqueeze(1) ^ lanes.bitwise_and_(_FRACTION)).bitwise_right_shift_(_DROPPED)
        highest = levels.amax(1)
        codes = levels.sub_((highest - self.top).unsqueeze(1)).clamp_(min=0).to(self.dtype)
        scales = (highest << (_DROPPED - 16)).short().view(SCALE_DTYPE)
        return codes if signs is None else codes.mul_(signs), scales


CODES = {"exp_avg": Code(torch.int8, 434_335), "exp_avg_sq": Code(torch.uint8, 648_055)}
"""They reach down to 2**-16 and 2**-32 of a block's largest, which is the same range of gradients."""
