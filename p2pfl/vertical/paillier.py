"""Paillier's additively homomorphic encryption, with g = n + 1.

Plaintexts are signed integers below n / 2. Ciphertexts travel as rows of big-endian bytes.
"""

import math
import operator
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence

import gmpy2
import numpy as np
from gmpy2 import mpz

from gossip.learner import Array
from p2pfl.vertical.cores import spread

_COFACTOR_BITS = 20


class PublicKey:
    def __init__(self, modulus: bytes) -> None:
        self.modulus = modulus
        self.n = mpz.from_bytes(modulus)
        self.square = self.n**2
        self.capacity = self.n.bit_length() - 2
        """The bits that a plaintext may fill."""
        self.width = 2 * len(modulus)
        """The bytes of a ciphertext."""
        self.add_seconds = 4e-6 * (len(modulus) / 256) ** 2
        """Roughly. It decides only whether work is spread over the cores."""

    def numbers(self, rows: Array) -> list[mpz]:
        return [mpz.from_bytes(row.tobytes()) for row in rows.reshape(-1, self.width)]

    def sum(self, ciphertexts: Iterable[mpz]) -> mpz:
        total, square = mpz(1), self.square
        for ciphertext in ciphertexts:
            total = total * ciphertext % square
        return total

    def scale(self, ciphertext: mpz, factor: int) -> mpz:
        return gmpy2.powmod(ciphertext, factor, self.square)

    def dot(self, ciphertexts: Sequence[mpz], factors: Sequence[int]) -> mpz:
        """The sum of each plaintext times its factor."""
        pairs = list(zip(ciphertexts, factors, strict=True))
        plus = self._positive_dot([pair for pair in pairs if pair[1] > 0])
        minus = self._positive_dot([(ciphertext, -factor) for ciphertext, factor in pairs if factor < 0])
        return plus * gmpy2.invert(minus, self.square) % self.square

    def refresh(self, ciphertext: mpz, addend: int = 0) -> mpz:
        """Adds a number under new randomness. The key's owner could else tell how a result was made."""
        noise = self.scale(mpz(1 + secrets.randbelow(int(self.n) - 1)), self.n)
        return self.sum([ciphertext, 1 + addend % self.n * self.n, noise])

    def _positive_dot(self, pairs: list[tuple[mpz, int]]) -> mpz:
        """Pippenger's buckets: one addition for each ciphertext and digit, whatever the digit."""
        square, window = self.square, max(1, len(pairs).bit_length() - 4)
        mask, bits = 2**window - 1, max((factor for _, factor in pairs), default=0).bit_length()
        total = mpz(1)
        for shift in reversed(range(0, bits, window)):
            buckets = [mpz(1)] * (mask + 1)
            for ciphertext, factor in pairs:
                if digit := factor >> shift & mask:
                    buckets[digit] = buckets[digit] * ciphertext % square
            total, running = self.scale(total, mask + 1), mpz(1)
            for bucket in buckets[:0:-1]:
                running = running * bucket % square
                total = total * running % square
        return total


class PrivateKey:
    """Knowing the primes makes encryption some twenty times faster, with the textbook's distribution."""

    def __init__(self, bits: int) -> None:
        self.p, self.q = _Prime(bits // 2), _Prime(bits // 2)
        self.public = PublicKey((self.p.value * self.q.value).to_bytes(bits // 8))
        self._lift = gmpy2.invert(self.p.square, self.q.square)

    def encrypt(self, plaintexts: Sequence[int]) -> Array:
        p, q, n = self.p, self.q, self.public.n
        # Larger tables save steps, once there are enough plaintexts to pay for them.
        window = min(10, max(2, len(plaintexts).bit_length() - 5))
        for prime in (p, q):
            prime.tabulate(window)

        def one(item: int) -> bytes:
            message = 1 + plaintexts[item] * n
            at_p, at_q = p.randomise(message), q.randomise(message)
            return (at_p + (at_q - at_p) * self._lift % q.square * p.square).to_bytes(self.public.width)

        return spread(one, len(plaintexts), self.public.width, 100 * self.public.add_seconds)

    def decrypt(self, ciphertexts: Array) -> list[int]:
        p, q, n, width = self.p.value, self.q.value, self.public.n, self.public.width // 2
        numbers, lift = self.public.numbers(ciphertexts), gmpy2.invert(p, q)

        def one(item: int) -> bytes:
            at_p, at_q = self.p.decrypt(numbers[item], q), self.q.decrypt(numbers[item], p)
            plaintext = at_p + (at_q - at_p) * lift % q * p
            return int(plaintext - n if 2 * plaintext > n else plaintext).to_bytes(width, signed=True)

        rows = spread(one, len(numbers), width, 600 * self.public.add_seconds)
        return [int.from_bytes(row.tobytes(), signed=True) for row in rows]


class _Prime:
    """One factor p of the modulus, and the arithmetic modulo p².

    There, rⁿ for a uniform r is uniform in the cyclic subgroup of order p − 1. So is a generator of that
    subgroup raised to a uniform exponent, which tables of its powers make cheap. To be sure of a
    generator, p is drawn as 2 · small · large + 1, so that the factors of p − 1 are known.

    A power is kept as a · (1 + p · b), with a and b below p. Products then multiply the a, which are half
    as long as the powers, and only add the b.
    """

    def __init__(self, bits: int) -> None:
        large_bits = bits - _COFACTOR_BITS
        large = gmpy2.next_prime(secrets.randbits(large_bits - 1) | 1 << large_bits - 1)
        # With its two top bits set, the product of two such primes has all its bits.
        least, most = int((3 << bits - 2) // (2 * large)) + 1, int((1 << bits) // (2 * large))
        while not gmpy2.is_prime(2 * (small := least + secrets.randbelow(most - least)) * large + 1):
            pass
        self.value = p = 2 * small * large + 1
        self.square = p**2
        divisors = {d for k in range(1, math.isqrt(small) + 1) if small % k == 0 for d in (k, small // k)}
        factors = [2, large, *filter(gmpy2.is_prime, divisors)]
        root = next(g for g in range(2, 2**32) if all(gmpy2.powmod(g, (p - 1) // f, p) != 1 for f in factors))
        self._generator = gmpy2.powmod(root, p, self.square)
        self._factors: list[list[mpz]] = [[]]
        self._terms: list[list[mpz]] = [[]]

    def tabulate(self, window: int) -> None:
        if len(self._factors[0]) >= 2**window:
            return
        p, base, self._factors, self._terms = self.value, self._generator, [], []
        # With 64 spare bits, the exponent is within 2⁻⁶⁴ of uniform modulo p − 1. Tables are used in pairs.
        for _ in range(2 * math.ceil((p.bit_length() + 64) / (2 * window))):
            power, inverse, step, factors, terms = mpz(1), mpz(1), gmpy2.invert(base, p), [], []
            for _ in range(2**window):
                high, low = divmod(power, p)
                factors.append(low)
                terms.append(high * inverse % p)
                power, inverse = power * base % self.square, inverse * step % p
            base = power
            self._factors.append(factors)
            self._terms.append(terms)

    def randomise(self, message: mpz) -> mpz:
        tables, square = self._factors, self.square
        digits = (np.frombuffer(os.urandom(2 * len(tables)), np.uint16) & len(tables[0]) - 1).tolist()
        factors: Iterator[mpz] = map(operator.getitem, tables, digits, strict=True)
        for first, second in zip(factors, factors, strict=True):
            message = message * (first * second) % square
        return (
            message * (1 + self.value * sum(map(operator.getitem, self._terms, digits, strict=True))) % square
        )

    def decrypt(self, ciphertext: mpz, other: mpz) -> mpz:
        p = self.value
        return (gmpy2.powmod(ciphertext, p - 1, self.square) - 1) // p * gmpy2.invert(-other, p) % p
