"""What surrounds the fault. Each context is the body of a function of x that calls `inner`.

Watchers append what they see to `seen`, which is compared like any other result.
"""

CONTEXTS = {
    "checkpoint": "return checkpoint(inner, x, use_reentrant=False)",
    "reentrant checkpoint": "return checkpoint(inner, x, use_reentrant=True)",
    "selective checkpoint": """
        saved = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.mul.Tensor]
        contexts = lambda: create_selective_checkpoint_contexts(saved)
        return checkpoint(inner, x, use_reentrant=False, context_fn=contexts)
        """,
    "saved-tensor hooks": """
        pack = lambda tensor: seen.append(f"saved {list(tensor.shape)}") or tensor.detach()
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return inner(x)
        """,
    "save on the CPU": """
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return inner(x)
        """,
    "dispatch mode": """
        with LogOperators(seen):
            return inner(x)
        """,
    "function mode": """
        with LogFunctions(seen):
            return inner(x)
        """,
    "subclass": "return inner(x.as_subclass(Tagged)).as_subclass(torch.Tensor)",
    "tracer": "return torch.jit.trace(inner, x * 2, check_trace=False)(x)",
    "make_fx": "return make_fx(lambda x: inner(x))(x * 2)(x)",
    "autocast": """
        with torch.autocast("cuda", torch.bfloat16):
            return inner(x)
        """,
    "inference mode": """
        with torch.inference_mode():
            y = inner(x)
        return y.clone()
        """,
    "no_grad": """
        with torch.no_grad():
            return inner(x)
        """,
    "vmap": "return torch.vmap(inner, randomness='different')(torch.stack([x, x * 2])).sum(0)",
    "grad": "return torch.func.grad(lambda x: inner(x).sin().sum())(x).cuda()",
    "jvp": "return sum(torch.func.jvp(inner, (x,), (torch.ones_like(x),)))",
    "dropout after": "return F.dropout(inner(x))",
    "twice": "return inner(x) + inner(x * 2)",
    "thread": "return in_threads(lambda: inner(x), 1)[0]",
    "stream": """
        side, main = torch.cuda.Stream(), torch.cuda.current_stream()
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                return inner(x)
        finally:  # A checkpoint ends its recomputation with an exception.
            main.wait_stream(side)
        """,
    "generator": "return next(inner(x) for _ in range(1))",
    "out-of-memory handler": """
        try:
            return inner(x)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
        """,
    "handler that raises again": """
        try:
            return inner(x)
        except Exception:
            seen.append("failed")
            raise
        """,
    "job runner with a fallback": """
        try:
            return inner(x)
        except Exception as error:
            seen.append("fallback")
            return x.cuda() * len(error.args)
        """,
    "suppress with a fallback": """
        with contextlib.suppress(RuntimeError, TypeError):
            return inner(x)
        seen.append("fallback")
        return x.cuda() * 3
        """,
    "fallback": """
        try:
            return inner(x)
        except (RuntimeError, TypeError):
            seen.append("fallback")
            return x.cuda() * 3
        """,
}
