"""RobWE: Robust Watermark Embedding for Personalized Federated Learning Model Ownership."""
