"""Turns a GraphDef into plain records of operations and functions, with structured control flow."""
