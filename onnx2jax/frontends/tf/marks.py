"""The marks that the reader leaves in a MetaGraphDef, for the builder and the writer."""

SOURCE_NAME, TRAINABLE = "_onnx2jax_name", "_onnx2jax_trainable"
"""Attributes that the reader adds to a variable's node: its name, and whether it is trainable."""

STARTED, UNSET = "_onnx2jax_started", "_onnx2jax_unset"
"""Attributes that say that the main op assigns a variable, or why a node got no value."""

SLOTS, HOLDERS, CAPTURES = "_onnx2jax_slots", "_onnx2jax_holders", "_onnx2jax_captures"
"""Attributes that the reader adds to a gradient function, with the fields of its `Gradient`."""

VARIABLES = "_onnx2jax_variables"
"""The collection of a live object's variables, in the object's own order."""

WRITABLE = "_onnx2jax_writable"
"""Tags a source that holds all of its model. Older pickles hold only what it takes to run it."""

MAIN = ":main"
"""The holder of what a gradient captures from the main graph."""

OVERRIDE = "_gradient_op_type"
"""The attribute that names a node's custom gradient. In an `Operation`, its value is the `Gradient`
if the file holds the function, and otherwise the name."""
