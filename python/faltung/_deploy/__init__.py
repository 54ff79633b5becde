"""Running a trained model from one recorded graph: frozen, or as a stream."""
