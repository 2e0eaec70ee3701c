"""The rules for com.microsoft, the domain of onnxruntime's own operators."""
