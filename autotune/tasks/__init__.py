"""What is trained: model, data and metric."""
