"""Model loading and model metadata, shared by the inference engines and the learners."""
