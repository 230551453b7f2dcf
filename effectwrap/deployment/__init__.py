"""`StandalonePolicy`, with its preprocessing stages, serialization and ONNX export."""
