"""Nodes for the `run_graph` fixture."""


def node(target, *inputs, **settings):
    """`target` is a function, a class, or the name of one of our stages."""
    path = f"stages.{target}.{target.title()}" if isinstance(target, str) else f"{target.__module__}.{target.__name__}"
    return {"_target_": path, "inputs": list(inputs), **settings}


def ask(template, *inputs, tokens=4, sampling=(), **settings):
    sampling = {"max_tokens": tokens, **dict(sampling)}
    return node("decode", *inputs, prompt={"template": template}, sampling=sampling, **settings)
