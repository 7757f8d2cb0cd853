"""Leaves each operand of each operator in torch's OpInfo table on the CPU, in turn.

Run it to see the whole table: python operator_sweep.py [--shard 0/4] [--out FILE]
"""

import argparse
import collections
import itertools
import json
import random
import warnings

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import devguard
from runners import as_test_runner

SAMPLES_SEARCHED = 40


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_operand(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.is_cuda and leaf.layout == torch.strided


def best_sample(op):
    """The sample with the most operands, so that optional ones are covered too."""
    dtypes = op.supported_dtypes("cuda")
    dtype = next((d for d in (torch.float32, torch.int64, torch.complex64) if d in dtypes), None)
    if dtype is None:
        return None
    grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")
    samples = op.sample_inputs("cuda", dtype, requires_grad=grad and dtype != torch.int64)
    calls = [((s.input, *s.args), s.kwargs) for s in itertools.islice(samples, SAMPLES_SEARCHED)]
    return max(
        calls,
        key=lambda call: (
            sum(is_operand(t) and t.numel() > 1 for t in tensors_in(call)) * 8
            + len(tensors_in(call))
        ),
        default=None,
    )


def invoke(function, args, kwargs):
    return function(*args, **kwargs)


def observe(function, call, stray, with_grad, invoker=invoke):
    """All that the call gives or changes, with the operand at `stray`, or "all", on the CPU."""
    leaves, layout = tree_flatten(call)
    roots, aliases = [], []
    for index, leaf in enumerate(leaves):
        if not is_operand(leaf):
            continue
        copy = leaf.detach().to("cpu" if stray in (index, "all") else "cuda", copy=True)
        if with_grad and leaf.requires_grad:
            roots.append(copy.requires_grad_())
            copy = copy.clone()
        leaves[index] = copy
        aliases.append(copy.detach())
    torch.manual_seed(0)
    # This one leaves parts of its results unwritten. The flag has torch fill them beforehand.
    torch._C._set_deterministic_algorithms("_efficient_attention" in str(function), warn_only=True)
    outputs = tensors_in(invoker(function, *tree_unflatten(leaves, layout)))
    draws = [torch.rand(2, device="cuda"), torch.rand(2)]
    losses = [t.to_dense().sin().sum().real.cpu() for t in outputs if t.requires_grad]
    gradients = torch.autograd.grad(losses, roots, allow_unused=True) if losses and roots else []
    return [outputs, aliases, draws, gradients]


def migrations():
    return sum(
        finding.count for finding in devguard.report().findings if finding.severity == "error"
    )


@as_test_runner
def judge(function, call, stray, with_grad, expected):
    refused = []

    def probe(function, args, kwargs):
        try:  # devguard leaves a handled error alone, so this is stock torch's verdict.
            function(*args, **kwargs)
        except Exception as error:
            refused.append(error)

    observe(function, call, stray, False, probe)
    before = migrations()
    try:
        result = observe(function, call, stray, with_grad)
    except Exception as error:
        if not refused:
            return "legal" if migrations() == before else "false finding", ""
        hinted = any("devguard" in note for note in getattr(error, "__notes__", []))
        return "raised with a hint" if hinted else "raised", str(error).strip()[:120]
    if not refused:
        return "legal" if migrations() == before else "false finding", ""
    detail = difference(result, expected)
    # An in-place operator runs where its target lives, and then rounds as the CPU does.
    if detail and stray == 0 and getattr(function, "__name__", "").endswith("_"):
        detail = difference(result, observe(function, call, "all", with_grad))
    return "wrong" if detail else "repaired", detail


def difference(result, expected):
    try:
        torch.testing.assert_close(
            result, expected, check_device=False, equal_nan=True, rtol=1e-4, atol=1e-4
        )
    except AssertionError as error:
        return " ".join(str(error).split())[:300]
    return ""


def forms(op, call):
    args, kwargs = call
    yield "", op.op, call, True
    if op.inplace_variant:
        yield "in place", op.inplace_variant, call, bool(op.supports_inplace_autograd)
    if op.supports_out:
        with torch.no_grad():
            result = observe(op.op, call, None, False)[0]
        out = [torch.zeros_like(tensor) for tensor in result]
        yield (
            "out",
            op.op,
            (args, {**kwargs, "out": out[0] if len(out) == 1 else tuple(out)}),
            False,
        )


def sweep_operator(op):
    try:
        call = best_sample(op)
        cases = list(forms(op, call)) if call else []
    except Exception:
        return  # It does not run even with everything on the GPU.
    for form, function, call, with_grad in cases:
        places = [i for i, leaf in enumerate(tree_leaves(call)) if is_operand(leaf)]
        try:
            expected = observe(function, call, None, with_grad) if len(places) > 1 else None
        except Exception:
            continue
        for stray in places if expected else ():
            name = " ".join(filter(None, [op.name, op.variant_test_name, form, f"#{stray}"]))
            yield name, *judge(function, call, stray, with_grad, expected)


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    # These compile CUDA source, and take their operands' device for granted.
    return [op for op in op_db if not op.name.startswith("jiterator")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shard", default="0/1")
    parser.add_argument("--sample", type=int, help="a seeded choice of this many operators")
    parser.add_argument("--out")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    devguard.configure(summary="never")
    chosen = operators()
    if arguments.sample:
        chosen = random.Random(0).sample(chosen, arguments.sample)
    index, count = map(int, arguments.shard.split("/"))
    results = {}
    for op in chosen[index::count]:
        for name, verdict, detail in sweep_operator(op):
            results[name] = verdict
            if verdict not in ("repaired", "legal"):
                print(f"{verdict}: {name}: {detail}", flush=True)
        torch.cuda.synchronize()  # A broken context must stop the sweep, not empty it.
    print(dict(collections.Counter(results.values())))
    if arguments.out:
        with open(arguments.out, "w") as file:
            json.dump(results, file, indent=0, sort_keys=True)


if __name__ == "__main__":
    main()
