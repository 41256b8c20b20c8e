"""Generation of resolvable private addresses, as on a phone."""

import random
from functools import lru_cache

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

# The public sample key of the Bluetooth Core specification, Vol 3, Part H, D.7.
IRK = "ec0234a357c8ad05341010a60a397d9b"
ROTATION_INTERVAL_S = 4.0

_RESOLVABLE_TYPE = 2 << 48
_RESOLVABLE_PREFIX = 0b01 << 22


def get_rotating_address(time_s: float, seed: int) -> int:
    """Return the private address at `time_s`, including its type bits as the rig reports them."""
    rotation_index = int(time_s // ROTATION_INTERVAL_S)
    return compute_private_address(
        _RESOLVABLE_PREFIX | random.Random(f"{seed} {rotation_index}").getrandbits(22)
    )


@lru_cache(maxsize=16)
def compute_private_address(prand: int) -> int:
    cipher = Cipher(algorithms.AES(bytes.fromhex(IRK)), modes.ECB())
    digest = cipher.encryptor().update(prand.to_bytes(16))
    return _RESOLVABLE_TYPE | prand << 24 | int.from_bytes(digest[-3:])
