"""`recut fit`: whether a training job fits on a GPU, and what would. Also the tracing of equal layers only once."""
