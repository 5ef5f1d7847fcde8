"""What peft, transformers and accelerate need of a converted model."""
