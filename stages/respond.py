"""A released name for a decode node on request lines. `Decode` answers those itself."""

from stages.decode import Decode

Respond = Decode
