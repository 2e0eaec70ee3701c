"""The rules for ai.onnx.ml, the domain of classical machine learning."""
