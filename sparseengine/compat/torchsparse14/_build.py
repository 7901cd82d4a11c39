"""Which build to follow. For a year after release 1.4.0, commits changed its results."""

is_later = False  # Set by `install`, for the name "torchsparse==1.4.post".
