"""Which parameters a kernel may write through, from its PTX. Autograd must be told of those."""

import re
from collections import defaultdict
from functools import lru_cache

_DEFINITION = r"\.(?:entry|func)\b"
_INSTRUCTION = re.compile(r"(?m)(?:^|[{;])\s*(?:@!?%?\w+\s+)?([a-z][\w.:]*)\s+([^;]*)(?=;)")
_RESULTS = re.compile(r"\{[^}]*|[^,]*")  # the first operand, which may be a vector
_NAME = re.compile(r"%?[A-Za-z_$][\w$]*")
# Storing a pointer itself, as for a call, lets it go anywhere, so that counts too.
_WRITES = re.compile(r"st\b|atom|red\b|multimem\.(st|red)|wmma\.store|cp\.\S*\.global\.shared")
_GIVES_NO_ADDRESS = re.compile(r"ld(?!\.param)|setp|cp\.")


@lru_cache(maxsize=256)
def written_parameters(ptx: str, kernel: str) -> frozenset[int]:
    """Follows each store's registers back to the parameters, whatever the order of the code."""
    code = re.split(rf"\.entry\s+{re.escape(kernel)}\b", re.sub(r"//.*", "", ptx))[-1]
    sources, wanted = defaultdict[str, set[str]](set), []
    for opcode, operands in _INSTRUCTION.findall(re.split(_DEFINITION, code)[0]):
        if _WRITES.match(opcode):
            wanted += _NAME.findall(operands)
        elif not _GIVES_NO_ADDRESS.match(opcode):
            for result in _NAME.findall(_RESULTS.findall(operands)[0]):
                sources[result].update(_NAME.findall(operands))
    reached = set()
    while wanted:
        if (name := wanted.pop()) not in reached:
            reached.add(name)
            wanted += sources[name]
    prefix = f"{kernel}_param_"
    return frozenset(int(x.removeprefix(prefix)) for x in reached if x.startswith(prefix))
