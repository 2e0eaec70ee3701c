"""Makes a kernel of each batch of products with few rows, and tells it how its matrices lie."""

from collections.abc import Sequence
from functools import partial

from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from onnx2jax.jax_support.equations import all_eqns, bind, result_type, variables
from onnx2jax.numerics.dense import THIN_PRODUCT, is_thin
from onnx2jax.transforms.jaxprs import Code, Rules


def thin_kernels(code: Code) -> Rules:
    """The rules for the code's thin products, if it has any."""
    eqns = list(all_eqns(code.eqns))
    if not (found := list(filter(_is_thin, eqns))):
        return {}
    makers = {var: eqn for eqn in eqns for var in eqn.outvars}
    return {lax.dot_general_p: partial(_product, {eqn: _is_turned(eqn, makers) for eqn in found})}


def _product(turned: dict[JaxprEqn, bool], eqn: JaxprEqn, a: Array, b: Array) -> Array:
    if eqn not in turned:
        return bind(eqn, a, b)
    how = {name: eqn.params[name] for name in ("dimension_numbers", "precision")}
    return THIN_PRODUCT(a, b, is_turned=turned[eqn], **how)[0]


def _is_thin(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not lax.dot_general_p or result_type(eqn).dtype != "float32":
        return False
    is_algorithm = not isinstance(eqn.params["precision"], tuple | None)
    a, b = (atom.aval for atom in eqn.invars)
    return not is_algorithm and is_thin(a, b, eqn.params["dimension_numbers"])


def _is_turned(eqn: JaxprEqn, makers: dict[Var, JaxprEqn]) -> bool:
    """Whether the right factor's summed axis was last before any transposition."""
    (_, (axis,)), _ = eqn.params["dimension_numbers"]
    pending, seen = [(var, axis - len(_shape(var))) for var in variables(eqn.invars[1:])], set()
    while pending:
        var, axis = pending.pop()
        maker = makers.get(var)
        sources = [x for x in variables(maker.invars) if x not in seen] if maker else []
        if maker and maker.primitive is lax.transpose_p:
            order = maker.params["permutation"]
            pending += [(x, order[axis] - len(order)) for x in sources]
        # Masks, scales, casts and repeated heads keep the shape of each matrix.
        elif alike := [x for x in sources if axis >= -2 and _shape(x)[-2:] == _shape(var)[-2:]]:
            pending += [(x, axis) for x in alike]
        elif axis == -1:
            return True
        seen.update(sources)
    return False


def _shape(var: Var) -> Sequence[int]:
    return getattr(var.aval, "shape", ())
