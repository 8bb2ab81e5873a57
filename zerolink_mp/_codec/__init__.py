"""Turning an object into bytes and back, without copying the memory that it shares.

`encode` pickles an object for an `Owner`, which says what becomes of that memory. Each type that has such memory is a
kind, and takes one call of `register`. `standard` applies the same kinds to the standard library's channels.
"""

from .blocks import Block
from .encoding import Decoder, Encoder, encode, encode_into, survey
from .kinds import register
from .owners import Aside, ByValue, Message, Owner, Scope
from .parts import encode_in_parts

__all__ = [
    "Aside",
    "Block",
    "ByValue",
    "Decoder",
    "Encoder",
    "Message",
    "Owner",
    "Scope",
    "encode",
    "encode_in_parts",
    "encode_into",
    "register",
    "survey",
]
