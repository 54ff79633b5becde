"""Recording a model's ops to run them again: frozen, as a stream or as a CUDA graph."""
