"""Sets, intervals, abstention and p-values that hold in finite samples."""
