"""Global and shared memory, with every access checked."""

import numpy as np

POISON = 0xFF  # NaN in every float format
_REGION_BITS = 40


class Fault(AssertionError):
    """The program did something that is undefined on a GPU, or would hang one."""


def require(condition, fault):
    if not condition:
        raise Fault(fault)


class Region:
    def __init__(self, name, base, size):
        self.name, self.base, self.size, self.writable = name, base, size, True
        self.bytes = np.full(size + -size % 16, POISON, "uint8")
        self._views = {width: self.bytes.view(f"uint{8 * width}") for width in (1, 2, 4, 8)}
        self._views[16] = self.bytes.view("V16")

    def _index(self, addresses, width, span):
        offsets = addresses - self.base
        bits = int(np.bitwise_or.reduce(offsets, None))  # has the sign of the least, and is at least the greatest
        if offsets.size and (bits < 0 or (bits + span > self.size and offsets.max() + span > self.size)):
            raise Fault(f"bytes {offsets.min()} to {offsets.max() + span} lie outside the {self.size} of {self.name}")
        if bits % span:  # a power of two
            raise Fault(f"an access of {span} bytes to {self.name} is misaligned")
        return offsets >> width.bit_length() - 1

    def read(self, addresses, width, span=None):
        """Words of `width` bytes. Each starts a vector of `span` bytes, which must be aligned as a whole."""
        return self._views[width][self._index(addresses, width, span or width)]

    def write(self, addresses, width, words, span=None):
        if not self.writable:
            raise Fault(f"the input {self.name} is written")
        self._views[width][self._index(addresses, width, span or width)] = words


class GlobalMemory:
    """Tensors lie far apart, so that no stray address lands in a neighbour."""

    def __init__(self):
        self.regions = {}
        self.overwritten = {}
        """What relaxed stores have replaced, by address. A relaxed load may still see that."""

    def allocate(self, name, size):
        number = len(self.regions) + 1
        self.regions[number] = Region(name, number << _REGION_BITS, size)
        return self.regions[number]

    def at(self, address):
        number = (int(address) + 2 ** (_REGION_BITS - 1)) >> _REGION_BITS
        if number not in self.regions:
            raise Fault(f"{int(address):#x} is near no tensor")
        return self.regions[number]


def swizzled(addresses, width):
    """PTX ISA, "Swizzling Modes": address bits from 7 up are xored into those from 4 up."""
    return addresses ^ ((addresses >> 7) % (width // 16) << 4) if width else addresses
