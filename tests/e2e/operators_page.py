"""Writes docs/operators.md from the operator table and a run of ONNX's node tests."""

import sys
import textwrap
from collections import Counter
from pathlib import Path

import onnx

from node_cases import all_cases, check_case, gap_of, operator_table

LINE_LENGTH = 120
DOMAINS = {"": "Default domain", "com.microsoft": "com.microsoft"}
OLDEST_OPSET = 7

PAGE = """\
# Operators

These are the operators that `onnx-fuse` understands and `onnx-run` executes. The optimizer passes any other through
unchanged; the executor refuses a model that holds one, and names it. `make operators-page` writes this page from the
table in `ops/`.

Each operator is taken at every opset from {oldest} on, or from the one in parentheses, and the CPU back end runs all of
them. Where ONNX allows the type, they compute in float16, bfloat16, float32, float64, bool and the integers of 8 to 64
bits. QuantizeLinear and DequantizeLinear also take integers of 4 and 2 bits.

There is no sequence type. SplitToSequence and SequenceConstruct are rewritten away where SequenceAt reads a fixed
position, or ConcatFromSequence joins them.

## Forms beyond the standard

Where ONNX Runtime's CPU provider runs a form that ONNX forbids or leaves open, `onnx-run` gives its result: an STFT of
a signal without the last axis, rotary tables for whole heads beside a smaller `rotary_embedding_dim`, an axis that is
reduced twice, an empty part of a Concat that does not fit the others. `tests/e2e/test_node_forms.py` lists them, and
compares random forms of each operator. These are the exceptions:

| Form | `onnx-run` |
| --- | --- |
| Training mode; BatchNormalization that is not `spatial` | Refuses |
| A flag such as `keepdims` that is neither 0 nor 1; negative `pads` of a convolution; `p` below 1 | Refuses |
| In `com.microsoft` attention: the scores as an output, `past_sequence_length` or beam search | Refuses |
| GroupQueryAttention with a quantised cache, or a bias beside `query_seqlens` or `sliding_window_cache` | Refuses |
| MatMulNBits and QMoE with weights packed for ONNX Runtime's CUDA; QMoE of floats; `use_sparse_mixer` | Refuses |
| QMoE with `normalize_routing_weights` 0 | Heeds it, as ONNX Runtime's MoE does; its CPU QMoE always normalises |
| QLinearMatMul of a vector | Refuses |
| A `com.microsoft` attribute or input that the entry does not list | Refuses, and names it |
| Sizes that ONNX Runtime does not check, so that it reads other elements or leaves some unwritten | Refuses |
| A pool with both `auto_pad` and `dilations`, or with a window larger than its input | Follows ONNX |
| A Slice backwards whose end is the largest integer | Follows ONNX: it is empty |
| Linear Resize of integers | Rounds, where ONNX Runtime truncates |
| NaN in ArgMax, ArgMin, ReduceMax and ReduceMin | Lets it count |

The optimizer passes a node through like an unknown operator if its entry does not accept it, or if its form is too rare
for the passes to reckon with. The report's notes name it and say why. They also say what keeps `onnx-run` from running
the result. [limits.md](limits.md#refusals) says which nodes mark a file as damaged instead.

{sections}
## ONNX's node tests

Of the {total:,} node tests in `onnx` {version}, **{passed:,} pass** through `onnx-run --device cpu`.
They are held to their own tolerances, widened to at least 2^-9 of the value for float16 and 2^-6 for bfloat16.
`make test` runs them.

| Cases that do not pass | What they hold |
| ---: | --- |
{gaps}

"""


def operator_sections():
    sections = []
    for domain, title in DOMAINS.items():
        operators = sorted((op.name, op.since) for op in operator_table().values() if op.domain == domain)
        names = ", ".join(name if since <= OLDEST_OPSET else f"{name}({since})" for name, since in operators)
        sections.append(f"## {title}\n\n{textwrap.fill(names, LINE_LENGTH)}\n")
    return "\n".join(sections)


def page(present):
    """The sections from the one on shapes on are written by hand, and stay."""
    gaps = Counter(gap_of(case) for case in all_cases() if not check_case(case))
    generated = PAGE.format(
        oldest=OLDEST_OPSET,
        sections=operator_sections(),
        version=onnx.__version__,
        total=len(all_cases()),
        passed=len(all_cases()) - gaps.total(),
        gaps="\n".join(f"| {count} | {gap[0].upper()}{gap[1:]} |" for gap, count in gaps.most_common()),
    )
    return generated + present[present.index("## Symbolic shapes") :]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(page(path.read_text()))
