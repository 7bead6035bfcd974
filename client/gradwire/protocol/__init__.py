"""What client and service must agree on: layouts, tensor encodings and errors."""
