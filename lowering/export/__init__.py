"""A model as one program, for where there is no PyTorch. A backend gives it its format."""
