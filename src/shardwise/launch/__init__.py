"""Starting ranks, watching them and reporting their failures. Importing this package does not import torch."""
