"""The files in which other toolkits store tensors."""
