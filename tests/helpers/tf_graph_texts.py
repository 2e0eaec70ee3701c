"""Writes GraphDefs as text, which needs no TensorFlow and allows what it would refuse."""


def node(name, op, *inputs, extra="", field="node"):
    inputs = " ".join(f'input: "{x}"' for x in inputs)
    return f'{field} {{ name: "{name}" op: "{op}" {inputs} {extra} }}\n'


def attribute(name, value):
    return f'attr {{ key: "{name}" value {{ {value} }} }}'


def constant(*dims, values="", name="c"):
    shape = " ".join(f"dim {{ size: {d} }}" for d in dims)
    tensor = f"dtype: DT_FLOAT tensor_shape {{ {shape} }} {values}"
    return node(name, "Const", extra=attribute("value", f"tensor {{ {tensor} }}"))


def calls(callees):
    """A graph that calls `f0`, where the function at each index calls those that are listed."""
    functions = []
    for index, called in enumerate(callees):
        body = "".join(node(f"n{i}", f"f{f}", "x", field="node_def") for i, f in enumerate(called))
        signature = f'name: "f{index}" input_arg {{ name: "x" }} output_arg {{ name: "y" }}'
        result = 'ret { key: "y" value: "x" }'
        functions.append(f"function {{ signature {{ {signature} }} {body} {result} }}")
    return node("y", "f0", "x") + f"library {{ {' '.join(functions)} }}"
